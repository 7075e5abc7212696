"""Fits how much each row of an attention sees of each key, for mistakes of a mask, a cache or its pages."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..edits.attention_calls import AttentionCall, AttentionCalls
from ..edits.patches import Patches
from ..model import Model
from .fits import Fit, Spot

_SLOTS = 4  # how many slots of zeros a gain of 1 stands for; such mistakes seldom add just one
_SEEN = 0.5  # a key counts as seen from this gain on


@dataclass(frozen=True, eq=False)
class KeyGains(Fit):
    """A factor on each key's weight in each row, for all heads alike. One more key stands for slots of zeros."""

    healthy: tuple[Tensor, ...]  # for each call, rows x (keys + 1)

    @classmethod
    def of(cls, module: Any, calls: list[AttentionCall]) -> "KeyGains":
        healthy = tuple(torch.nn.functional.pad(_visible(call), (0, 1)) for call in calls)
        return cls(Spot(module), torch.cat([gains.flatten() for gains in healthy]), healthy)

    @contextmanager
    def applied(self, model: Model, is_inside: Callable[[], bool]) -> Iterator[None]:
        numbers = count()

        def edit(call: AttentionCall) -> AttentionCall:
            gains = self._by_call()[next(numbers)] if is_inside() else None
            return call if gains is None else replace(call, kernel=lambda *_, **__: _attend(call, gains))

        with Patches(model) as patches:
            patches.part(AttentionCalls).edit(self.spot.module, edit)
            yield

    def in_words(self, site: str, head: int | None) -> str:
        counts = torch.zeros(3, dtype=torch.long)
        for gains, healthy in zip(self._by_call(), self.healthy, strict=True):
            # Only the ratios within a row count.
            is_seen = gains > _SEEN * (gains * healthy).sum(-1, keepdim=True) / healthy.sum(-1, keepdim=True)
            added, lost = is_seen & (healthy == 0), ~is_seen & (healthy == 1)
            counts += torch.stack([added[:, :-1].any(-1), lost.any(-1), added[:, -1]]).sum(-1)
        ways = ("see keys that the mask hides", "miss keys", "also attend to slots of zeros")
        found = ", ".join(f"{rows} {way}" for rows, way in zip(counts.tolist(), ways, strict=True) if rows)
        return f"the rows of `{site}` weigh their keys otherwise" + (f" ({found})" if found else "")

    def _by_call(self) -> list[Tensor]:
        parts = self.values.split([gains.numel() for gains in self.healthy])
        return [part.view_as(gains) for part, gains in zip(parts, self.healthy, strict=True)]


def _visible(call: AttentionCall) -> Tensor:
    return call.visible()[0, 0].expand(call.query.shape[2], -1).float()


def _attend(call: AttentionCall, gains: Tensor) -> tuple[Tensor, None]:
    """Plain attention, with the call's own cap, bias and sinks."""
    repeats = call.query.shape[1] // call.key.shape[1]
    keys, values = (rows.repeat_interleave(repeats, 1) for rows in (call.key, call.value))
    scores = call.query @ keys.mT * call.scaling
    if cap := call.options.get("softcap"):
        scores = (scores / cap).tanh() * cap
    scores = scores + call.additive_mask(torch.ones_like(call.visible()))
    scores = torch.nn.functional.pad(scores, (0, 1), value=math.log(_SLOTS))
    peak = scores.amax(-1, keepdim=True).detach()
    weights = (scores - peak).exp() * gains.to(scores)
    total = weights.sum(-1, keepdim=True)
    if (sinks := call.options.get("s_aux")) is not None:
        total = total + (sinks[:, None, None] - peak).exp()
    return ((weights / total)[..., :-1] @ values).transpose(1, 2).contiguous(), None
