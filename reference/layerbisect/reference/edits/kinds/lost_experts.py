"""Experts that a port loses: their outputs never come back, or its router can't choose them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...._words import ranges
from ..edit import Choice, Fault, Plainness, parse_run
from ..offers import Offers, Wording
from ..patches import Patches
from .experts import edit_mix, expert_count, find_experts
from .shards import RANKS
from .weights import weights_of

_DEAD = Wording(
    "expert-dead",
    Plainness.MODULE,
    "has a dead expert in {site}: expert {value} contributes nothing",
    "Check that this expert's weights are loaded, and that its rows are sent to it and added back.",
)
_DROPPED = Wording(
    "experts-dropped",
    Plainness.MODULE + 1,
    "sends rows to experts {value} of {site}, and those contribute nothing",
    "Check that each rank loads its experts and maps their global numbers to its own, and that the ranks are summed.",
    is_rare=True,
)
_NEVER_CHOSEN = Wording(
    "experts-never-chosen",
    Plainness.MODULE + 1,
    "never chooses experts {value} of {site}, and takes the next best in their place",
    "Take the best of all experts' scores: look for a kernel that has fewer threads or columns than there are experts.",
    is_rare=True,
)
_MOST_CUTS = 16


def offer(offers: Offers) -> None:
    for module in offers.trace.calls:
        if count := expert_count(module):
            offers.add(_DEAD, module, "", Choice(tuple(map(str, range(count)))))
            runs = _runs(count)
            if several := [run for run in runs if len(run) > 1]:
                offers.add(_DROPPED, module, "", _choice(several))
            if last := [run for run in runs if run.stop == count]:
                offers.add(_NEVER_CHOSEN, module, "", _choice(last))


def _runs(count: int) -> list[range]:
    """The first experts, the last ones, and each rank's share."""
    stride = max(1, count // _MOST_CUTS)
    ends = [run for cut in range(stride, count, stride) for run in (range(cut), range(cut, count))]
    sizes = [count // ranks for ranks in RANKS if count % ranks == 0]
    return list(dict.fromkeys(ends + [range(first, first + size) for size in sizes for first in range(0, count, size)]))


def _choice(runs: list[range]) -> Choice:
    return Choice(tuple(map(ranges, runs)))


def _lost(patches: Patches, fault: Fault) -> dict[Any, Tensor]:
    """For each of the fault's modules, which of its experts the value names."""
    if (run := parse_run(fault.value or "")) is None:
        raise fault.error("wants an expert's number or a run of them, such as 5 or 4-7")
    numbers = {module: torch.arange(expert_count(module)) for module in find_experts(patches, fault)}
    if run.stop > (count := min(map(len, numbers.values()))):
        raise fault.error(f"{fault.target!r} has {count} experts, counted from 0")
    return {module: torch.isin(each, torch.tensor(run)).to(patches.model.device) for module, each in numbers.items()}


def _drop(patches: Patches, fault: Fault) -> None:
    def unweighted(is_lost: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return weights * ~is_lost[chosen]

    def with_zero_weights(module: Any, call: Any) -> Any:
        with Patches(patches.model) as inner:
            for name, _ in list(weights_of(module)):
                inner.edit_weight(module, name, lambda weight: weight.index_fill(0, lost[module].nonzero()[:, 0], 0))
            return call()

    lost = _lost(patches, fault)
    for module, is_lost in lost.items():
        patches.wrap(module, partial(edit_mix, module, partial(unweighted, is_lost), with_zero_weights))


class _Unchosen(TorchFunctionMode):
    """Hides some experts' scores from each top-k over the experts."""

    def __init__(self, is_lost: Tensor) -> None:
        super().__init__()
        self._is_lost = is_lost

    def around(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (torch.topk, Tensor.topk) and args and args[0].shape[-1:] == self._is_lost.shape:
            args = (args[0].masked_fill(self._is_lost, -torch.inf), *args[1:])
        return function(*args, **(kwargs or {}))


def _never_choose(patches: Patches, fault: Fault) -> None:
    for module, is_lost in _lost(patches, fault).items():
        patches.wrap(patches.places.parent[module], _Unchosen(is_lost).around)


MAKERS = {_DEAD.kind: _drop, _DROPPED.kind: _drop, _NEVER_CHOSEN.kind: _never_choose}
