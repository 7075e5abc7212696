"""Where a layer picks the best of some scores: a router its experts, or a sparse attention its keys.

Rounding can flip a near-tie, which changes that row by far more than rounding does. So a draw of noise keeps the
choices of the exact run, and the near-ties are measured apart: how near each is, and what the other choice would do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CHOOSERS = (torch.topk, Tensor.topk, torch.max, Tensor.max)


def is_choice(function: Callable[..., Any], args: Any, result: Any) -> bool:
    """Whether the call picked along the last axis of some scores, and left some out."""
    if function not in _CHOOSERS or not isinstance(result, tuple) or not args or not args[0].is_floating_point():
        return False
    scores, picked = args[0], result[1]
    return bool(scores.shape[:-1] in (picked.shape, picked.shape[:-1]) and picked.numel() < scores.numel())


@dataclass(frozen=True)
class Choice:
    scores: Tensor
    picked: Tensor  # with a last axis, even for a single one
    fed: int  # how many rows the model had been fed by then

    def margins(self, noisy: "Choice") -> Tensor:
        """The gap between the last that was picked and the next, in standard deviations of that gap's noise."""
        count = self.picked.shape[-1]
        best = self.scores.topk(min(count + 2, self.scores.shape[-1]))
        gap = best.values[..., count - 1] - best.values[..., count]
        moves = (noisy.scores - self.scores).gather(-1, best.indices[..., max(0, count - 2) :])
        noise = moves.where(moves.isfinite(), torch.nan).square().nanmean(-1).mul(2).sqrt()
        # A few scores say little about one row, so the typical row's noise is the least.
        margins = gap / noise.fmax(noise.nanmedian()).clamp(min=torch.finfo(torch.float32).tiny)
        # Scores that are masked out are no candidates.
        return margins.where(best.values[..., count] > torch.finfo(torch.float16).min, torch.inf).nan_to_num(torch.inf)


class Choices(TorchFunctionMode):
    """Records the choices of a run. `decide` may pick otherwise, given the call's number and what the model picked."""

    def __init__(self, decide: Callable[[int, Choice], Tensor] | None = None) -> None:
        super().__init__()
        self.made: list[Choice] = []
        self.count_fed: Callable[[], int] = lambda: 0
        self._decide = decide

    @classmethod
    def keeping(cls, exact: list[Choice]) -> "Choices":
        return cls(lambda number, _: exact[number].picked)

    @classmethod
    def flipping(cls, near_ties: list[Tensor]) -> "Choices":
        """In each of these rows, the first that was left out takes the place of the last that was picked."""

        def decide(number: int, choice: Choice) -> Tensor:
            count = choice.picked.shape[-1]
            best = choice.scores.topk(count + 1).indices
            other = torch.cat([best[..., : count - 1], best[..., count:]], -1)
            return other.where(near_ties[number][..., None], choice.picked)

        return cls(decide)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not is_choice(function, args, result):
            return result
        scores, shape = args[0], result[1].shape
        choice = Choice(scores.float().clone(), result[1].reshape(*scores.shape[:-1], -1).clone(), self.count_fed())
        self.made.append(choice)
        if self._decide is None:
            return result
        picked = self._decide(len(self.made) - 1, choice).clone()
        return type(result)((scores.gather(-1, picked).view(shape), picked.view(shape)))


def by_row(choices: list[Choice], margins: list[Tensor], prompt_rows: int, rows: int) -> Tensor:
    """The smallest margin that each of `rows` has in any choice."""
    smallest = torch.full([rows], torch.inf)
    for choice, margin in zip(choices, margins, strict=True):
        counts = (choice.fed, 1) if choice.fed > prompt_rows else (choice.fed,)
        count = next((count for count in counts if count in margin.shape), None)
        if count is None:  # it isn't made row by row
            smallest[: choice.fed].clamp_(max=float(margin.min()))
            continue
        of_rows = margin.movedim(margin.shape.index(count), 0).reshape(count, -1).amin(1).cpu()
        smallest[choice.fed - count : choice.fed].clamp_(max=of_rows)
    return smallest
