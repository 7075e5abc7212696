"""What a hypothesis is (`Edit`), and one with its value and layers filled in (`Fault`). Both are plain data."""

import math
import re
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from ..._words import ranges
from ..errors import InputError

Stack = Literal["text", "tower"]

_FAULT = re.compile(r"(?P<key>[a-z-]+:[\w./:+-]+)(=(?P<value>[\w.,+-]+))?(@(?P<layers>[^@]*))?", re.ASCII)
_RUN = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


@dataclass(frozen=True)
class Choice:
    """The value is one of a few words."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Scale:
    """The value is a number to be fitted. `healthy` is the model's own, where it has one."""

    healthy: float | None
    usual: tuple[float, ...]
    range: tuple[float, float]


@dataclass(frozen=True)
class Rows:
    """The value is a number of rows, 1 or more."""

    spares_earlier_rows: bool = False  # whether the rows before that number surely stay right


@dataclass(frozen=True)
class Offset:
    """The value is a whole number of either sign."""


@dataclass(frozen=True)
class Fitted:
    """The value is a list of numbers, which the worker fits to the port's output when it is asked to."""


Parameter = Choice | Scale | Rows | Offset | Fitted | None


@dataclass(frozen=True)
class Source:
    file: str  # the base name
    line: int
    text: str
    around: tuple[int, tuple[str, ...]]  # the number of the first of a few surrounding lines, and those lines


@dataclass(frozen=True)
class Edit:
    key: str  # KIND:TARGET; the same in every layer and on every prompt
    kind: str
    parameter: Parameter
    stack: Stack | None  # whose layers a fault's `layers` count; None outside any layer
    what: str  # completes "The port ...", and may hold {value}
    fix: str
    site: str | None  # the module's path, relative to its layer if it is in one
    source: Source | None
    plainness: int  # of edits that compute the same function, the lowest is reported
    is_rare: bool = False  # it is tried only once a step is known to be wrong, when no common edit fits closely
    needs_all_rows: bool = False  # what it does to the first rows depends on how many follow


class Plainness(IntEnum):
    """Ways to say one mistake, from the plainest. Kinds are ranked within a way by adding up to 9."""

    USER = 0
    CONFIG = 10
    LINE = 20
    MODULE = 30
    WEIGHT = 40
    CONSTANT = 50


@dataclass(frozen=True)
class Fault:
    key: str
    value: str | None = None
    layers: frozenset[int] | None = None  # None: wherever the key acts

    @staticmethod
    def parse(text: str) -> "Fault":
        match = _FAULT.fullmatch(text)
        if match is None:
            raise InputError(f"--fault {text!r}: wants KIND:TARGET[=VALUE][@LAYERS], such as module-skipped:mlp@3,7-9")
        layers = None if match["layers"] is None else _parse_layers(match["layers"], text)
        return Fault(match["key"], match["value"], layers)

    def __str__(self) -> str:
        value = "" if self.value is None else f"={self.value}"
        return self.key + value + ("" if self.layers is None else f"@{ranges(self.layers)}")

    @property
    def kind(self) -> str:
        return self.key.partition(":")[0]

    @property
    def target(self) -> str:
        return self.key.partition(":")[2]

    def error(self, reason: str) -> InputError:
        return InputError(f"--fault {self}: {reason}")

    def no_value(self) -> None:
        if self.value is not None:
            raise self.error("takes no value")

    def number(self) -> float:
        try:
            number = float(self.value or "")
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.error(f"wants a number, as in {self.key}=2")
        return number

    def numbers(self) -> list[float]:
        return [replace(self, value=word).number() for word in (self.value or "").split(",")]

    def whole(self, least: int = -(2**31)) -> int:
        number = self.number()
        if not number.is_integer() or not least <= number < 2**31:
            raise self.error("wants a whole number" + (f", {least} or more" if least >= 0 else ""))
        return int(number)

    def choice(self, names: tuple[str, ...]) -> str:
        if self.value is None or self.value not in names:
            raise self.error(f"wants one of these values: {', '.join(names)}")
        return self.value


def scale_around(healthy: float, *usual: float) -> Scale:
    """A number to be fitted, in a range that is wide enough for the usual mistakes with a number of this size."""
    if 0 < healthy <= 1e-4:  # an epsilon
        usual, limits = (*usual, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3), (1e-12, 1.0)
    elif healthy >= 5000:  # a rope's base, or a context length
        usual, limits = (*usual, 1e4, 1e5, 5e5, 1e6, 1e7), (10.0, max(1e9, healthy * 100))
    else:
        size = abs(healthy) or 1.0
        sign = -1.0 if healthy < 0 else 1.0
        usual = (*usual, sign, sign * size / 2, sign * size * 2, sign * size**2, sign * size**0.5, sign / size)
        ends = sorted([sign * min(size, 1) / 100, sign * max(size, 1) * 100])
        limits = (ends[0], ends[1])
    within = [number for number in usual if number != healthy and limits[0] <= number <= limits[1]]
    return Scale(float(healthy), tuple(dict.fromkeys(map(float, within))), limits)


def parse_run(text: str) -> range | None:
    """Such as 5 or 4-7."""
    match = _RUN.fullmatch(text)
    return (range(int(match[1]), int(match[2] or match[1]) + 1) or None) if match else None


def _parse_layers(spans: str, text: str) -> frozenset[int]:
    layers: set[int] = set()
    for span in spans.split(","):
        if (run := parse_run(span)) is None:
            raise InputError(f"--fault {text!r}: after @ it wants layers such as 3,7-9")
        layers.update(run)
    return frozenset(layers)
