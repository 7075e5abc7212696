"""Rounding errors of the size that a precision makes, but other ones in each draw, as another engine's would be."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..rounding import BLOCK, HALF_TYPES, half_type, in_f32

_LEVELS = {"q8": 127, "q4": 8}  # from zero to the largest value of a block
_EXPONENT_BITS = 0x7F80_0000
# The place among each function's arguments of the rows that a quantised kernel rounds to 8 bits.
_LINEAR_INPUTS = {functional.linear: 0, torch.addmm: 1, functional.grouped_mm: 0, torch._grouped_mm: 0}


@dataclass(frozen=True)
class Draw:
    precision: str
    index: int

    @property
    def is_quantised(self) -> bool:
        return self.precision in _LEVELS

    @property
    def text_type(self) -> torch.dtype:
        return HALF_TYPES.get(self.precision, torch.float32)

    @property
    def tower_type(self) -> torch.dtype:
        """Engines leave the tower unquantised."""
        return HALF_TYPES.get(self.precision, torch.bfloat16)

    def quantised(self, weight: Tensor, axis: int, seed: int) -> Tensor:
        """`weight` in f32 with errors as if it were quantised in blocks along `axis`."""
        random = torch.Generator().manual_seed(seed << 8 | self.index)
        return _with_noise(weight.movedim(axis, -1), _LEVELS[self.precision], random).movedim(-1, axis).contiguous()


def _with_noise(values: Tensor, levels: int, random: torch.Generator) -> Tensor:
    """Each value moves by up to half a step of its block. A short last block is padded with zeros."""
    width = values.shape[-1]
    blocks = functional.pad(values, (0, -width % BLOCK)).float().unflatten(-1, (-1, BLOCK))
    step = blocks.abs().amax(-1, keepdim=True) / levels
    return _uniform_like(blocks, random).mul_(step).add_(blocks).flatten(-2)[..., :width]


def _uniform_like(values: Tensor, random: torch.Generator) -> Tensor:
    return torch.empty(values.shape).uniform_(-0.5, 0.5, generator=random).to(values.device)


class Noise(TorchFunctionMode):
    """Makes one draw's errors in the activations. The weights' types and errors are the business of `Weights`.

    In half precision the model rounds wherever its own code does, and each matrix product is rounded up or down at
    random. `tables` are the embedding tables that count as quantised; only the rows that are looked up get errors.
    """

    def __init__(self, draw: Draw, tables: Set[Tensor], widen: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._draw, self._tables, self._widen = draw, tables, widen
        self._random = torch.Generator().manual_seed(draw.index)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.embedding and self._draw.is_quantised and args[1] in self._tables:
            return self._looked_up(args[0], function(*args, **kwargs))
        if half := half_type(function, args, kwargs):
            return self._rounded(in_f32(function, args, kwargs, self._widen), half)
        if self._draw.is_quantised and (place := _LINEAR_INPUTS.get(function)) is not None and args:
            args = (
                *args[:place],
                _with_noise(args[place], _LEVELS["q8"], self._random).contiguous(),
                *args[place + 1 :],
            )
        return function(*args, **kwargs)

    def _rounded(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        power_of_two = (exact.contiguous().view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        return exact.addcmul(_uniform_like(exact, self._random), power_of_two, value=torch.finfo(dtype).eps).to(dtype)

    def _looked_up(self, ids: Tensor, rows: Tensor) -> Tensor:
        """A token has the same errors wherever it stands."""
        tokens, places = ids.flatten().unique(return_inverse=True)
        table = rows.new_empty(len(tokens), rows.shape[-1]).index_copy(0, places, rows.flatten(0, -2))
        return _with_noise(table, _LEVELS[self._draw.precision], self._random)[places].view_as(rows)
