"""A mixture of experts: the weights that mix them treated otherwise, or the experts in another order."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..edit import Choice, Fault, Plainness, scale_around
from ..helpers import FUNCTIONS
from ..offers import Offers, Wording
from ..patches import Patches, named_arguments, with_arguments
from ..trace import Seen
from .weights import weights_of

_MIX_FIX = "Mix the outputs of {site} with the weights that the router's code gives."
_SCALED = Wording(
    "routing-scaled", Plainness.CONSTANT + 2, "multiplies the weights that mix {site} by {value}", _MIX_FIX
)
_MIXES: dict[Wording, Callable[[Tensor], Tensor]] = {
    Wording(f"routing-{kind}", Plainness.MODULE + 2, what, _MIX_FIX): mix
    for kind, what, mix in [
        ("normalised", "scales the weights that mix {site} to a sum of 1", lambda w: w / w.sum(-1, keepdim=True)),
        ("softmax", "takes a further softmax of the weights that mix {site}", lambda w: w.softmax(-1)),
        ("unweighted", "adds up the chosen {site} without their weights", torch.ones_like),
        ("averaged", "mixes the chosen {site} with equal weights", lambda w: w.mean(-1, keepdim=True).expand_as(w)),
        ("reversed", "mixes the chosen {site} with their weights in reverse order", lambda w: w.flip(-1)),
    ]
}
_FROM_LOGITS = Wording(
    "routing-from-logits",
    Plainness.MODULE + 3,
    "takes the {value} of all logits of {site} for the chosen experts' weights, and does no more to them",
    "Turn the logits into weights as the code of {site} does.",
    is_rare=True,
)
_FROM_CHOSEN = replace(
    _FROM_LOGITS,
    kind="routing-from-chosen-logits",
    what="takes the {value} of the chosen experts' logits of {site}, scaled to a sum of 1, for their weights",
)
_SCORES = ("softmax", "sigmoid")
_SORTED = Wording(
    "experts-sorted-as-text",
    Plainness.WEIGHT,
    "stacks {site} in the alphabetical order of their numbers: 0, 1, 10, 11, ...",
    "Sort the experts' tensors by number before stacking them.",
    is_rare=True,
)


def offer(offers: Offers) -> None:
    for module, call in offers.trace.calls.items():
        results = call.output if isinstance(call.output, tuple) else ()
        if len(results) == 3 and all(type(each) is Seen for each in results) and _routing(_shapes(enumerate(results))):
            offers.add(_FROM_LOGITS, module, "", Choice(_SCORES))
            offers.add(_FROM_CHOSEN, module, "", Choice(_SCORES))
        if (count := expert_count(module)) and _routing(_shapes(call.arguments.items())):
            if count > 10:
                offers.add(_SORTED, module)
            offers.add(_SCALED, module, "", scale_around(1.0, 2.5, 0.4))
            for wording in _MIXES:
                offers.add(wording, module)


def expert_count(module: Any) -> int:
    """How many experts a module holds, stacked or as numbered children; 0 for any other module."""
    stacked = {len(weight) for _, weight in weights_of(module) if weight.ndim == 3}
    if "expert" not in type(module).__name__.lower():
        return 0
    return stacked.pop() if len(stacked) == 1 else len(module) if isinstance(module, nn.ModuleList) else 0


def _shapes(named: Iterable[tuple[Any, Any]]) -> dict[Any, tuple[Any, bool]]:
    """The shape of each tensor, traced or real, and whether it holds floats."""
    return {
        name: (each.shape, each.is_float if isinstance(each, Seen) else each.is_floating_point())
        for name, each in named
        if isinstance(each, Seen | Tensor)
    }


def _routing(tensors: dict[Any, tuple[Any, bool]]) -> tuple[Any, Any] | None:
    """Among arguments with their shapes and whether they are floats: the chosen experts, and their weights."""
    for chosen, (shape, is_float) in tensors.items():
        for weights, described in tensors.items():
            if not is_float and described == (shape, True):
                return chosen, weights
    return None


def mixing_weights(arguments: dict[str, Any]) -> list[str]:
    """The name of the argument that mixes a module's experts, if it has one."""
    return _routing_arguments(arguments)[1:]


def _routing_arguments(arguments: dict[str, Any]) -> list[str]:
    return list(_routing(_shapes(arguments.items())) or ())


def renumber(patches: Patches, fault: Fault, numbers: Callable[[int], list[int]]) -> None:
    """`numbers` gives, for a count of experts, the one whose weights each of them has."""

    def around(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given, others = named_arguments(module, args, kwargs), numbers(expert_count(module))
        chosen = {name: given[name].new_tensor(others)[given[name]] for name in _routing_arguments(given)[:1]}
        args, kwargs = with_arguments(module, args, kwargs, chosen)
        return forward(*args, **kwargs)

    for module in find_experts(patches, fault):
        patches.wrap(module, partial(around, module))


def edit_mix(module: Any, edit: Any, otherwise: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`edit(chosen, weights)` gives the weights. A module that is handed none runs through `otherwise`."""
    given = named_arguments(module, args, kwargs)
    if names := _routing_arguments(given):
        args, kwargs = with_arguments(module, args, kwargs, {names[1]: edit(given[names[0]], given[names[1]])})
        return forward(*args, **kwargs)
    return otherwise(module, partial(forward, *args, **kwargs))


def find_experts(patches: Patches, fault: Fault) -> list[Any]:
    modules = list(filter(expert_count, patches.places.find(fault, fault.target)))
    if not modules:
        raise fault.error(f"{fault.target!r} holds no experts")
    return modules


def _mix(mix: Callable[[Tensor], Tensor] | None, patches: Patches, fault: Fault) -> None:
    if mix:
        fault.no_value()
    edit = mix or partial(torch.mul, other=fault.number())
    for module in find_experts(patches, fault):
        patches.wrap(module, partial(edit_mix, module, lambda _, weights: edit(weights), lambda _, call: call()))


def _weigh_by_logits(patches: Patches, fault: Fault) -> None:
    def around(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        results = dict(enumerate(forward(*args, **kwargs)))
        if (found := _routing(_shapes(results.items()))) is None:
            raise fault.error(f"{fault.target!r} is no router")
        (chosen, weights), [logits] = found, results.keys() - found
        scores = score(results[logits]).gather(-1, results[chosen]).to(results[weights])
        results[weights] = scores / scores.sum(-1, keepdim=True) if fault.kind == _FROM_CHOSEN.kind else scores
        return tuple(results.values())

    score = FUNCTIONS[fault.choice(_SCORES)]
    for router in patches.places.find(fault, fault.target):
        patches.wrap(router, around)


def _sort_as_text(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    renumber(patches, fault, lambda count: sorted(range(count), key=str))


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    _FROM_LOGITS.kind: _weigh_by_logits,
    _FROM_CHOSEN.kind: _weigh_by_logits,
    _SORTED.kind: _sort_as_text,
    _SCALED.kind: partial(_mix, None),
    **{wording.kind: partial(_mix, mix) for wording, mix in _MIXES.items()},
}
