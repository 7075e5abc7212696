"""A norm in the wrong place: after the module that it should come before, or where the model has none."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ..edit import Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..places import is_norm
from ..trace import is_float

_MOVED = Wording(
    "norm-moved",
    Plainness.MODULE + 2,
    "applies {site} after `{other}`, not before it",
    "Apply {site} to the input of `{other}`.",
)
_ADDED = Wording(
    "norm-added",
    Plainness.MODULE + 2,
    "applies `{other}` to the input of {site}, which the model does not",
    "Give {site} its input without `{other}`.",
)


def offer(offers: Offers) -> None:
    calls, places = offers.trace.calls, offers.places
    # A tower often has a last norm that the model never uses.
    loose = [module for module, place in places.of.items() if place.stack is None and is_norm(module)]
    for module, call in calls.items():
        given = next(iter(call.arguments.values()), None)
        if given is None or not is_float(given) or is_norm(module):
            continue
        for norm in filter(is_norm, calls):
            if calls[norm].output == given and places.parent.get(norm) is places.parent.get(module):
                other = places.of[module]
                offers.add(_MOVED, norm, f":{other.name}", with_like=False, other=other.path)
        is_in_projector = places.of[module].stack is None and isinstance(module, nn.Linear)
        for norm in loose if is_in_projector else []:
            if getattr(getattr(norm, "weight", None), "shape", None) == given.shape[-1:]:
                offers.add(_ADDED, module, f":{places.of[norm].name}", with_like=False, other=places.of[norm].path)


def _pairs(patches: Patches, fault: Fault) -> list[tuple[Any, Any]]:
    fault.no_value()
    (target, _, other), places = fault.target.partition(":"), patches.places
    places.find(fault, other)
    return [(one, two) for one in places.find(fault, target) for two in places.in_layer(other, places.of[one].layer)]


def _move(patches: Patches, fault: Fault) -> None:
    def then_normalise(normalise: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return (normalise(output[0]), *output[1:]) if isinstance(output, tuple) else normalise(output)

    for norm, module in _pairs(patches, fault):
        patches.wrap(module, partial(then_normalise, norm.forward))
        patches.wrap(norm, lambda _, rows: rows)


def _add(patches: Patches, fault: Fault) -> None:
    def normalise_first(norm: Any, forward: Any, rows: Tensor, /) -> Any:
        return forward(norm.forward(rows).to(rows.dtype))

    for module, norm in _pairs(patches, fault):
        patches.wrap(module, partial(normalise_first, norm))


MAKERS = {_MOVED.kind: _move, _ADDED.kind: _add}
