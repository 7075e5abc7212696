"""Gives chosen layers the masks and rope tables that an edited model would have made for them.

The code before the layers is run an extra time with the edit in force, and with layers that only note their arguments.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..._layers import tower_of
from ..model import Model
from .edit import Stack
from .patches import Patches, named_arguments, with_arguments
from .places import kept_with_model, places_of

Patch = Callable[[Patches], None]
Arguments = dict[str, Any]

# The arguments of a layer that say where its rows are and what they see. Others may depend on earlier layers.
ROPE_INPUTS = re.compile(r"position_embeddings|rotary|rope|freq|^cos$|^sin$")
_SIDE_INPUTS = re.compile(rf"mask|position_ids|seqlen|alibi|{ROPE_INPUTS.pattern}")
_MAX_RESULTS = 4


class _Finished(Exception):
    """The last layer that a rehearsal is for has been reached."""


class Stage:
    """The module that makes the side inputs of one stack, and calls its layers."""

    def __init__(self, model: Model, stack: Stack) -> None:
        places = places_of(model)
        self.model, self.layers = model, places.stacks[stack]
        self.holder = outer = model.decoder if stack == "text" else tower_of(model.module, self.layers[0])
        while stack == "text" and (outer := places.parent.get(outer)) is not None:
            if _makes_masks(outer):  # as where a picture's rows see each other
                self.holder = outer
        inside = set(self.holder.modules())
        self._outside = [module for module, place in places.of.items() if place.stack is None and module in inside]
        self._results = 0  # how many values a layer returns; 0 for a bare tensor

    def rehearse(self, call: Callable[[], Any], patches: Sequence[Patch], last: int) -> dict[int, Arguments]:
        """The side inputs of each layer up to `last`, when the holder's forward `call` is made under `patches`."""
        for results in range(self._results, _MAX_RESULTS):
            with suppress(ValueError):  # the holder unpacks more values
                found = self._rehearse(call, patches, last, results)
                self._results = results
                return found
        return self._rehearse(call, patches, last, self._results)

    def _rehearse(self, call: Any, patches: Sequence[Patch], last: int, results: int) -> dict[int, Arguments]:
        found: dict[int, Arguments] = {}

        def stand_in(layer: Any, index: int | None, /, *args: Any, **kwargs: Any) -> Any:
            arguments = named_arguments(layer, args, kwargs)
            if index is not None:
                found[index] = {name: value for name, value in arguments.items() if _SIDE_INPUTS.search(name)}
            if index == last:
                raise _Finished
            rows = (args[0] if args else arguments["hidden_states"]).clone()
            return (rows, *[None] * (results - 1)) if results else rows

        with Patches(self.model) as scratch, suppress(_Finished):
            for patch in patches:
                patch(scratch)
            # `_call_impl` is what runs a module's hooks. They belong to the real forward, and must not see this one.
            for module in self._outside:
                if module._forward_hooks or module._forward_pre_hooks:
                    scratch.set(module, "_call_impl", module.forward)
            indices = {layer: index for index, layer in enumerate(self.layers)}
            for layer in (*self.model.layers, *self.model.tower):
                scratch.set(layer, "_call_impl", partial(stand_in, layer, indices.get(layer)))
            call()
        return found


@kept_with_model
def stages_of(model: Model) -> dict[Stack, Stage]:
    return {stack: Stage(model, stack) for stack, layers in places_of(model).stacks.items() if layers}


class SideInputs:
    """Collects what the faults of one block do to each layer's side inputs, and carries it out in every forward."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._edits: dict[Any, tuple[Patch, ...]] = defaultdict(tuple)
        self._borrowed: dict[Any, dict[str, int]] = defaultdict(dict)
        self._rehearsed: dict[Any, Arguments] = {}
        self._layers: dict[Stack, dict[Any, int]] = {}

    def edit(self, layers: Collection[Any], patch: Patch) -> None:
        """These layers get the side inputs that the model makes under `patch`."""
        for layer in layers:
            self._edits[layer] += (patch,)
            self._take_over(layer)

    def borrow(self, layer: Any, argument: str, lender: int) -> None:
        """The layer gets the argument that is meant for another."""
        self._borrowed[layer][argument] = lender
        self._take_over(layer)

    def _take_over(self, layer: Any) -> None:
        place = self._patches.places.of[layer]
        assert place.stack is not None and place.layer is not None
        if place.stack not in self._layers:
            self._layers[place.stack] = {}
            self._patches.wrap(stages_of(self._patches.model)[place.stack].holder, partial(self._hold, place.stack))
            self._patches.part(keep_whole_cache)
        if layer not in self._layers[place.stack]:
            self._layers[place.stack][layer] = place.layer
            self._patches.wrap(layer, partial(self._run_layer, layer))

    def _hold(self, stack: Stack, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        stage, call = stages_of(self._patches.model)[stack], partial(forward, *args, **kwargs)
        layers = self._layers[stack]
        last = max(max([index, *self._borrowed[layer].values()]) for layer, index in layers.items())
        rehearsals = {edits: stage.rehearse(call, edits, last) for edits in {self._edits[layer] for layer in layers}}
        for layer, index in layers.items():
            found = rehearsals[self._edits[layer]]
            own = found.get(index, {}) if self._edits[layer] else {}
            lent = self._borrowed[layer].items()
            self._rehearsed[layer] = own | {name: found[i][name] for name, i in lent if name in found.get(i, {})}
        return call()

    def _run_layer(self, layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_arguments(layer, args, kwargs, self._rehearsed.get(layer, {}))
        return forward(*args, **kwargs)


def keep_whole_cache(patches: Patches) -> None:
    """A new cache keeps the keys that leave a sliding window, since a layer with another mask may see them."""

    def around(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if type(value).__name__.endswith("Cache") and hasattr(value, "layers"):
                for index, entry in enumerate(value.layers):
                    if type(entry) is DynamicSlidingWindowLayer and entry.get_seq_length() == 0:
                        value.layers[index] = DynamicLayer()
        return forward(*args, **kwargs)

    patches.wrap(patches.model.layers[0], around)


def _makes_masks(module: Any) -> bool:
    names = inspect.unwrap(type(module).forward).__code__.co_names
    return any(re.fullmatch(r"create_\w*mask\w*", name) for name in names)
