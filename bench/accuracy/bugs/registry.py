"""The table of bugs, and the seeded choices that each one makes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

from ..cases import Injected, Value
from ..port import Port

V = TypeVar("V", bound=Value)

# By what a model has: a tower that the inputs use, slices, deepstack, a q/k norm, linear attention, a head of its own.
EVERY = ("minicpmv4_7", "qwen3_vl", "smolvlm")
PICTURED = QK_NORMED = ("minicpmv4_7", "qwen3_vl")
ANY_TOWER = (*PICTURED, "smolvlm-picture")
SLICED = HYBRID = ("minicpmv4_7",)
DEEPSTACKED = ("qwen3_vl",)
UNTIED = ("minicpmv4_7", "smolvlm")

_SHARE_IN_ALL_LAYERS = 0.7
_LEAST_FACTOR = 1.25  # between a wrong number and the right one


class Draw:
    """Makes a bug's choices from a seed, and remembers them as the truth."""

    def __init__(self, port: Port, seed: str) -> None:
        self.port, self.random = port, Random(seed)
        self._chosen: dict[str, Any] = {}

    def value(self, *values: V) -> V:
        self._chosen["value"] = value = self.random.choice(values)
        return value

    def number(self, low: float, high: float, healthy: float = 1) -> float:
        """Any wrong one in the range, with each decade as likely as another."""
        while True:
            number = float(f"{math.exp(self.random.uniform(math.log(low), math.log(high))):.3g}")
            if max(number / healthy, healthy / number) >= _LEAST_FACTOR:
                self._chosen["value"] = number
                return number

    def form(self, *forms: str) -> str:
        self._chosen["form"] = form = self.random.choice(forms)
        return form

    def layers(self, having: str = "mlp") -> list[Any]:
        """Of the text layers that have this block: mostly all, else one, or a run of them."""
        indexes: Sequence[int] = self._having(having)
        if self.random.random() > _SHARE_IN_ALL_LAYERS:
            first = self.random.randrange(len(indexes))
            indexes = indexes[first : first + self.random.choice([1, self.random.randint(2, 5)])]
        return self._remember(indexes)

    def one_layer(self, having: str = "mlp") -> Any:
        return self._remember([self.random.choice(self._having(having))])[0]

    def all_layers(self, having: str) -> list[Any]:
        return self._remember(self._having(having))

    def blocks(self, name: str) -> list[Any]:
        return [getattr(layer, name) for layer in self.layers(name)]

    def truth(self, fault: str) -> Injected:
        return Injected(fault, **self._chosen)

    def _having(self, block: str) -> list[int]:
        return [index for index, layer in enumerate(self.port.layers) if hasattr(layer, block)]

    def _remember(self, indexes: Sequence[int]) -> list[Any]:
        self._chosen["layers"] = list(indexes)
        return [self.port.layers[index] for index in indexes]


Patch = Callable[[Port, Draw], None]


@dataclass(frozen=True)
class Bug:
    id: str
    models: tuple[str, ...]
    patch: Patch
    in_catalogue: bool


BUGS: dict[str, Bug] = {}  # by name: the id, followed by `.variant` where the matrix has several cases of one fault


def bug(name: str, models: tuple[str, ...] = EVERY, in_catalogue: bool = True) -> Callable[[Patch], Patch]:
    def register(patch: Patch) -> Patch:
        BUGS[name] = Bug(name.split(".")[0], models, patch, in_catalogue)
        return patch

    return register
