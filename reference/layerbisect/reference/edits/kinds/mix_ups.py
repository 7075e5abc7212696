"""A module that is loaded from another's tensors: a sibling's, or a neighbouring layer's."""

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


def _shapes(module: Any) -> dict[str, Any]:
    return {name: weight.shape for name, weight in weights_of(module)}


def _take_weights(patches: Patches, module: Any, other: Any) -> None:
    for name, weight in weights_of(other):
        if _shapes(module).get(name) == weight.shape:
            patches.edit_weight(module, name, partial(lambda taken, own: taken.data.to(own), weight))


def _take_from_sibling(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    target, _, source = fault.target.partition(":")
    patches.places.find(fault, source)
    for module in patches.places.find(fault, target):
        for other in patches.places.in_layer(source, patches.places.of[module].layer)[:1]:
            _take_weights(patches, module, other)
            if fault.kind == _EXCHANGED.kind:
                _take_weights(patches, other, module)


def _take_from_neighbour(patches: Patches, fault: Fault) -> None:
    step = _NEIGHBOURS[fault.choice(tuple(_NEIGHBOURS))]
    for module in patches.places.find(fault, fault.target):
        place = patches.places.of[module]
        for other in patches.places.in_layer(place.name, place.layer + step) if place.layer is not None else []:
            _take_weights(patches, module, other)


MAKERS = {_EXCHANGED.kind: _take_from_sibling, _COPIED.kind: _take_from_sibling, _OF_LAYER.kind: _take_from_neighbour}
