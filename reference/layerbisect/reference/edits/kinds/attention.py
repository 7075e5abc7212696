"""What an attention kernel is given: its mask, scale, cap and sinks, and which heads share keys."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..attention_calls import AttentionCall, AttentionCalls
from ..edit import Fault, Plainness, Rows, Scale, scale_around
from ..offers import Offers, Wording
from ..patches import Patches
from ..places import is_norm
from ..rehearsal import keep_whole_cache

_MASK_FIX = "Give {site} the mask that the model gives this layer."
_RANK = Plainness.LINE + 4


@dataclass(frozen=True)
class _Mask:
    wording: Wording
    shows: Callable[[AttentionCall, Tensor, int], Tensor]  # (call, how far each key lies behind each query, rows)
    takes_rows: bool = False


def _mask(kind: str, what: str, shows: Any, takes_rows: bool = False) -> _Mask:
    return _Mask(Wording(f"mask-{kind}", _RANK + 2 * takes_rows, what, _MASK_FIX), shows, takes_rows)


def _without_window(call: AttentionCall, behind: Tensor, _: int = 0) -> Tensor:
    return call.visible() | (behind >= 0) if call.is_causal else torch.ones_like(call.visible())


def _in_blocks(call: AttentionCall, _: Tensor, rows: int) -> Tensor:
    queries, keys = call.rows()
    return call.visible() & (queries // rows == keys // rows)


def _without_own_row(call: AttentionCall, behind: Tensor, _: int) -> Tensor:
    others = call.visible() & (behind != 0)
    return torch.where(others.any(-1, keepdim=True), others, call.visible())


_MASKS = [
    _mask("none", "lets each row see all rows in {site}", lambda call, *_: torch.ones_like(call.visible())),
    _mask("no-window", "has no sliding window in {site}", lambda call, behind, _: call.visible() | (behind >= 0)),
    _mask("causal", "hides later rows in {site} that the model shows", lambda call, b, _: call.visible() & (b >= 0)),
    _mask("one-ahead", "lets each row see the next one in {site}", lambda call, b, _: call.visible() | (b == -1)),
    _mask("no-diagonal", "hides each row from itself in {site}", _without_own_row),
    _mask(
        "window",
        "attends within a window of {value} rows in {site}",
        lambda call, behind, rows: _without_window(call, behind) & (behind.abs() < rows),
        takes_rows=True,
    ),
    _mask("blocks", "attends only within blocks of {value} rows in {site}", _in_blocks, takes_rows=True),
]
_SCALE = Wording(
    "attention-scale",
    Plainness.CONSTANT - 2,
    "scales the scores of {site} by {value}, where the model has {healthy}",
    "Scale the scores of {site} by {healthy}.",
)
_CAP = Wording(
    "attention-capped", _RANK + 4, "soft-caps the scores of {site} at {value}", "Do not cap the scores of {site}."
)
_TILED = Wording(
    "heads-tiled",
    _RANK,
    "gives query head h of {site} the key and value head h % {shared}, where the model takes h // {group}",
    "Repeat each key and value head {group} times in a row (repeat_interleave), rather than tiling them.",
)
_NO_SINKS = Wording(
    "sinks-ignored", _RANK, "ignores the attention sinks of {site}", "Add each head's sink to the softmax of {site}."
)
_ADDED_NORM = Wording(
    "qk-norm-added", _RANK + 4, "normalises the queries and keys of {site}", "Use no norm on the q and k of {site}."
)
_LATE_NORM = Wording(
    "norm-after-rope",
    _RANK + 4,
    "normalises the queries and keys of {site} after the rope",
    "In {site}, normalise the queries and keys before the rope.",
)


def offer(offers: Offers) -> None:
    for module, call in offers.trace.attention.items():
        for mask in _MASKS:
            if mask.takes_rows:
                offers.add(mask.wording, module, "", Rows())
            elif _with_mask(mask, 0, call) is not call and (mask is not _MASKS[1] or call.is_causal):
                offers.add(mask.wording, module)
        (_, heads, _, width), shared = call.query.shape, call.key.shape[1]
        scale = scale_around(call.scaling, width**-0.5, 1 / width, (width * heads) ** -0.5)
        offers.add(_SCALE, module, "", scale, healthy=f"{call.scaling:.6g}")
        if call.options.get("softcap") is None:
            offers.add(_CAP, module, "", Scale(None, (20.0, 30.0, 50.0), (0.1, 1000.0)))
        if 1 < shared < heads:
            offers.add(_TILED, module, shared=str(shared), group=str(heads // shared))
        if "sinks" in module._parameters:
            offers.add(_NO_SINKS, module)
        norms = [offers.trace.calls[norm] for norm in _head_norms(module) if norm in offers.trace.calls]
        if [norm.output.shape[-1] for norm in norms] == [width, width]:
            offers.add(_LATE_NORM, module)
        if not any(map(is_norm, module.children())):
            offers.add(_ADDED_NORM, module)


def _head_norms(attention: Any) -> list[Any]:
    """The norm of the queries, and that of the keys."""
    named = [(name, child) for name, child in attention.named_children() if is_norm(child) and child._parameters]
    return [child for start in ("q|query", "k|key") for name, child in named if re.match(f"({start})_", name)]


def _with_mask(mask: _Mask, rows: int, call: AttentionCall) -> AttentionCall:
    queries, keys = call.rows()
    visible = mask.shows(call, queries - keys, rows)
    return call if torch.equal(visible, call.visible()) else replace(call, mask=call.additive_mask(visible))


def _capped(cap: float, call: AttentionCall) -> AttentionCall:
    """Not every kernel has a cap, so what it takes off each score goes into the mask."""
    keys = call.key.repeat_interleave(call.query.shape[1] // call.key.shape[1], 1)
    scores = call.query.float() @ keys.float().mT * call.scaling
    mask = call.additive_mask(call.visible())
    return replace(call, mask=torch.where(call.visible(), mask + (cap * (scores / cap).tanh() - scores).to(mask), mask))


def _edit_calls(patches: Patches, fault: Fault, edit: Callable[[AttentionCall], AttentionCall]) -> None:
    for module in patches.places.find(fault, fault.target):
        patches.part(AttentionCalls).edit(module, edit)


def _change_mask(mask: _Mask, patches: Patches, fault: Fault) -> None:
    if not mask.takes_rows:
        fault.no_value()
    _edit_calls(patches, fault, partial(_with_mask, mask, fault.whole(1) if mask.takes_rows else 0))
    patches.part(keep_whole_cache)


def _scale(patches: Patches, fault: Fault) -> None:
    scaling = fault.number()
    _edit_calls(patches, fault, lambda call: replace(call, options=call.options | {"scaling": scaling}))


def _cap(patches: Patches, fault: Fault) -> None:
    _edit_calls(patches, fault, partial(_capped, fault.number()))


def _tile(patches: Patches, fault: Fault) -> None:
    """The kernel repeats each key head in a row, so the queries go in sorted by their tiled head, and come back."""

    def attend(shared: int, kernel: Any, module: Any, query: Tensor, *args: Any, **options: Any) -> Any:
        order = torch.arange(query.shape[1], device=query.device).view(-1, shared).T.flatten()
        with Patches(patches.model) as inner:
            if "sinks" in module._parameters:
                inner.edit_weight(module, "sinks", lambda sinks: sinks[order])
            output, weights = kernel(module, query[:, order], *args, **options)
        return output[:, :, order.argsort()], weights

    fault.no_value()
    _edit_calls(patches, fault, lambda call: replace(call, kernel=partial(attend, call.key.shape[1], call.kernel)))


def _ignore_sinks(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    for module in patches.places.find(fault, fault.target):
        if "sinks" not in module._parameters:
            raise fault.error(f"{fault.target!r} has no sinks")
        patches.edit_weight(module, "sinks", lambda sinks: torch.full_like(sinks, -1e4))


def _normalise_late(patches: Patches, fault: Fault) -> None:
    def edit(of_query: Any, of_key: Any, call: AttentionCall) -> AttentionCall:
        return replace(call, query=of_query(call.query), key=of_key(call.key))

    fault.no_value()
    for module in patches.places.find(fault, fault.target):
        if len(norms := _head_norms(module)) != 2:
            raise fault.error(f"{fault.target!r} has no norms of its queries and keys")
        patches.part(AttentionCalls).edit(module, partial(edit, *(norm.forward for norm in norms)))
        for norm in norms:
            patches.wrap(norm, lambda _, rows: rows)


def _add_norm(patches: Patches, fault: Fault) -> None:
    def normalised(heads: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(heads, heads.shape[-1:], eps=1e-6)

    fault.no_value()
    _edit_calls(patches, fault, lambda call: replace(call, query=normalised(call.query), key=normalised(call.key)))


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    **{mask.wording.kind: partial(_change_mask, mask) for mask in _MASKS},
    _SCALE.kind: _scale,
    _CAP.kind: _cap,
    _TILED.kind: _tile,
    _NO_SINKS.kind: _ignore_sinks,
    _ADDED_NORM.kind: _add_norm,
    _LATE_NORM.kind: _normalise_late,
}
