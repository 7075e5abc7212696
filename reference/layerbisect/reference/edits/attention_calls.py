"""Reaches the one call in which every attention of transformers hands q, k, v and its mask to a kernel."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .patches import Patches


@dataclass(frozen=True)
class AttentionCall:
    module: Any
    kernel: Any
    query: Tensor  # batch x heads x rows x channels, like the next two
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: dict[str, Any]

    @property
    def scaling(self) -> float:
        return float(self.options.get("scaling") or self.query.shape[-1] ** -0.5)

    @property
    def is_causal(self) -> bool:
        given = self.options.get("is_causal")
        return bool(getattr(self.module, "is_causal", True) if given is None else given)

    def rows(self) -> tuple[Tensor, Tensor]:
        """The row numbers of the queries, as a column, and of the keys. The queries are the last rows."""
        keys = torch.arange(self.key.shape[2], device=self.key.device)
        queries = torch.arange(len(keys) - self.query.shape[2], len(keys), device=keys.device)
        return queries[:, None], keys

    def visible(self) -> Tensor:
        """Which keys each query sees."""
        if self.mask is None:
            queries, keys = self.rows()
            return ((keys <= queries) | (not self.is_causal))[None, None]
        mask = self.mask[..., : self.key.shape[2]]
        return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2

    def additive_mask(self, visible: Tensor) -> Tensor:
        """A mask that shows `visible`, and keeps any bias that the call's own mask adds to the scores."""
        bias = self.query.new_zeros(())
        if self.mask is not None and self.mask.is_floating_point():
            bias = torch.where(self.visible(), self.mask[..., : self.key.shape[2]], 0)
        return torch.where(visible, bias, torch.finfo(bias.dtype).min)


class AttentionCalls:
    def __init__(self, patches: Patches) -> None:
        self._edits: dict[Any, list[Callable[[AttentionCall], AttentionCall]]] = defaultdict(list)
        self._watcher: Callable[[AttentionCall], None] = lambda _: None
        choose = ALL_ATTENTION_FUNCTIONS.get_interface
        patches.set(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *names: partial(self._attend, choose(*names)))

    def edit(self, module: Any, edit: Callable[[AttentionCall], AttentionCall]) -> None:
        self._edits[module].append(edit)

    def watch(self, watcher: Callable[[AttentionCall], None]) -> None:
        self._watcher = watcher

    def _attend(self, kernel: Any, module: Any, *args: Any, **options: Any) -> Any:
        if len(args) == 3 and "attention_mask" in options:
            args = (*args, options.pop("attention_mask"))
        if len(args) != 4 or args[0].ndim != 4:
            return kernel(module, *args, **options)
        call = AttentionCall(module, kernel, args[0], args[1], args[2], args[3], options)
        self._watcher(call)
        for edit in self._edits.get(module, ()):
            call = edit(call)
        return call.kernel(module, call.query, call.key, call.value, call.mask, **call.options)
