"""Rounding errors of the size that a precision makes, but other ones in each draw, as another engine's would be."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..arithmetic import Arithmetic
from ..grids import OF_WEIGHTS, Grid, power_of_two, uniform_like
from ..rounding import half_type, in_f32, with_rounded_input

# Each draw has a part of the bias that some engines' rounding has; see "Bias" in docs/explain.md.
_SHRINKAGE = 0.003  # of a 4-bit matrix
_TRUNCATION = 1 / 16  # of a 16-bit product, in its type's epsilon


@dataclass(frozen=True)
class Draw:
    precision: str
    index: int

    def quantised(self, weight: Tensor, axis: int, seed: int) -> Tensor:
        """`weight` in f32 with errors as if it were quantised along `axis`."""
        random = torch.Generator().manual_seed(seed << 8 | self.index)
        drawn = OF_WEIGHTS[self.precision].drawn(weight.movedim(axis, -1), random).movedim(-1, axis).contiguous()
        return drawn.mul_(1 - _SHRINKAGE) if self.precision == "q4" else drawn


class Noise(TorchFunctionMode):
    """Makes one draw's errors in the activations. The weights' types and errors are the business of `Weights`.

    In half precision the model rounds wherever its own code does, and each matrix product is rounded up or down at
    random. Of a quantised embedding table, only the rows that are looked up get errors.
    """

    def __init__(self, draw: Draw, arithmetic: Arithmetic, widen: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._arithmetic, self._widen = arithmetic, widen
        self._random = torch.Generator().manual_seed(draw.index)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        arithmetic = self._arithmetic
        if function is functional.embedding and arithmetic.grid and args[1] in arithmetic.axes:
            return self._looked_up(args[0], function(*args, **kwargs), arithmetic.grid)
        if arithmetic.rounds_inputs:
            # A hypothesis may have put a tensor of its own in a weight's place.
            otherwise = arithmetic.usual_inputs if function is functional.linear else None
            args = with_rounded_input(function, args, partial(arithmetic.inputs_of, otherwise=otherwise), self._drawn)
        if half := half_type(function, args, kwargs):
            return self._rounded(in_f32(function, args, kwargs, self._widen), half)
        return function(*args, **kwargs)

    def _drawn(self, grid: Grid, rows: Tensor) -> Tensor:
        return grid.drawn(rows, self._random)

    def _rounded(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        noise, epsilon = uniform_like(exact, self._random), torch.finfo(dtype).eps
        return (exact * (1 - _TRUNCATION * epsilon)).addcmul_(noise, power_of_two(exact), value=epsilon).to(dtype)

    def _looked_up(self, ids: Tensor, rows: Tensor, grid: Grid) -> Tensor:
        """A token has the same errors wherever it stands."""
        tokens, places = ids.flatten().unique(return_inverse=True)
        table = rows.new_empty(len(tokens), rows.shape[-1]).index_copy(0, places, rows.flatten(0, -2))
        return self._drawn(grid, table)[places].view_as(rows).to(rows.dtype)
