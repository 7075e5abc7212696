"""A mixture of experts: one expert dead, or the weights that mix them treated otherwise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..edit import Choice, Fault, Plainness, scale_around
from ..offers import Offers, Wording
from ..patches import Patches, named_arguments, with_arguments
from ..trace import Seen
from .weights import weights_of

_MIX_FIX = "Mix the outputs of {site} with the weights that the router's code gives."
_DEAD = Wording(
    "expert-dead",
    Plainness.MODULE,
    "has a dead expert in {site}: expert {value} contributes nothing",
    "Check that this expert's weights are loaded, and that its rows are sent to it and added back.",
)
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


def offer(offers: Offers) -> None:
    for module, call in offers.trace.calls.items():
        if count := expert_count(module):
            offers.add(_DEAD, module, "", Choice(tuple(map(str, range(count)))))
            tensors = {name: (seen.shape, seen.is_float) for name, seen in call.arguments.items() if type(seen) is Seen}
            if _routing(tensors):
                offers.add(_SCALED, module, "", scale_around(1.0, 2.5, 0.4))
                for wording in _MIXES:
                    offers.add(wording, module)


def expert_count(module: Any) -> int:
    """How many experts a module holds, stacked or as numbered children; 0 for any other module."""
    stacked = {len(weight) for _, weight in weights_of(module) if weight.ndim == 3}
    if "expert" not in type(module).__name__.lower():
        return 0
    return stacked.pop() if len(stacked) == 1 else len(module) if isinstance(module, nn.ModuleList) else 0


def _routing(tensors: dict[str, tuple[Any, bool]]) -> tuple[str, str] | None:
    """Among arguments with their shapes and whether they are floats: the chosen experts, and their weights."""
    for chosen, (shape, is_float) in tensors.items():
        for weights, described in tensors.items():
            if not is_float and described == (shape, True):
                return chosen, weights
    return None


def chosen_experts(arguments: dict[str, Any]) -> list[str]:
    """The name of the argument that chooses a module's experts, if it has one."""
    return _routing_arguments(arguments)[:1]


def mixing_weights(arguments: dict[str, Any]) -> list[str]:
    """The name of the argument that mixes a module's experts, if it has one."""
    return _routing_arguments(arguments)[1:]


def _routing_arguments(arguments: dict[str, Any]) -> list[str]:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    return list(_routing({name: (each.shape, each.is_floating_point()) for name, each in tensors.items()}) or ())


def _edit_mix(module: Any, edit: Any, otherwise: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(module, args, kwargs)
    if names := _routing_arguments(given):
        args, kwargs = with_arguments(module, args, kwargs, {names[1]: edit(given[names[0]], given[names[1]])})
        return forward(*args, **kwargs)
    return otherwise(module, partial(forward, *args, **kwargs))


def _find(patches: Patches, fault: Fault) -> list[Any]:
    modules = list(filter(expert_count, patches.places.find(fault, fault.target)))
    if not modules:
        raise fault.error(f"{fault.target!r} holds no experts")
    return modules


def _kill(patches: Patches, fault: Fault) -> None:
    def with_zero_weights(module: Any, call: Any) -> Any:
        with Patches(patches.model) as inner:
            for name, _ in list(weights_of(module)):
                inner.edit_weight(module, name, lambda w: w.index_fill(0, torch.tensor(dead, device=w.device), 0))
            return call()

    dead = fault.whole(0)
    for module in _find(patches, fault):
        if dead >= expert_count(module):
            raise fault.error(f"{fault.target!r} has {expert_count(module)} experts, counted from 0")
        patches.wrap(module, partial(_edit_mix, module, lambda chosen, w: w * (chosen != dead), with_zero_weights))


def _mix(mix: Callable[[Tensor], Tensor] | None, patches: Patches, fault: Fault) -> None:
    if mix:
        fault.no_value()
    edit = mix or partial(torch.mul, other=fault.number())
    for module in _find(patches, fault):
        patches.wrap(module, partial(_edit_mix, module, lambda _, weights: edit(weights), lambda _, call: call()))


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    _DEAD.kind: _kill,
    _SCALED.kind: partial(_mix, None),
    **{wording.kind: partial(_mix, mix) for wording, mix in _MIXES.items()},
}
