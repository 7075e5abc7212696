"""The order of a projection's channels: fused parts, heads and merged patches that a converter arranged otherwise."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from .weights import find_weights, regrouped, used_modules, weights_of

_FIX = "Keep the output channels of `{name}` of {site} in the checkpoint's order."
_SWAPPED = Wording(
    "halves-swapped", Plainness.WEIGHT, "exchanges the two halves of the outputs of `{name}` of {site}", _FIX
)
_AS_INTERLEAVED = Wording(
    "read-interleaved",
    Plainness.WEIGHT + 2,
    "reads the outputs of `{name}` of {site} as interleaved parts ({value}: parts x channels at a time)",
    _FIX,
)
_AS_BLOCKS = Wording(
    "read-in-blocks",
    Plainness.WEIGHT + 2,
    "reads the interleaved outputs of `{name}` of {site} as whole blocks ({value}: parts x channels at a time)",
    _FIX,
)
_PERMUTED = Wording(
    "heads-permuted",
    Plainness.WEIGHT + 4,
    "has the channels of each head of {site} permuted for another rope, {value}",
    "Leave the rows of the query and key weights in the checkpoint's order, or change the rope to match.",
)
_PERMUTATIONS = ("halves-to-neighbours", "neighbours-to-halves")
_WITHOUT_BIASES = tuple(f"{permutation}-but-not-the-biases" for permutation in _PERMUTATIONS)
_KEYS_MISCOUNTED = Wording(
    "keys-permuted-by-query-heads",
    Plainness.WEIGHT + 5,
    "has GGUF's permutation of the key matrix of {site} {value} with the number of query heads",
    "Permute the rows of the key matrix by the number of key-value heads.",
    is_rare=True,
)
_DIRECTIONS = ("done", "undone")
_REGROUPED = Wording(
    "merged-patches-regrouped",
    Plainness.WEIGHT + 4,
    "joins the patches of a row in the other order for {site} ({value})",
    "Join the patches that make one image row as the model does: patch by patch, or channel by channel.",
    is_rare=True,
)
_MERGED = tuple(f"{count}-by-{order}" for count in (4, 9, 16) for order in ("channel", "patch"))
_QUERY_OR_KEY = re.compile(r"w?[qk](_proj)?|query|key")


def offer(offers: Offers) -> None:
    text = {*offers.trace.model.decoder.modules(), offers.trace.model.head}
    for module in used_modules(offers):
        parent = offers.places.parent.get(module)
        for name, weight in weights_of(module):
            is_table = isinstance(module, nn.Embedding | nn.Conv1d) or module is offers.trace.model.head
            if weight.ndim in (2, 3) and "bias" not in name and not is_table:
                _offer_fused(offers, module, name, weight, head_width(parent))
        if isinstance(module, nn.Linear) and offers.places.of[module].stack is None and module not in text:
            merged = tuple(choice for choice in _MERGED if module.in_features % int(choice.partition("-")[0]) == 0)
            if merged:
                offers.add(_REGROUPED, module, "", Choice(merged), with_like=False)
        if module in offers.trace.attention and head_width(module) and (matrices := _turned_outputs(module)):
            has_biases = any(getattr(matrix, "bias", None) is not None for matrix in matrices)
            offers.add(_PERMUTED, module, "", Choice(_PERMUTATIONS + _WITHOUT_BIASES * has_biases))
            if _grouped_keys(module):
                offers.add(_KEYS_MISCOUNTED, module, "", Choice(_DIRECTIONS))


def _offer_fused(offers: Offers, module: Any, name: str, weight: Tensor, head: int | None) -> None:
    outputs = weight.shape[_output_axis(module)]
    layouts = []
    if outputs % 2 == 0:
        offers.add(_SWAPPED, module, f".{name}", name=name)
        layouts.append("2x1")
    if head:
        layouts += [f"{parts}x{head}" for parts in (2, 3) if outputs % (parts * head) == 0 and outputs > parts * head]
    for wording in (_AS_INTERLEAVED, _AS_BLOCKS) if layouts else ():
        offers.add(wording, module, f".{name}", Choice(tuple(layouts)), name=name)


def _output_axis(module: Any) -> int:
    return -1 if getattr(module, "is_transposed", False) or type(module).__name__ == "Conv1D" else -2


def head_width(attention: Any) -> int | None:
    widths = (getattr(attention, name, None) for name in ("head_dim", "head_size", "attention_head_size"))
    return next((width for width in widths if isinstance(width, int)), None)


def _queries_and_keys(attention: Any) -> list[Any]:
    return [child for name, child in attention.named_children() if _QUERY_OR_KEY.fullmatch(name)]


def _turned_outputs(attention: Any) -> dict[Any, int]:
    """The matrices that make queries and keys, each with how many of its first outputs those are."""
    if own := _queries_and_keys(attention):
        return {matrix: len(matrix.weight) for matrix in own if hasattr(matrix, "weight")}
    matrices = [child for child in attention.children() if isinstance(child, nn.Linear)]
    if len(matrices) != 2 or hasattr(attention, "query_key_value"):  # which has q, k and v head by head
        return {}
    last, fused = sorted(matrices, key=lambda matrix: matrix.out_features)
    values = (fused.out_features - last.in_features) // 2
    return {fused: fused.out_features - values}


def _grouped_keys(attention: Any) -> tuple[Any, int, int] | None:
    """The key projection and the numbers of query and of key heads, if its rows split evenly by either."""
    width, projections = head_width(attention), _queries_and_keys(attention)
    if not width or len(projections) != 2 or not all(isinstance(each, nn.Linear) for each in projections):
        return None
    key, query = sorted(projections, key=lambda each: each.out_features)
    heads, key_heads = query.out_features // width, key.out_features // width
    return (key, heads, key_heads) if key_heads < heads and key.out_features % (2 * heads) == 0 else None


def reorder(
    patches: Patches, module: Any, name: str, order: Callable[[Tensor], Tensor], with_bias: bool = True
) -> None:
    """Reorders a weight's outputs. `order` rearranges the numbers of the channels."""

    def edit(axis: int, weight: Tensor) -> Tensor:
        return weight.index_select(axis, order(torch.arange(weight.shape[axis], device=weight.device)).flatten())

    patches.edit_weight(module, name, partial(edit, _output_axis(module)))
    if (bias := "bias" if name == "weight" else f"{name}_bias") in dict(weights_of(module)) and with_bias:
        patches.edit_weight(module, bias, partial(edit, -1))


