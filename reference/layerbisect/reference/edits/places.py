"""The names that keys give to modules.

self_attn.q_norm         in a text layer, where `layer` is the layer itself
tower/attn.qkv           in a layer of the tower
/model.norm              outside the layers, by its whole path
self_attn.all-RMSNorm    the children of that class of one module
all-RMSNorm              every module of that class in a layer
ln_1+ln_2                each of those
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

from torch import nn

from ..model import Model
from .edit import Fault, Stack

_Kept = TypeVar("_Kept")
_PREFIXES = {"text": "", "tower": "tower/", None: "/"}
LAYER_NAMES: dict[Stack, str] = {"text": "layer", "tower": "tower/layer"}


def kept_with_model(make: Callable[[Model], _Kept]) -> Callable[[Model], _Kept]:
    """Makes something once for each model, and lets it go with the model."""

    @wraps(make)
    def get(model: Model) -> _Kept:
        kept: dict[Any, _Kept] = vars(model).setdefault("_kept_by_edits", {})
        if make not in kept:
            kept[make] = make(model)
        return kept[make]

    return get


@dataclass(frozen=True)
class Place:
    stack: Stack | None
    layer: int | None
    path: str  # within the layer; empty for the layer itself

    @property
    def site(self) -> str:
        return self.path or ("layer" if self.stack else "")

    @property
    def layers(self) -> frozenset[int]:
        return frozenset() if self.layer is None else frozenset([self.layer])

    @property
    def name(self) -> str:
        return _PREFIXES[self.stack] + self.site


class Places:
    def __init__(self, model: Model) -> None:
        self.stacks: dict[Stack, list[Any]] = {"text": model.layers, "tower": model.tower}
        self.of: dict[Any, Place] = {module: Place(None, None, path) for path, module in model.module.named_modules()}
        for stack, layers in self.stacks.items():
            for index, layer in enumerate(layers):
                self.of |= {module: Place(stack, index, path) for path, module in layer.named_modules()}
        self.parent = {child: module for module in self.of for child in module.children()}
        self.named: dict[str, list[Any]] = defaultdict(list)
        for module, place in self.of.items():
            for name in (place.name, *self.groups(module)):
                self.named[name].append(module)

    def groups(self, module: Any) -> dict[str, str]:
        """The names that a module shares with its like, each with its description."""
        place, kind = self.of[module], type(module).__name__
        if not place.path:
            return {}
        prefix, parent = _PREFIXES[place.stack], self.of[self.parent[module]].site
        groups = {}
        if (numbered := re.sub(r"\.[0-9]+\b", ".all", place.path)) != place.path:
            groups[prefix + numbered] = f"every `{numbered.replace('.all', '.N')}`"
        if place.stack:
            groups[f"{prefix}all-{kind}"] = f"every `{kind}`"
            holder = "the layer itself" if parent == "layer" else f"`{parent}`"
            groups[f"{prefix}{parent}.all-{kind}"] = f"each `{kind}` of {holder}"
        return groups

    def layer_of(self, module: Any) -> Any:
        """The layer that a module is in, or None."""
        place = self.of[module]
        return None if place.stack is None or place.layer is None else self.stacks[place.stack][place.layer]

    def in_layer(self, name: str, layer: int | None) -> list[Any]:
        modules = (module for part in name.split("+") for module in self.named.get(part, []))
        return [module for module in modules if self.of[module].layer == layer]

    def find(self, fault: Fault, name: str) -> list[Any]:
        """The modules of that name in the fault's layers."""
        if "+" in name:
            return [module for part in name.split("+") for module in self.find(fault, part)]
        modules = self.named.get(name)
        if not modules:
            like = difflib.get_close_matches(name, self.named, n=1)
            raise fault.error(f"this model has no module {name!r}" + (f"; did you mean {like[0]}?" if like else ""))
        if fault.layers is None:
            return modules
        self.check_layers(fault, self.of[modules[0]].stack)
        modules = [module for module in modules if self.of[module].layer in fault.layers]
        if not modules:
            raise fault.error(f"none of those layers has a module {name!r}")
        return modules

    def find_pairs(self, fault: Fault) -> list[tuple[Any, Any]]:
        """For a target MODULE:OTHER, each such module with the other one of its layer."""
        targets, _, others = (names.split("+") for names in fault.target.partition(":"))
        if len(targets) != len(others):
            raise fault.error("wants as many modules before the second colon as after it")
        pairs = []
        for target, other in zip(targets, others, strict=True):
            self.find(fault, other)
            pairs += [
                (one, two) for one in self.find(fault, target) for two in self.in_layer(other, self.of[one].layer)
            ]
        return pairs

    def check_layers(self, fault: Fault, stack: Stack | None) -> None:
        if fault.layers is None:
            return
        if stack is None:
            raise fault.error("acts outside the layers, so it takes no @LAYERS")
        if max(fault.layers, default=0) >= (count := len(self.stacks[stack])):
            raise fault.error(f"this model has {count} {stack} layers, counted from 0")


places_of = kept_with_model(Places)


def is_norm(module: Any) -> bool:
    return "norm" in type(module).__name__.lower()


def is_position_table(places: Places, module: Any) -> bool:
    return isinstance(module, nn.Embedding) and re.search("pos|wpe", places.of[module].path) is not None


def is_rotary(module: Any) -> bool:
    """Whether a module makes rope tables."""
    return re.search("rotary|rope", type(module).__name__, re.IGNORECASE) is not None
