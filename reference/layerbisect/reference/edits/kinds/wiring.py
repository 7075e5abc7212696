"""A module that is fed another value of its layer than its own input, as in a parallel block."""

from functools import partial
from typing import Any

from torch import Tensor

from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..trace import is_float

_FED = Wording(
    "other-input",
    Plainness.MODULE + 5,
    "feeds {site} the {value} of `{other}`",
    "Feed {site} what the layer's code does.",
    is_rare=True,
)
_ENDS = ("input", "output")


def offer(offers: Offers) -> None:
    calls, places = offers.trace.calls, offers.places
    for layer in offers.trace.layers:
        # Calls are noted as they end, so these are in the order in which their values are there.
        parts = [module for module in calls if places.parent.get(module) is layer]
        for index, part in enumerate(parts):
            routers = [child for child in part.children() if child in calls and isinstance(calls[child].output, tuple)]
            for module in (part, *routers):
                _offer_sources(offers, module, parts[:index])


def _offer_sources(offers: Offers, module: Any, earlier: list[Any]) -> None:
    calls = offers.trace.calls
    own = calls[module].first_input
    seen = {own.fingerprint} if is_float(own) else set()
    for source in earlier if seen else []:
        ends = []
        for end, value in zip(_ENDS, (calls[source].first_input, calls[source].first_output), strict=True):
            if is_float(value) and value.shape[-2:] == own.shape[-2:] and value.fingerprint not in seen:
                seen.add(value.fingerprint)
                ends.append(end)
        if ends:
            other = offers.places.of[source]
            offers.add(_FED, module, f":{other.name}", Choice(tuple(ends)), with_like=False, other=other.path)


def _feed(patches: Patches, fault: Fault) -> None:
    def keep(source: Any, given: Tensor, output: Tensor) -> Tensor:
        kept[source] = (given if end == _ENDS[0] else output).clone()
        return output

    def kept_of(source: Any, own: Tensor) -> Tensor:
        if source not in kept:
            raise fault.error("the second module must run before the first")
        return kept[source].view_as(own).to(own)

    kept: dict[Any, Tensor] = {}
    end = fault.choice(_ENDS)
    for module, source in patches.places.find_pairs(fault):
        patches.edit_output(source, partial(keep, source))
        patches.edit_input(module, partial(kept_of, source))


MAKERS = {_FED.kind: _feed}
