"""Modules: skipped, dropped, scaled, run twice, replaced by another activation or norm, or with another attribute."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..edit import Choice, Fault, Plainness, scale_around
from ..helpers import FUNCTIONS
from ..offers import Offers, Wording
from ..patches import Patches, named_arguments, with_arguments
from ..places import is_norm, is_rotary
from ..trace import ModuleCall, Seen, could_replace, first_of, is_float
from .expressions import ACTIVATIONS

_MODULE = Plainness.MODULE
_SKIPPED = Wording("module-skipped", _MODULE, "skips {site}, and passes its input on", "Apply {site}.")
_DROPPED = Wording("module-dropped", _MODULE, "leaves out the output of {site}", "Use the output of {site}.")
_REPEATED = Wording("module-repeated", _MODULE + 2, "applies {site} twice", "Apply {site} once.")
_SCALED = Wording(
    "module-scaled",
    Plainness.CONSTANT + 4,
    "multiplies the output of {site} by {value}",
    "Take the output of {site} as it is: look for a factor that is missing or applied twice.",
)
_MOST_COUNTS = 6
_ACTIVATION = Wording("activation", _MODULE, "uses {value} for {site}, which is {name}", "Use {name} for {site}.")
_CENTRING = Wording("norm-centring", _MODULE, "{does} the mean in {site}", "Compute {site} as {right}.")
_NORM_WIDTH = Wording(
    "norm-width",
    _MODULE + 2,
    "normalises {value} channels at a time in {site}, where the model takes {width}",
    "In {site}, take the mean square over {width} channels.",
)
_VALUE = Wording(
    "attribute-value",
    Plainness.CONSTANT,
    "uses {value} for `{name}` of {site}, where the model has {healthy}",
    "Use {healthy} for `{name}` of {site}.",
)
_FLAG = Wording(
    "attribute-flag",
    _MODULE + 4,
    "behaves as if `{name}` of {site} were {other}",
    "Follow the code of {site} with `{name}` = {healthy}.",
)
_IDLE_ATTRIBUTES = re.compile(r"^_|dropout|^p$|^training$|inplace|checkpoint|^is_causal$")
_TOP_K = re.compile("top_?k|per_tok")


def offer(offers: Offers) -> None:
    for module, call in offers.trace.calls.items():
        # A router's first result is only for the record, and a rotary's is one of two tables.
        is_router = isinstance(call.output, tuple) and any(
            type(part) is Seen and not part.is_float for part in call.output
        )
        is_idle = isinstance(module, nn.Dropout | nn.Identity)
        if is_float(call.first_output) and not (is_router or is_rotary(module) or is_idle):
            _offer_output(offers, module, call)
    for module in offers.trace.modules:
        for name, value in vars(module).items():
            if isinstance(value, int | float) and not _IDLE_ATTRIBUTES.search(name):
                _offer_attribute(offers, module, name, value)


def _offer_output(offers: Offers, module: Any, call: ModuleCall) -> None:
    given, output = call.first_input, call.first_output
    is_layer = not offers.places.of[module].path
    if could_replace(given, output):
        offers.add(_SKIPPED, module)
        if is_norm(module) or _is_activation(module):
            offers.add(_REPEATED, module)
    if _is_activation(module):
        offers.add(_ACTIVATION, module, "", Choice(_other_activations(module)), name=f"`{type(module).__name__}`")
        return
    # A zero from a projection or a norm is mostly a zero from the block around it.
    if not is_layer and not is_norm(module):
        offers.add(replace(_DROPPED, is_rare=isinstance(module, nn.Linear)), module)
    width = output.shape[-1]
    offers.add(_SCALED, module, "", scale_around(1.0, width**0.5, width**-0.5, 2**0.5, 2**-0.5))
    if is_norm(module) and could_replace(given, output):
        _offer_norm(offers, module, output.shape)


def _offer_norm(offers: Offers, module: Any, shape: tuple[int, ...]) -> None:
    if isinstance(module, nn.LayerNorm):
        offers.add(_CENTRING, module, does="does not subtract", right="a LayerNorm, not an RMSNorm")
    elif "RMS" in type(module).__name__:
        offers.add(_CENTRING, module, does="subtracts", right="an RMSNorm, not a LayerNorm")
        parent = offers.places.parent[module]
        head, width = getattr(parent, "head_dim", None), shape[-1]
        if len(shape) == 4 and width == head:
            offers.add(_NORM_WIDTH, module, "", Choice(("all",)), with_like=False, width=f"each head's {width}")
        elif isinstance(head, int) and head < width and width % head == 0:
            offers.add(_NORM_WIDTH, module, "", Choice((str(head),)), width=f"all {width}")


def _offer_attribute(offers: Offers, module: Any, name: str, value: float) -> None:
    source = offers.trace.attributes.get(module, {}).get(name)
    if isinstance(value, bool):
        if source:
            offers.add(_FLAG, module, f":{name}", None, source, name=name, healthy=str(value), other=str(not value))
    elif isinstance(value, float):
        if value and (source or is_norm(module)):
            offers.add(_VALUE, module, f":{name}", scale_around(value), source, name=name, healthy=f"{value:.6g}")
    elif source and _TOP_K.search(name):
        offers.add(_VALUE, module, f":{name}", other_counts(value), source, name=name, healthy=str(value))
    elif source and name == "group_size":
        sizes = Choice(tuple(str(int(value * factor)) for factor in (0.25, 0.5, 2, 4, 8, 16) if value * factor >= 1))
        offers.add(_VALUE, module, f":{name}", sizes, source, name=name, healthy=str(value))


def other_counts(count: float) -> Choice:
    """All that are near, since a neighbour of the true count fits well enough to pass for it."""
    others = {*range(1, min(int(count), _MOST_COUNTS) + _MOST_COUNTS + 1), count - 1, count + 1, count // 2, count * 2}
    others -= {0, -1, count}
    return Choice(tuple(str(int(other)) for other in sorted(others)))


def _is_activation(module: Any) -> bool:
    return type(module).__module__ in ("transformers.activations", "torch.nn.modules.activation") and not any(
        True for _ in module.children()
    )


def _other_activations(module: Any) -> tuple[str, ...]:
    if module._parameters:
        return ACTIVATIONS
    points = torch.linspace(-4, 4, 33)
    own = module.forward(points.clone())
    return tuple(name for name in ACTIVATIONS if not torch.allclose(FUNCTIONS[name](points), own, atol=2e-6))


def edit_output(patches: Patches, fault: Fault, edit: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
    """`edit(module, input, output)` gives the first output of each of the fault's modules."""
    for module in patches.places.find(fault, fault.target):
        patches.edit_output(module, partial(edit, module))


