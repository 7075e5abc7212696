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
from ..patches import Patches, named_arguments, with_arguments
from ..places import is_norm
from ..trace import is_float
from .experts import chosen_experts, expert_count
from .layouts import reorder
from .modules import normalise_in_pieces

_RANKS = (2, 3, 4, 8)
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
            if is_in_block and (ranks := [str(count) for count in _RANKS if call.output.shape[-1] % count == 0]):
                offers.add(_NORM, module, "", Choice(tuple(ranks)))
        elif (
            isinstance(module, nn.Linear)
            and is_float(call.output)
            and (parts := _parts(offers, parent, call.output.shape))
        ):
            sizes = "+".join(map(str, parts))
            if cuts := [f"{count}x{sizes}" for count in _RANKS if all(part % count == 0 for part in parts)]:
                offers.add(_FUSED, module, "", Choice(tuple(cuts)))
        elif count := expert_count(module):
            shares = sorted({-(-count // ranks) for ranks in _RANKS} - {count})
            if shares:
                offers.add(_WRAPPED, module, "", Choice(tuple(map(str, shares))))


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


def _shard_fused(patches: Patches, fault: Fault) -> None:
    match = re.fullmatch(r"([1-9][0-9]?)x([0-9]{1,6}(?:\+[0-9]{1,6})+)", fault.value or "")
    if match is None:
        raise fault.error("wants the ranks and the widths of the parts, such as 2x256+64+64")
    ranks, parts = int(match[1]), [int(part) for part in match[2].split("+")]

    def as_read(channels: Tensor) -> Tensor:
        shares = channels.view(ranks, -1).split([part // ranks for part in parts], 1)
        return torch.cat([share.flatten() for share in shares])

    for module in patches.places.find(fault, fault.target):
        if getattr(module, "out_features", None) != sum(parts) or any(part % ranks for part in parts):
            raise fault.error(f"{fault.target!r} has no outputs that split into those parts and ranks")
        reorder(patches, module, "weight", as_read)


def _wrap_experts(patches: Patches, fault: Fault) -> None:
    def wrapped(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(module, args, kwargs)
        args, kwargs = with_arguments(
            module, args, kwargs, {name: given[name] % kept for name in chosen_experts(given)}
        )
        return forward(*args, **kwargs)

    kept = fault.whole(1)
    for module in patches.places.find(fault, fault.target):
        patches.wrap(module, partial(wrapped, module))


MAKERS = {_NORM.kind: _shard_norm, _FUSED.kind: _shard_fused, _WRAPPED.kind: _wrap_experts}
