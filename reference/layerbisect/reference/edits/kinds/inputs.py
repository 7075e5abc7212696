"""A layer's side inputs: another layer's mask or rope, and rope tables or embeddings for the wrong positions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..edit import Choice, Fault, Offset, Parameter, Plainness, Rows, Scale, scale_around
from ..offers import Offers, Wording
from ..patches import Patches, named_arguments, with_arguments
from ..places import Places, is_rotary
from ..rebuild import same
from ..rehearsal import ROPE_INPUTS, Arguments, SideInputs

_FIX = "Give {site} the positions that the model uses. They may be right in the dump, and wrong where they are used."


@dataclass(frozen=True)
class _Rule:
    wording: Wording
    parameter: Parameter
    move: Callable[[Tensor, Any], Tensor]  # (positions, value)
    needs_planes: bool = False  # only for a rope with a position on each of several axes


def _rule(kind: str, what: str, parameter: Parameter, move: Any, needs_planes: bool = False) -> _Rule:
    return _Rule(Wording(f"positions-{kind}", Plainness.MODULE + 6, what, _FIX), parameter, move, needs_planes)


def _counting(positions: Tensor, _: None) -> Tensor:
    return (positions[..., :1] + torch.arange(positions.shape[-1], device=positions.device)).expand_as(positions)


_SCALED = _rule("scaled", "multiplies the positions by {value} in {site}", scale_around(1.0, 0.25, 0.125), torch.mul)
_SHIFTED = _rule("shifted", "adds {value} to the positions in {site}", Offset(), torch.add)
_RULES = [
    _SCALED,
    _SHIFTED,
    _rule("wrapped", "restarts the positions at 0 every {value} rows in {site}", Rows(), torch.remainder),
    _rule("restarted", "restarts the positions once, at {value}, in {site}", Rows(), lambda p, n: p - n * (p >= n)),
    _rule("stuck", "stops counting positions at {value} in {site}", Rows(), lambda p, n: p.clamp(max=n)),
    _rule("gap", "skips position {value} in {site}", Rows(), lambda p, n: p + (p >= n)),
    _rule("flat", "counts a picture's rows like text in {site}", None, _counting, True),
    _rule(
        "one-axis", "uses the first axis' position for all axes in {site}", None, lambda p, _: p[:1].expand_as(p), True
    ),
    _rule(
        "transposed", "exchanges height and width in {site}", None, lambda p, _: p[[*range(len(p) - 2), -1, -2]], True
    ),
]
_BORROWED = Wording(
    "input-of-layer",
    Plainness.LINE + 5,
    "gives the layer the `{name}` that the model makes for layer {value} and its like",
    "Give each type of layer its own `{name}`.",
)


def offer(offers: Offers) -> None:
    trace, places = offers.trace, offers.places
    for module in trace.calls:
        place = places.of[module]
        if _is_position_table(places, module):
            _offer_rules(offers, module, [rule for rule in _RULES if rule is not _SCALED and not rule.needs_planes])
        if place.stack is None or place.layer is None or place.path:
            continue
        side_inputs = trace.side_inputs.get(place.stack, {})
        for name in side_inputs.get(place.layer, {}):
            lenders = _first_of_each(side_inputs, name)
            if len(lenders) > 1 and (module in trace.layers_with_rope or not ROPE_INPUTS.search(name)):
                offers.add(_BORROWED, module, f":{name}", Choice(tuple(map(str, lenders))), name=name)
        if place.stack == "text" and _rotaries(offers.trace.model) and module in trace.layers_with_rope:
            has_planes = any(hasattr(rotary, "mrope_section") for rotary in _rotaries(trace.model))
            # A rope sees only distances, so a shift of all rows changes nothing.
            rules = [rule for rule in _RULES if rule is not _SHIFTED or offers.is_decoding]
            rules = [rule for rule in rules if has_planes or not rule.needs_planes]
            _offer_rules(offers, module, rules, site="the layer's rope")


def _first_of_each(side_inputs: dict[int, Arguments], name: str) -> list[int]:
    """The first layer to get each different value of an argument."""
    firsts: list[int] = []
    for index, given in side_inputs.items():
        if name in given and not any(same(given[name], side_inputs[first][name]) for first in firsts):
            firsts.append(index)
    return firsts


def _offer_rules(offers: Offers, module: Any, rules: list[_Rule], site: str = "{site}") -> None:
    for rule in rules:
        what, fix = (text.replace("{site}", site) for text in (rule.wording.what, rule.wording.fix))
        offers.add(replace(rule.wording, what=what, fix=fix), module, "", rule.parameter)


def _is_position_table(places: Places, module: Any) -> bool:
    return isinstance(module, nn.Embedding) and re.search("pos|wpe", places.of[module].path) is not None


def _rotaries(model: Any) -> list[Any]:
    return [module for module in model.decoder.modules() if is_rotary(module)]


def _move(rule: _Rule, patches: Patches, fault: Fault) -> None:
    value: float | None = None
    if rule.parameter is None:
        fault.no_value()
    elif isinstance(rule.parameter, Scale):
        value = fault.number()
    else:
        value = fault.whole(1) if isinstance(rule.parameter, Rows) else fault.whole()

    def around(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(module, args, kwargs)
        name = "position_ids" if given.get("position_ids") is not None else "input"
        if name in given and (given[name].ndim == 3 or not rule.needs_planes):
            moved = rule.move(given[name], value)
            if isinstance(module, nn.Embedding):
                moved = moved.long().clamp(0, module.num_embeddings - 1)
            args, kwargs = with_arguments(module, args, kwargs, {name: moved})
        return forward(*args, **kwargs)

    def wrap_all(modules: list[Any], patches: Patches) -> None:
        for module in modules:
            patches.wrap(module, partial(around, module))

    places, modules = patches.places, patches.places.find(fault, fault.target)
    if _is_position_table(places, modules[0]):
        wrap_all(modules, patches)
    elif fault.target != "layer" or not (rotaries := _shared_and_own_rotaries(patches, modules)):
        raise fault.error("wants `layer` in a model with a rope, or a table of position embeddings")
    elif fault.layers is None:
        wrap_all(rotaries[0] + rotaries[1], patches)
    else:
        wrap_all(rotaries[1], patches)
        patches.part(SideInputs).edit(modules, partial(wrap_all, rotaries[0]))


def _shared_and_own_rotaries(patches: Patches, layers: list[Any]) -> tuple[list[Any], list[Any]] | None:
    shared = [module for module in _rotaries(patches.model) if patches.places.of[module].stack is None]
    own = [module for layer in layers for module in layer.modules() if is_rotary(module)]
    return (shared, own) if shared or own else None


def _borrow(patches: Patches, fault: Fault) -> None:
    target, _, name = fault.target.partition(":")
    lender, layers = fault.whole(0), patches.places.find(fault, target)
    place = patches.places.of[layers[0]]
    if place.stack is None or place.path or not name:
        raise fault.error(f"wants a layer and its argument, as in {fault.kind}:layer:attention_mask=0")
    patches.places.check_layers(Fault(fault.key, fault.value, frozenset([lender])), place.stack)
    for layer in layers:
        patches.part(SideInputs).borrow(layer, name, lender)


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    **{rule.wording.kind: partial(_move, rule) for rule in _RULES},
    _BORROWED.kind: _borrow,
}