def _swap_halves(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    modules, name = find_weights(patches, fault)
    for module in modules:
        reorder(patches, module, name, lambda channels: channels.view(2, -1).flip(0))


def _regroup(patches: Patches, fault: Fault) -> None:
    match = re.fullmatch("([1-9])x([1-9][0-9]{0,4})", fault.value or "")
    if match is None:
        raise fault.error("wants a number of parts and of channels at a time, such as 2x1 or 3x64")
    parts, width = int(match[1]), int(match[2])
    shape = (-1, parts, width) if fault.kind == _AS_INTERLEAVED.kind else (parts, -1, width)
    modules, name = find_weights(patches, fault)
    for module in modules:
        reorder(patches, module, name, lambda channels: channels.view(shape).transpose(0, 1))


def _permute_heads(patches: Patches, fault: Fault) -> None:
    def permuted(shape: tuple[int, ...], count: int, channels: Tensor) -> Tensor:
        return torch.cat([channels[:count].view(shape).mT.flatten(), channels[count:]])

    choice = fault.choice(_PERMUTATIONS + _WITHOUT_BIASES)
    for attention in patches.places.find(fault, fault.target):
        width = head_width(attention)
        if not width or not (matrices := _turned_outputs(attention)):
            raise fault.error(f"{fault.target!r} is no attention with matrices for queries and keys")
        shape = (-1, 2, width // 2) if choice.startswith(_PERMUTATIONS[0]) else (-1, width // 2, 2)
        for matrix, count in matrices.items():
            reorder(patches, matrix, "weight", partial(permuted, shape, count), choice in _PERMUTATIONS)


def _regroup_inputs(patches: Patches, fault: Fault) -> None:
    choice = fault.choice(_MERGED)
    patches_per_row = int(choice.partition("-")[0])
    shape = (patches_per_row, -1) if choice.endswith("channel") else (-1, patches_per_row)
    for matrix in patches.places.find(fault, fault.target):
        if getattr(matrix, "in_features", 1) % patches_per_row:
            raise fault.error(f"{fault.target!r} is no matrix whose inputs come from that many patches")
        patches.edit_weight(matrix, "weight", lambda weight: regrouped(weight, *shape))


def _miscount_keys(patches: Patches, fault: Fault) -> None:
    def there_and_back(there: int, back: int, channels: Tensor) -> Tensor:
        return channels.view(there, 2, -1).mT.reshape(back, -1, 2).mT

    is_done = fault.choice(_DIRECTIONS) == _DIRECTIONS[0]
    for attention in patches.places.find(fault, fault.target):
        if (found := _grouped_keys(attention)) is None:
            raise fault.error(f"{fault.target!r} is no attention with a key matrix of fewer heads than its queries")
        key, *counts = found
        reorder(patches, key, "weight", partial(there_and_back, *(counts if is_done else reversed(counts))))


MAKERS = {
    _SWAPPED.kind: _swap_halves,
    _AS_INTERLEAVED.kind: _regroup,
    _AS_BLOCKS.kind: _regroup,
    _PERMUTED.kind: _permute_heads,
    _KEYS_MISCOUNTED.kind: _miscount_keys,
    _REGROUPED.kind: _regroup_inputs,
}
