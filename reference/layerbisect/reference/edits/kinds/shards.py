"""What tensor and expert parallelism get wrong: a rank treats its share as if it were the whole."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..places import is_norm
from ..trace import is_float
from .experts import expert_count, renumber
from .layouts import head_width, reorder
from .modules import normalise_in_pieces

RANKS = (2, 3, 4, 8)
_NORM = Wording(
    "norm-sharded",
    Plainness.MODULE + 3,
    "normalises each of {value} equal shares of the channels by itself in {site}, as ranks do that don't communicate",
    "Sum the squares over all ranks before {site} divides by them.",
)
_FUSED = Wording(
    "fused-sharded",
    Plainness.WEIGHT + 3,
    "cuts the outputs of {site} into one run for each rank, and then takes each run for a share of every part "
    "({value}: ranks x parts)",
    "Shard each part of {site} by itself, and give each rank its share of every part.",
)
_GROUPED = Wording(
    "qkv-grouped",
    Plainness.WEIGHT + 3,
    "mixes up two layouts of the joined q, k and v of {site}: one after another, and a run for each key head ({value})",
    "Join the rows of q, k and v in the layout in which the port's attention splits them.",
    is_rare=True,
)
_GROUPINGS = ("read-as-runs", "stored-as-runs")
_WRAPPED = Wording(
    "experts-wrapped",
    Plainness.MODULE + 3,
    "uses only the first {value} of {site}, over and over, as if every rank had loaded rank 0's",
    "Add each rank's offset to the numbers of the experts that it loads for {site}.",
)


def offer(offers: Offers) -> None:
    for module, call in offers.trace.calls.items():
        parent = offers.places.parent.get(module)
        if is_norm(module) and is_float(call.output) and not isinstance(module, nn.LayerNorm):
            # A norm of the residual stream sees all channels on every rank.
            is_in_block = parent not in offers.trace.model.layers and offers.places.of[module].stack
            if is_in_block and (ranks := [str(count) for count in RANKS if call.output.shape[-1] % count == 0]):
                offers.add(_NORM, module, "", Choice(tuple(ranks)))
        elif (
            isinstance(module, nn.Linear)
            and is_float(call.output)
            and (parts := _parts(offers, parent, call.output.shape))
        ):
            sizes = "+".join(map(str, parts))
            # Megatron's checkpoints have such a run for each key head.
            counts = sorted({*RANKS, min(parts) // (head_width(parent) or min(parts))} - {0, 1})
            if cuts := [f"{count}x{sizes}" for count in counts if all(part % count == 0 for part in parts)]:
                offers.add(_FUSED, module, "", Choice(tuple(cuts)))
        elif module in offers.trace.attention and _projections(module):
            offers.add(_GROUPED, module, "", Choice(_GROUPINGS))
        elif count := expert_count(module):
            shares = sorted({-(-count // ranks) for ranks in RANKS} - {count})
            if shares:
                offers.add(_WRAPPED, module, "", Choice(tuple(map(str, shares))))


def _projections(attention: Any) -> list[Any]:
    """Those of q, k and v, if each has its own and there are several key heads."""
    found = [getattr(attention, f"{part}_proj", None) for part in "qkv"]
    matrices = [each for each in found if isinstance(each, nn.Linear)]
    head = head_width(attention)
    return matrices if head and len(matrices) == 3 and matrices[1].out_features > head else []


def _parts(offers: Offers, owner: Any, shape: tuple[int, ...]) -> list[int]:
    """The widths into which `owner` splits a tensor of this shape, in the end. Empty if it doesn't."""
    for pieces in _splits(offers, owner):
        widths = [piece.shape[-1] for piece in pieces if piece.shape[-1]]
        if len(widths) > 1 and sum(widths) == shape[-1] and all(piece.shape[:-1] == shape[:-1] for piece in pieces):
            return [inner for part in widths for inner in _parts(offers, owner, (*shape[:-1], part)) or [part]]
    return []


def _splits(offers: Offers, owner: Any) -> Iterator[Sequence[Any]]:
    """The float tensors that one call gives together, and the slices that are taken of one variable."""
    for (module, function), values in offers.trace.values.items():
        slices = defaultdict(list)
        for label, value in values.items() if module is owner else ():
            if isinstance(value, tuple) and all(map(is_float, value)):
                yield value
            elif isinstance(node := function.nodes[label], ast.Subscript) and is_float(value):
                slices[ast.unparse(node.value)].append(value)
        yield from slices.values()


def _shard_norm(patches: Patches, fault: Fault) -> None:
    normalise_in_pieces(patches, fault, lambda width: width // fault.whole(2))


def _read_in_runs(runs: int, parts: list[int], channels: Tensor) -> Tensor:
    shares = channels.view(runs, -1).split([part // runs for part in parts], 1)
    return torch.cat([share.flatten() for share in shares])


def _shard_fused(patches: Patches, fault: Fault) -> None:
    match = re.fullmatch(r"([1-9][0-9]?)x([0-9]{1,6}(?:\+[0-9]{1,6})+)", fault.value or "")
    if match is None:
        raise fault.error("wants the ranks and the widths of the parts, such as 2x256+64+64")
    ranks, parts = int(match[1]), [int(part) for part in match[2].split("+")]

    for module in patches.places.find(fault, fault.target):
        if getattr(module, "out_features", None) != sum(parts) or any(part % ranks for part in parts):
            raise fault.error(f"{fault.target!r} has no outputs that split into those parts and ranks")
        reorder(patches, module, "weight", partial(_read_in_runs, ranks, parts))


def _group_projections(patches: Patches, fault: Fault) -> None:
    def taken(weights: list[Tensor], rows: Tensor, own: Tensor) -> Tensor:
        return torch.cat([weight.data for weight in weights])[rows].to(own)

    is_read = fault.choice(_GROUPINGS) == _GROUPINGS[0]
    for attention in patches.places.find(fault, fault.target):
        if not (matrices := _projections(attention)):
            raise fault.error(f"{fault.target!r} is no attention with its own matrices for q, k and v")
        parts = [matrix.out_features for matrix in matrices]
        order = _read_in_runs(parts[1] // (head_width(attention) or 1), parts, torch.arange(sum(parts)))
        for name in ["weight"] + ["bias"] * all(matrix.bias is not None for matrix in matrices):
            weights = [getattr(matrix, name) for matrix in matrices]
            for matrix, rows in zip(matrices, (order if is_read else order.argsort()).split(parts), strict=True):
                patches.edit_weight(matrix, name, partial(taken, weights, rows))


def _wrap_experts(patches: Patches, fault: Fault) -> None:
    kept = fault.whole(1)
    renumber(patches, fault, lambda count: [expert % kept for expert in range(count)])


MAKERS = {
    _NORM.kind: _shard_norm,
    _FUSED.kind: _shard_fused,
    _GROUPED.kind: _group_projections,
    _WRAPPED.kind: _wrap_experts,
}
