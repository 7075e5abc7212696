"""A module that is loaded from another's tensors: a sibling's, or another layer's."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..places import is_norm
from .weights import used_modules, weights_of

_EXCHANGED = Wording(
    "weight-exchanged",
    Plainness.WEIGHT,
    "exchanges the weights of {site} and `{other}`",
    "Load the weights of {site} and `{other}` each under its own name.",
)
_COPIED = Wording(
    "weight-copied", Plainness.WEIGHT + 2, "uses the weights of `{other}` for {site}", "Give {site} its own weights."
)
_OF_LAYER = Wording(
    "weight-of-layer",
    Plainness.WEIGHT + 6,
    "uses the {value} layer's weights for {site}",
    "Load the weights of {site} from its own layer.",
)
_NEIGHBOURS = {"previous": -1, "next": 1}
_MISLOADED = Wording(
    "layer-misloaded",
    Plainness.WEIGHT + 4,
    "runs the layer with the weights of another layer ({value})",
    "Load each layer from its own number: add a pipeline stage's offset, and sort the tensors' names by number.",
    is_rare=True,
)
_ORDERS = ("first", "alphabetical")
_MOST_SIBLINGS = 10  # more are experts or the like, whose pairs are too many to try


def offer(offers: Offers) -> None:
    places, model = offers.places, offers.trace.model
    table = model.language.get_input_embeddings()
    for module in filter(_shapes, used_modules(offers)):
        place = places.of[module]
        # Converters often mix up norms, since one name means different norms in different families.
        copied, of_layer = (replace(wording, is_rare=not is_norm(module)) for wording in (_COPIED, _OF_LAYER))
        siblings = list(places.parent[module].children()) if place.path else []
        alike = [other for other in siblings if _shapes(other) == _shapes(module)]
        for other in (other for other in alike if other is not module and len(alike) <= _MOST_SIBLINGS):
            for wording in (_EXCHANGED, copied) if alike.index(module) < alike.index(other) else (copied,):
                offers.add(wording, module, f":{places.of[other].name}", with_like=False, other=places.of[other].path)
        if module is model.head and table.weight is not module.weight and table.weight.shape == module.weight.shape:
            offers.add(_COPIED, module, f":{places.of[table].name}", other=places.of[table].path)
        if place.stack:
            offers.add(of_layer, module, "", Choice(tuple(_NEIGHBOURS)))
    for layers in places.stacks.values():
        # A pipeline's stages start at these.
        starts = {1, *(len(layers) * stage // stages for stages in (2, 3, 4) for stage in range(1, stages))} - {0}
        offsets = (f"{sign}{start}" for start in sorted(starts) for sign in "-+")
        choice = Choice((*offsets, *_ORDERS))
        for layer in (layer for layer in layers if layer in offers.trace.layers):
            offers.add(_MISLOADED, layer, "", choice)


def _shapes(module: Any) -> dict[str, Any]:
    return {name: weight.shape for name, weight in weights_of(module)}


def _take_weights(patches: Patches, module: Any, other: Any) -> None:
    for name, weight in weights_of(other):
        if _shapes(module).get(name) == weight.shape:
            patches.edit_weight(module, name, partial(lambda taken, own: taken.data.to(own), weight))


def _take_from_sibling(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    for module, other in patches.places.find_pairs(fault):
        _take_weights(patches, module, other)
        if fault.kind == _EXCHANGED.kind:
            _take_weights(patches, other, module)


def _take_from_neighbour(patches: Patches, fault: Fault) -> None:
    step = _NEIGHBOURS[fault.choice(tuple(_NEIGHBOURS))]
    for module in patches.places.find(fault, fault.target):
        place = patches.places.of[module]
        for other in patches.places.in_layer(place.name, place.layer + step) if place.layer is not None else []:
            _take_weights(patches, module, other)


def _take_whole_layer(patches: Patches, fault: Fault) -> None:
    offset = 0 if fault.value in _ORDERS else fault.whole()
    for layer in patches.places.find(fault, fault.target):
        place = patches.places.of[layer]
        if place.stack is None or place.layer is None or place.path:
            raise fault.error("wants the target `layer` or `tower/layer`")
        layers = patches.places.stacks[place.stack]
        by_order = dict(zip(_ORDERS, (0, sorted(range(len(layers)), key=str)[place.layer]), strict=True))
        source = by_order.get(fault.value or "", place.layer + offset)
        others = dict(layers[source].named_modules()) if 0 <= source < len(layers) else {}
        for path, module in layer.named_modules():
            if path in others:
                _take_weights(patches, module, others[path])


MAKERS = {
    _MISLOADED.kind: _take_whole_layer,
    _EXCHANGED.kind: _take_from_sibling,
    _COPIED.kind: _take_from_sibling,
    _OF_LAYER.kind: _take_from_neighbour,
}
