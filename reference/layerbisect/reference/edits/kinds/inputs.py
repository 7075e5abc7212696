"""A layer's side inputs: the mask or rope that is meant for another layer."""

from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..rebuild import same
from ..rehearsal import ROPE_INPUTS, Arguments, SideInputs

_BORROWED = Wording(
    "input-of-layer",
    Plainness.LINE + 5,
    "gives the layer the `{name}` that the model makes for layer {value} and its like",
    "Give each type of layer its own `{name}`.",
)


def offer(offers: Offers) -> None:
    trace = offers.trace
    for module in trace.layers:
        place = offers.places.of[module]
        assert place.stack is not None and place.layer is not None
        side_inputs = trace.side_inputs.get(place.stack, {})
        for name in side_inputs.get(place.layer, {}):
            lenders = _first_of_each(side_inputs, name)
            if len(lenders) > 1 and (module in trace.layers_with_rope or not ROPE_INPUTS.search(name)):
                offers.add(_BORROWED, module, f":{name}", Choice(tuple(map(str, lenders))), name=name)


def _first_of_each(side_inputs: dict[int, Arguments], name: str) -> list[int]:
    """The first layer to get each different value of an argument."""
    firsts: list[int] = []
    for index, given in side_inputs.items():
        if name in given and not any(same(given[name], side_inputs[first][name]) for first in firsts):
            firsts.append(index)
    return firsts


def _borrow(patches: Patches, fault: Fault) -> None:
    target, _, name = fault.target.partition(":")
    lender, layers = fault.whole(0), patches.places.find(fault, target)
    place = patches.places.of[layers[0]]
    if place.stack is None or place.path or not name:
        raise fault.error(f"wants a layer and its argument, as in {fault.kind}:layer:attention_mask=0")
    patches.places.check_layers(Fault(fault.key, fault.value, frozenset([lender])), place.stack)
    for layer in layers:
        patches.part(SideInputs).borrow(layer, name, lender)


MAKERS = {_BORROWED.kind: _borrow}
