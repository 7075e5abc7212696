"""A layer's side inputs: the mask or rope that is meant for another layer, or a bias with the other sign."""

from functools import partial
from typing import Any

from torch import Tensor

from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches, named_arguments, with_arguments
from ..rebuild import same
from ..rehearsal import ROPE_INPUTS, Arguments, SideInputs
from ..trace import is_float

_BORROWED = Wording(
    "input-of-layer",
    Plainness.LINE + 5,
    "gives the layer the `{name}` that the model makes for layer {value} and its like",
    "Give each type of layer its own `{name}`.",
)
_NEGATED = Wording(
    "input-negated",
    Plainness.LINE + 5,
    "gives the layer `{name}` with the other sign",
    "Check the sign of `{name}`: a distance may be taken from the key to the query, or the other way.",
    is_rare=True,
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
        _offer_signs(offers, module)


def _offer_signs(offers: Offers, layer: Any) -> None:
    """For a float input beside the rows, such as ALiBi's bias. Masks and ropes have edits of their own."""
    call = offers.trace.calls.get(layer)
    for name, value in list(call.arguments.items())[1:] if call else []:
        if is_float(value) and "mask" not in name and not ROPE_INPUTS.search(name):
            offers.add(_NEGATED, layer, f":{name}", name=name)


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


def _negate(patches: Patches, fault: Fault) -> None:
    def around(layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(given := named_arguments(layer, args, kwargs).get(name), Tensor):
            raise fault.error(f"the layer is given no tensor named {name!r}")
        args, kwargs = with_arguments(layer, args, kwargs, {name: -given})
        return forward(*args, **kwargs)

    fault.no_value()
    target, _, name = fault.target.partition(":")
    for layer in patches.places.find(fault, target):
        patches.wrap(layer, partial(around, layer))


MAKERS = {_BORROWED.kind: _borrow, _NEGATED.kind: _negate}
