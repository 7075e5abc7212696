"""A norm in the wrong place: on the other side of a module, on the sum after it, or where the model has none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ..edit import Fault, Plainness
from ..offers import Offers, Wording, worded
from ..patches import Patches
from ..places import is_norm
from ..trace import Side, is_float

_RANK = Plainness.MODULE + 2
_ON_INPUT = "Apply {site} to the input of {other}."
_MOVED = Wording("norm-moved", _RANK, "applies {site} after {other}, not before it", _ON_INPUT)
_ON_SUM = Wording(
    "norm-on-sum", _RANK, "applies {site} to the sum of the input and output of {other}", _ON_INPUT, is_rare=True
)
_FIRST = Wording(
    "norm-first",
    _RANK,
    "applies {site} before {other}, not after it",
    "Apply {site} to the output of {other}.",
    is_rare=True,
)
_ADDED = Wording(
    "norm-added",
    _RANK,
    "applies {other} to the input of {site}, which the model does not",
    "Give {site} its input without {other}.",
)
_FROM: dict[Wording, Side] = {_MOVED: "before", _ON_SUM: "before", _FIRST: "after"}


def offer(offers: Offers) -> None:
    for module, call in offers.trace.calls.items():
        if is_float(call.first_input) and not is_norm(module):
            _offer_before(offers, module)
    for layer in offers.trace.layers:
        _offer_in_layer(offers, layer)


def _offer_before(offers: Offers, module: Any) -> None:
    calls, places = offers.trace.calls, offers.places
    given, layer = calls[module].first_input, places.layer_of(module)
    # A tower often has a last norm that the model never uses.
    beside = layer.children() if layer else (other for other, place in places.of.items() if place.stack is None)
    for norm in filter(is_norm, beside):
        fits = getattr(getattr(norm, "weight", None), "shape", None) == given.shape[-1:]
        if fits and (places.parent.get(module) is layer if layer else isinstance(module, nn.Linear)):
            _offer(offers, replace(_ADDED, is_rare=layer is not None), module, norm)
    for norm in filter(is_norm, calls):
        if calls[norm].output == given and places.parent.get(norm) is places.parent.get(module):
            _offer(offers, _MOVED, norm, module)


def _offer_in_layer(offers: Offers, layer: Any) -> None:
    """Around each block alone, and around all of them, as in another family."""
    for wording, side in _FROM.items():
        blocks = offers.trace.norms_beside_blocks(layer, side)
        if wording is _ON_SUM and offers.trace.norms_beside_blocks(layer, "after"):
            continue  # the layer adds something else than the block's output
        for norm, block in blocks.items() if wording is not _MOVED else ():
            _offer(offers, wording, norm, block)
        if len(blocks) > 1:
            names = {"site": offers.listed(blocks), "other": offers.listed(blocks.values())}
            place, target = offers.places.of[layer], f"{offers.names(blocks)}:{offers.names(blocks.values())}"
            edit = worded(replace(wording, is_rare=True), target, None, place.stack, **names)
            offers.add_edit(edit, place.layers)


def _offer(offers: Offers, wording: Wording, module: Any, other: Any) -> None:
    offers.add(wording, module, f":{offers.names([other])}", with_like=False, other=offers.listed([other]))


def _move(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    for norm, module in patches.places.find_pairs(fault):
        if fault.kind == _FIRST.kind:
            patches.edit_input(module, norm.forward)
        else:
            patches.edit_output(module, partial(_normalised, norm.forward, fault.kind == _ON_SUM.kind))
        patches.wrap(norm, lambda _, rows: rows)


def _normalised(normalise: Any, is_of_sum: bool, given: Any, output: Any) -> Any:
    """The layer goes on to add the input, so that is taken off the normalised sum."""
    return normalise(given + output) - given if is_of_sum else normalise(output)


def _add(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    for module, norm in patches.places.find_pairs(fault):
        patches.edit_input(module, partial(lambda norm, rows: norm.forward(rows).to(rows.dtype), norm))


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {wording.kind: _move for wording in _FROM} | {_ADDED.kind: _add}
