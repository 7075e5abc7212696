"""The values that a quantised weight or activation can take."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 32
_EXPONENT_BITS = 0x7F80_0000


@dataclass(frozen=True)
class Grid:
    levels: int  # from zero to the largest value, in the smallest step
    mantissa: int | None = None  # the bits of a float type, whose steps grow with the value
    block: int | None = None  # how many values share a scale; None for a whole row
    step: float | None = None  # the smallest step, where calibration has fixed it

    def rounded(self, values: Tensor, stretch: float = 1.0) -> Tensor:
        """A round trip in f32, with the blocks along the last axis. `stretch` widens every step."""
        blocks = self._blocks(values)
        if self == Q4:
            return _rows(_q4_0(blocks), values)
        step = self._step(blocks) * stretch
        scaled = (blocks * _inverse(step)).clamp_(-self.levels, self.levels)
        if self.mantissa is not None:
            spacing = power_of_two(scaled).div_(2**self.mantissa).clamp_(min=1)
            return _rows(scaled.div_(spacing).round_().mul_(spacing).mul_(step), values)
        levels = scaled.abs().add_(0.5).floor_().copysign_(scaled)  # as in Q8_0, halves go away from zero
        return _rows(levels.mul_(step.half().float() if self.block else step), values)

    def drawn(self, values: Tensor, random: torch.Generator) -> Tensor:
        """With errors of the size that rounding makes, but other ones each time."""
        if self.mantissa is not None:
            return self.rounded(values, 1 + float(torch.rand((), generator=random)))
        blocks = self._blocks(values)
        step = self._step(blocks)
        noisy = uniform_like(blocks, random).mul_(step).add_(blocks)
        if self.block is None:  # beside an outlier most of a row becomes zero, which is less than a step's error
            noisy = noisy.masked_fill_(blocks.abs() < step / 2, 0).clamp_(-self.levels * step, self.levels * step)
        return _rows(noisy, values)

    def _blocks(self, values: Tensor) -> Tensor:
        """A short last block is padded with zeros, which change no scale."""
        size = self.block or values.shape[-1]
        short = -values.shape[-1] % size
        return torch.unflatten((functional.pad(values, (0, short)) if short else values).float(), -1, (-1, size))

    def _step(self, blocks: Tensor) -> Tensor:
        return blocks.new_tensor(self.step) if self.step else blocks.abs().amax(-1, keepdim=True) / self.levels


Q8 = Grid(127, block=BLOCK)  # llama.cpp's Q8_0
Q4 = Grid(8, block=BLOCK)  # its Q4_0
INT8 = Grid(127)
E4M3 = Grid(448 * 512, mantissa=3)
E2M1 = Grid(6 * 2, mantissa=1)

# For each quantised precision, the grid of the matrices and that of the rows which they multiply.
OF_WEIGHTS = {"q8": Q8, "int8": INT8, "fp8": E4M3, "q4": Q4}
OF_INPUTS = OF_WEIGHTS | {"q4": Q8}


def power_of_two(values: Tensor) -> Tensor:
    """The largest that is not above each f32 value's size."""
    return (values.contiguous().view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def uniform_like(values: Tensor, random: torch.Generator) -> Tensor:
    return torch.empty(values.shape).uniform_(-0.5, 0.5, generator=random).to(values.device)


def _q4_0(blocks: Tensor) -> Tensor:
    """The value that is furthest from zero becomes -8, and the others -8 to 7."""
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return (blocks * _inverse(step)).add_(8.5).floor_().clamp_(max=15).sub_(8).mul_(step.half().float())


def _rows(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(-2)[..., : like.shape[-1]].contiguous()


def _inverse(step: Tensor) -> Tensor:
    return torch.where(step == 0, 0, 1 / step)
