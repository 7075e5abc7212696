"""The two things that are matched: a tensor in the engine's files, and a weight of the model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..arithmetic import Kernel


@dataclass(frozen=True)
class Type:
    """How a tensor was rounded."""

    name: str
    relative: float | None = None  # for a float type, the error that it explains
    bits: int = 16
    block: int | None = None  # how many values share a scale: None for a row, 0 for the whole tensor
    is_calibrated: bool = False  # GPTQ and its like give up closeness of the weights for closeness of the outputs

    @classmethod
    def of_bits(cls, bits: int, block: int | None = None, is_calibrated: bool = False) -> "Type":
        return cls(f"{bits}-bit rounding", bits=bits, block=block, is_calibrated=is_calibrated)


# Any of the wider types may have passed through f16.
FLOATS = {name: Type(name, 2**-11) for name in ("F64", "F32", "F16")} | {"BF16": Type("BF16", 2**-8)}
FP8 = {"F8_E4M3": Type("fp8", 0.07, 8), "F8_E5M2": Type("fp8", 0.14, 8)}


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    shape: tuple[int, ...]
    type: Type | None  # None for dequantised values, which don't say how they were rounded
    read: Callable[[], Tensor]  # in f32
    kernel: Kernel | None = None
    # Whether we know all that the converter does besides rounding. Only then is another layout a mistake.
    is_layout_known: bool = True

    @property
    def is_quantised(self) -> bool:
        return self.type is not None and self.type.bits < 16


@dataclass(frozen=True)
class Files:
    entries: list[Entry]
    architecture: str | None = None  # llama.cpp's name for the text model; None unless the files are GGUF


@dataclass(frozen=True, eq=False)
class Slot:
    name: str
    weight: Tensor
    axis: int | None  # where a matrix takes its input
    is_text: bool
    is_by_token: bool  # whether it has a row for each token, so that an engine may pad it or cut its padding

    @property
    def values(self) -> Tensor:
        return self.weight.data.cpu()

    def as_rows(self, values: Tensor) -> Tensor:
        """A row for each output."""
        if self.axis is not None:
            return values.movedim(self.axis, -1).flatten(0, -2)
        return values.flatten(1) if values.ndim > 1 else values.reshape(1, -1)

    def from_rows(self, rows: Tensor) -> Tensor:
        axis = self.axis or -1
        return rows.reshape(self.weight.movedim(axis, -1).shape).movedim(-1, axis).contiguous()


@dataclass(frozen=True)
class Outcome:
    """What the files hold for a slot."""

    entry: Entry
    values: Tensor | None  # in the checkpoint's layout, if they can be brought into it
    problem: str | None = None
    fits: bool = True  # whether the values are the checkpoint's, within what their type explains
    lacks_rows: bool = False  # whether some of them are the checkpoint's own, such as those of some experts
    is_rearranged: bool = False  # whether they fit only in another layout, in a format whose layouts we don't know
