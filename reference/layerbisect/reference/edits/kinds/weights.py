"""Weights that a converter or loader got wrong: their values or their layout."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..edit import Fault, Plainness, scale_around
from ..offers import Offers, Wording
from ..patches import Patches
from ..places import is_norm

_AS_STORED = "Load `{name}` of {site} as the checkpoint stores it, and use it as the model's code does."
_BLOCK = 32  # of llama.cpp's 4-bit formats, in which a byte holds two values
_LARGE = 1 << 26  # values; a table of the vocabulary is too slow to copy for each of many unlikely layouts


def _wording(kind: str, rank: int, what: str) -> Wording:
    return Wording(f"weight-{kind}", Plainness.WEIGHT + rank, what, _AS_STORED)


@dataclass(frozen=True)
class _Rule:
    wording: Wording
    suits: Callable[[Any, str, Tensor], bool]  # (module, name, weight)
    edit: Callable[[Tensor], Tensor]


def _is_bias(_: Any, name: str, weight: Tensor) -> bool:
    return "bias" in name


def _is_vector(module: Any, name: str, weight: Tensor) -> bool:
    return weight.ndim <= 1 and not _is_bias(module, name, weight)


def _is_gain(module: Any, name: str, weight: Tensor) -> bool:
    return _is_vector(module, name, weight) or (is_norm(module) and name == "weight")


def _is_bare(module: Any, name: str, weight: Tensor) -> bool:
    """A vector with a role of its own, such as a decay rate or a sink."""
    return weight.ndim <= 1 and name not in ("weight", "bias")


def _is_matrix(module: Any, name: str, weight: Tensor) -> bool:
    is_table = isinstance(module, nn.Embedding | nn.modules.conv._ConvNd) or weight.shape[-2:].numel() > _LARGE
    return weight.ndim >= 2 and min(weight.shape[-2:]) > 1 and not is_table and not _is_bias(module, name, weight)


def _is_kernel(module: Any, name: str, weight: Tensor) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd) and weight.ndim > 2 and weight.shape[-1] > 1


def _is_depthwise(module: Any, name: str, weight: Tensor) -> bool:
    return _is_kernel(module, name, weight) and weight.shape[1:-1] == (1,)


def _is_patch_kernel(module: Any, name: str, weight: Tensor) -> bool:
    return _is_kernel(module, name, weight) and weight.ndim > 3 and weight.shape[-1] == weight.shape[-2]


def _embeds_patches(module: Any, name: str, weight: Tensor) -> bool:
    """A matrix whose input is a square patch of three colours."""
    return (
        isinstance(module, nn.Linear)
        and name == "weight"
        and 3 * math.isqrt(weight.shape[1] // 3) ** 2 == weight.shape[1]
    )


def _is_packed(module: Any, name: str, weight: Tensor) -> bool:
    return isinstance(module, nn.Linear) and _is_matrix(module, name, weight) and weight.shape[1] % _BLOCK == 0


def regrouped(weight: Tensor, *shape: int) -> Tensor:
    """Exchanges the last two of the axes that `shape` cuts the inputs into."""
    return torch.unflatten(weight, -1, shape).mT.flatten(1)


def _is_added(module: Any, name: str, weight: Tensor) -> bool:
    """A bias, or a tensor that is no matrix of a projection, such as a class token or a table of positions."""
    return _is_bias(module, name, weight) or (name != "weight" and "proj" not in name and weight.numel() < _LARGE)


_RULES = [
    _Rule(_wording("zero", 0, "leaves out `{name}` of {site}, as if it were zero"), _is_added, torch.zeros_like),
    _Rule(_wording("one", 0, "leaves out `{name}` of {site}, as if it were one"), _is_gain, torch.ones_like),
    _Rule(_wording("plus-one", 0, "adds 1 to `{name}` of {site}"), _is_gain, lambda w: w + 1),
    _Rule(_wording("minus-one", 2, "subtracts 1 from `{name}` of {site}"), _is_gain, lambda w: w - 1),
    _Rule(_wording("negated", 4, "negates `{name}` of {site}"), _is_bare, torch.neg),
    _Rule(_wording("exp", 4, "takes the exponential of `{name}` of {site} once too often"), _is_bare, torch.exp),
    _Rule(_wording("minus-exp", 4, "takes -exp of `{name}` of {site} once too often"), _is_bare, lambda w: -w.exp()),
    _Rule(_wording("reversed", 4, "reads `{name}` of {site} backwards"), _is_bare, lambda w: w.flip(-1)),
    _Rule(
        _wording("transposed", 2, "reads `{name}` of {site} transposed"),
        _is_matrix,
        lambda w: w.mT.reshape(w.shape),
    ),
    _Rule(
        _wording("column-major", 4, "reads `{name}` of {site} column by column, though it is stored row by row"),
        lambda *given: _is_matrix(*given) and given[2].shape[-1] != given[2].shape[-2],
        lambda w: w.reshape(w.mT.shape).mT,
    ),
    _Rule(
        _wording("kernel-flipped", 2, "applies the kernel of {site} back to front"),
        _is_kernel,
        lambda w: w.flip(list(range(2, w.ndim))),
    ),
    _Rule(
        _wording(
            "one-frame", 2, "applies only the first frame of the kernel of {site}, where a picture fills them all"
        ),
        lambda *given: _is_patch_kernel(*given) and given[2].ndim == 5 and given[2].shape[2] > 1,
        lambda w: w.index_fill(2, torch.arange(1, w.shape[2], device=w.device), 0),
    ),
    _Rule(
        _wording("taps-first", 4, "reads the kernel of {site} tap by tap, though it is stored channel by channel"),
        _is_depthwise,
        lambda w: w.reshape(-1, len(w)).T.reshape(w.shape),
    ),
    _Rule(
        _wording("taps-last", 4, "stores the kernel of {site} tap by tap, and reads it channel by channel"),
        _is_depthwise,
        lambda w: w.flatten(1).T.reshape(w.shape),
    ),
    _Rule(_wording("kernel-transposed", 2, "exchanges height and width in {site}"), _is_patch_kernel, lambda w: w.mT),
    _Rule(
        _wording("channels-reversed", 2, "reverses the input channels of {site}, as with BGR for RGB"),
        _is_patch_kernel,
        lambda w: w.flip(1),
    ),
    _Rule(
        _wording("channels-last", 4, "reads the kernel of {site} as if its channels were stored last"),
        _is_patch_kernel,
        lambda w: w.reshape(w.movedim(1, -1).shape).movedim(-1, 1),
    ),
    _Rule(
        _wording(
            "channels-first", 4, "feeds {site} patches whose channels come last, though its kernel has them first"
        ),
        _is_patch_kernel,
        lambda w: w.movedim(1, -1).reshape(w.shape),
    ),
    _Rule(
        _wording("by-colour", 4, "feeds {site} each patch colour by colour, where it takes it pixel by pixel"),
        _embeds_patches,
        lambda w: regrouped(w, 3, -1),
    ),
    _Rule(
        _wording("by-pixel", 4, "feeds {site} each patch pixel by pixel, where it takes it colour by colour"),
        _embeds_patches,
        lambda w: regrouped(w, -1, 3),
    ),
    _Rule(
        _wording("nibbles-as-neighbours", 6, "takes a byte of {site} for neighbours, which are half a block apart"),
        _is_packed,
        lambda w: regrouped(w, -1, 2, _BLOCK // 2),
    ),
    _Rule(
        _wording("nibbles-as-halves", 6, "puts the two values of a byte of {site} half a block apart"),
        _is_packed,
        lambda w: regrouped(w, -1, _BLOCK // 2, 2),
    ),
]
_SCALED = _wording("scaled", 8, "multiplies `{name}` of {site} by {value}")


def weights_of(module: Any) -> Iterator[tuple[str, Tensor]]:
    """A module's own float tensors that a checkpoint stores."""
    for name, weight in (*module._parameters.items(), *module._buffers.items()):
        if weight is not None and weight.is_floating_point() and name not in module._non_persistent_buffers_set:
            yield name, weight


