"""Reaches the modules that make a stack's rope tables, for all of its layers or for some."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..model import Model
from .edit import Fault, Stack
from .patches import Patches, named_arguments, with_arguments
from .places import LAYER_NAMES, is_rotary
from .rehearsal import SideInputs

AroundRotary = Callable[..., Any]  # called as around(rotary, forward, *args, **kwargs)


def rotaries(model: Model, stack: Stack = "text") -> list[Any]:
    text = set(model.decoder.modules())
    return [module for module in model.module.modules() if is_rotary(module) and (module in text) == (stack == "text")]


def wrap_rotaries(patches: Patches, fault: Fault, around: AroundRotary, stack: Stack = "text") -> None:
    """`around` makes the tables that the fault's layers get."""

    def wrap_all(modules: list[Any], patches: Patches) -> None:
        for module in modules:
            patches.wrap(module, partial(around, module))

    places, found = patches.places, rotaries(patches.model, stack)
    layers = places.find(fault, LAYER_NAMES[stack])
    if not found:
        raise fault.error(f"this model's {stack} layers have no rope")
    shared = [module for module in found if places.layer_of(module) is None]
    wrap_all([module for module in found if places.layer_of(module) in layers], patches)
    if fault.layers is None:
        wrap_all(shared, patches)
    else:
        patches.part(SideInputs).edit(layers, partial(wrap_all, shared))


def with_positions(move: Callable[[Tensor], Tensor]) -> AroundRotary:
    """For a rotary or a table of position embeddings."""

    def around(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(module, args, kwargs)
        name = "position_ids" if given.get("position_ids") is not None else "input"
        args, kwargs = with_arguments(module, args, kwargs, {name: move(given[name])} if name in given else {})
        return forward(*args, **kwargs)

    return around


def with_frequencies(model: Model, change: Callable[[Tensor], Tensor]) -> AroundRotary:
    def around(rotary: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with Patches(model) as call:
            for name, own in frequencies_of(rotary).items():
                call.set(rotary, name, change(own), "_buffers")
            return forward(*args, **kwargs)

    return around


def frequencies_of(rotary: Any) -> dict[str, Tensor]:
    """A rotary can have a table for each type of layer, and a copy of it from which a dynamic rope starts."""
    return {name: table for name, table in rotary._buffers.items() if name.endswith("inv_freq")}
