"""The simple rules by which converters round weights. Each value goes to the nearest level of its block.

The K-quants, GPTQ and AWQ search for their levels, so only their own files give their weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TINY = 1e-12
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True)
class Quantiser:
    name: str
    block: int | None  # None for a whole row
    rule: Callable[[Tensor], Tensor]

    def fits(self, width: int) -> bool:
        return width % (self.block or width) == 0

    def __call__(self, weight: Tensor) -> Tensor:
        return self.rule(weight.float().unflatten(-1, (-1, self.block or weight.shape[-1]))).flatten(-2)


class RoundedLookups(TorchFunctionMode):
    """Rounds the rows that are looked up in an embedding table. The whole table can take gigabytes."""

    def __init__(self, quantiser: Quantiser) -> None:
        super().__init__()
        self._quantiser = quantiser

    def around(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.embedding:
            ids, table = args[:2]
            return self._quantiser(table[ids]).to(table.dtype)
        return function(*args, **(kwargs or {}))


def _on_grid(blocks: Tensor, origin: Tensor | float, step: Tensor, levels: tuple[int, int]) -> Tensor:
    step = step.where(step.abs() > _TINY, _TINY)
    return ((blocks - origin) / step).round_().clamp_(*levels).mul_(step).add_(origin)


def _signed_largest(bits: int, blocks: Tensor) -> Tensor:
    half, (least, greatest) = 2 ** (bits - 1), blocks.aminmax(dim=-1, keepdim=True)
    return _on_grid(blocks, 0.0, least.where(-least > greatest, greatest) / -half, (-half, half - 1))


def _symmetric(largest_level: float, blocks: Tensor) -> Tensor:
    return _on_grid(blocks, 0.0, blocks.abs().amax(-1, keepdim=True) / largest_level, (-8, 7))


def _least_to_greatest(bits: int, blocks: Tensor) -> Tensor:
    least, greatest = blocks.aminmax(dim=-1, keepdim=True)
    return _on_grid(blocks, least, (greatest - least) / (2**bits - 1), (0, 2**bits - 1))


def _with_zero_point(blocks: Tensor) -> Tensor:
    least, greatest = blocks.aminmax(dim=-1, keepdim=True)
    step = ((greatest.clamp(min=0) - least.clamp(max=0)) / 15).clamp(min=_TINY)
    return _on_grid(blocks, (least.clamp(max=0) / step).round() * step, step, (0, 15))


def _from_far_edge(bits: int, blocks: Tensor) -> Tensor:
    """The levels start at the value that is furthest from zero, with a step that makes zero one of them."""
    least, greatest = blocks.aminmax(dim=-1, keepdim=True)
    edge, step = least.where(-least > greatest, greatest), ((greatest - least) / (2**bits - 1)).clamp(min=_TINY)
    return _on_grid(blocks, edge, -edge / (edge.abs() / step).round().clamp(min=1), (0, 2**bits - 1))


def _microscaled(blocks: Tensor) -> Tensor:
    scale = (blocks.abs().amax(-1, keepdim=True).clamp(min=_TINY).log2().floor() - 2).exp2()
    levels = _E2M1.to(blocks.device)
    return (
        levels[torch.bucketize((blocks.abs() / scale).contiguous(), (levels[1:] + levels[:-1]) / 2)].copysign(blocks)
        * scale
    )


def _in_blocks(name: str, rule: Callable[[Tensor], Tensor], *blocks: int | None) -> list[Quantiser]:
    return [Quantiser(f"{name}, {f'in blocks of {block}' if block else 'by rows'}", block, rule) for block in blocks]


QUANTISERS = [
    *_in_blocks("4 bits as in Q4_0", partial(_signed_largest, 4), 32, 64, 128),
    *_in_blocks("5 bits as in Q5_0", partial(_signed_largest, 5), 32),
    *_in_blocks("4 bits as in Q4_1", partial(_least_to_greatest, 4), 32, 64, 128),
    *_in_blocks("5 bits as in Q5_1", partial(_least_to_greatest, 5), 32),
    *_in_blocks("4 bits as in MLX", partial(_from_far_edge, 4), 32, 64, 128),
    *(each for bits in (3, 5, 6) for each in _in_blocks(f"{bits} bits as in MLX", partial(_from_far_edge, bits), 64)),
    *_in_blocks("4 bits with a zero point", _with_zero_point, 32, 64, 128, None),
    *_in_blocks("4 bits from -7 to 7", partial(_symmetric, 7), 32, 64, 128, None),
    *_in_blocks("4 bits from -8 to 7", partial(_symmetric, 7.5), 32, 64, 128, None),
    *_in_blocks("MXFP4", _microscaled, 32),
]