def used_modules(offers: Offers) -> list[Any]:
    """The modules that the step runs, and those whose weights it reads without calling them."""
    trace = offers.trace
    read = [value for values in trace.values.values() for value in values.values() if isinstance(value, nn.Module)]
    in_layers = [module for module in read if module in offers.places.of and offers.places.of[module].stack]
    leaves = [module for module in in_layers if not module._modules and offers.places.parent[module] in trace.calls]
    return list(dict.fromkeys([*trace.modules, *leaves]))


def offer(offers: Offers) -> None:
    for module in used_modules(offers):
        for name, weight in weights_of(module):
            _offer_values(offers, module, name, weight)


def _offer_values(offers: Offers, module: Any, name: str, weight: Tensor) -> None:
    is_bias = _is_bias(module, name, weight)
    if is_bias and not weight.any():
        return
    for rule in _RULES:
        if rule.suits(module, name, weight) and (weight.ndim > 1 or not torch.equal(rule.edit(weight), weight)):
            offers.add(rule.wording, module, f".{name}", with_like=is_bias or None, name=name)
    if is_bias or _is_bare(module, name, weight):  # as when each of several ranks adds the bias
        offers.add(_SCALED, module, f".{name}", scale_around(1.0, 4, 8), name=name)


def find_weights(patches: Patches, fault: Fault) -> tuple[list[Any], str]:
    """The modules that have the weight that a fault's MODULE.NAME names, and that name."""
    target, _, name = fault.target.rpartition(".")
    modules = [module for module in patches.places.find(fault, target) if name in dict(weights_of(module))]
    if not modules:
        raise fault.error(f"{target!r} has no weight named {name!r}")
    return modules, name


def _edit_values(rule: _Rule, patches: Patches, fault: Fault) -> None:
    fault.no_value()
    modules, name = find_weights(patches, fault)
    for module in modules:
        patches.edit_weight(module, name, rule.edit)


def _scale(patches: Patches, fault: Fault) -> None:
    factor = fault.number()
    modules, name = find_weights(patches, fault)
    for module in modules:
        patches.edit_weight(module, name, lambda weight: weight * factor)


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    **{rule.wording.kind: partial(_edit_values, rule) for rule in _RULES},
    _SCALED.kind: _scale,
}
