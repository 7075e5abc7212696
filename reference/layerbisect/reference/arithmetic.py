"""What a precision does to each weight of one model. The floors and the draws of noise both follow it."""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from .grids import OF_INPUTS, OF_WEIGHTS, Grid
from .rounding import HALF_TYPES


@dataclass(frozen=True)
class Kernel:
    """How an engine multiplies by one of its quantised matrices, as far as its files say."""

    inputs: Grid | None  # what it rounds the rows to
    is_half: bool = False  # whether the model around it computes in 16 bits


class Arithmetic:
    """`matrices` are those that an engine quantises, with their input axes. `engines` are the weights that are an
    engine's own, which are quantised already. Where their files name a kernel, that counts at every precision but f32.
    """

    def __init__(
        self,
        precision: str,
        weights: list[Tensor],
        text: Set[Tensor],
        matrices: Mapping[Tensor, int],
        engines: Mapping[Tensor, Kernel | None],
    ) -> None:
        kernels = {weight: kernel for weight, kernel in engines.items() if kernel and precision != "f32"}
        is_quantised = precision in OF_WEIGHTS
        is_half = is_quantised and any(kernel.is_half for kernel in kernels.values())
        self._text = text
        self._text_type = torch.bfloat16 if is_half else HALF_TYPES.get(precision, torch.float32)
        self._tower_type = torch.bfloat16 if is_quantised else self._text_type
        # The matrices that are still to be quantised, and their grid.
        self.axes = {weight: axis for weight, axis in matrices.items() if is_quantised and weight not in engines}
        self.grid = OF_WEIGHTS[precision] if self.axes else None
        inputs = dict.fromkeys(matrices, OF_INPUTS.get(precision))
        inputs |= {weight: kernel.inputs for weight, kernel in kernels.items()}
        self._inputs = {weight: inputs.get(weight) for weight in weights}
        counts = Counter(inputs[weight] for weight in matrices if weight in text)
        self.usual_inputs = max(counts, key=counts.__getitem__, default=None)
        self.rounds_inputs = any(inputs.values())

    def type_of(self, weight: Tensor) -> torch.dtype:
        return self._text_type if weight in self._text else self._tower_type

    def inputs_of(self, matrix: Tensor, otherwise: Grid | None = None) -> Grid | None:
        """The grid of the rows that a weight, or a view of one, multiplies. `otherwise` is for any other tensor."""
        weight = matrix if matrix in self._inputs or matrix._base is None else matrix._base
        return self._inputs.get(weight, otherwise)

    def is_like(self, other: "Arithmetic") -> bool:
        """Whether a run with either gives the same."""
        return self._key() == other._key()

    def _key(self) -> tuple[object, ...]:
        return self._text_type, self._tower_type, self.grid, list(self._inputs.values())