def _skip(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    edit_output(patches, fault, lambda _, given, output: given.to(output.dtype, copy=True))


def _drop(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    edit_output(patches, fault, lambda _, __, output: torch.zeros_like(output))


def _scale(patches: Patches, fault: Fault) -> None:
    factor = fault.number()
    edit_output(patches, fault, lambda _, __, output: output * factor)


def _activate(patches: Patches, fault: Fault) -> None:
    function = FUNCTIONS[fault.choice(ACTIVATIONS)]
    edit_output(patches, fault, lambda _, given, __: function(given))


def _repeat(patches: Patches, fault: Fault) -> None:
    def around(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = next(iter(named_arguments(module, args, kwargs)))
        args, kwargs = with_arguments(module, args, kwargs, {name: first_of(forward(*args, **kwargs))})
        return forward(*args, **kwargs)

    fault.no_value()
    for module in patches.places.find(fault, fault.target):
        patches.wrap(module, partial(around, module))


def _centre(patches: Patches, fault: Fault) -> None:
    def around(norm: Any, forward: Any, rows: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(norm, nn.LayerNorm):
            return forward(rows - rows.mean(-1, keepdim=True), *args, **kwargs)
        normed = nn.functional.rms_norm(rows, norm.normalized_shape, norm.weight, norm.eps)
        return normed if norm.bias is None else normed + norm.bias

    fault.no_value()
    for module in patches.places.find(fault, fault.target):
        patches.wrap(module, partial(around, module))


def _change_width(patches: Patches, fault: Fault) -> None:
    width = None if fault.value == "all" else fault.whole(1)
    normalise_in_pieces(patches, fault, lambda _: width)


def normalise_in_pieces(patches: Patches, fault: Fault, piece_of: Callable[[int], int | None]) -> None:
    """`piece_of` gives the width of a piece from that of the norm. None means all heads together."""

    def edit(norm: Any, given: Tensor, output: Tensor) -> Tensor:
        width = piece_of(given.shape[-1])
        epsilon = next((value for name, value in vars(norm).items() if "eps" in name), None) or 0
        squares = given.float().square()
        if width is None:
            # The heads come before or after the rows. A view of a projection's output has them side by side in memory.
            heads = min((1, 2), key=lambda axis: (given.stride(axis), -axis) if given.shape[axis] > 1 else (1 << 62, 0))
            wrong = squares.mean((heads, -1), keepdim=True)
        else:
            wrong = squares.unflatten(-1, (-1, width)).mean(-1).repeat_interleave(width, -1)
        return (output * ((squares.mean(-1, keepdim=True) + epsilon) / (wrong + epsilon)).sqrt()).to(output.dtype)

    edit_output(patches, fault, edit)


def _set_attribute(patches: Patches, fault: Fault) -> None:
    target, _, name = fault.target.partition(":")
    kinds = (bool,) if fault.kind == _FLAG.kind else (int, float)
    modules = [module for module in patches.places.find(fault, target) if type(vars(module).get(name)) in kinds]
    if not modules:
        raise fault.error(f"{target!r} has no {'switch' if bool in kinds else 'number'} named {name!r}")
    for module in modules:
        healthy = vars(module)[name]
        if isinstance(healthy, bool):
            fault.no_value()
            patches.set(module, name, not healthy)
        else:
            patches.set(module, name, fault.whole(0) if isinstance(healthy, int) else fault.number())


MAKERS = {
    _SKIPPED.kind: _skip,
    _DROPPED.kind: _drop,
    _REPEATED.kind: _repeat,
    _SCALED.kind: _scale,
    _ACTIVATION.kind: _activate,
    _CENTRING.kind: _centre,
    _NORM_WIDTH.kind: _change_width,
    _VALUE.kind: _set_attribute,
    _FLAG.kind: _set_attribute,
}
