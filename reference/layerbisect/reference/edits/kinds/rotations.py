"""The call that rotates queries and keys: which channels it pairs, and which axis it takes for the rows."""

import ast
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..code import Function, helper_call, label_of
from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..rewrites import Rewrite, Traced, called, quoted, rewrite, traced_functions
from ..rotaries import frequencies_of, rotaries, with_frequencies, with_positions, wrap_rotaries
from ..trace import could_replace
from .layouts import head_width

_RANK = Plainness.LINE + 4
_PAIRING = Wording(
    "rope-pairing",
    _RANK,
    "pairs the rope's channels the other way in {site}: neighbours (2i, 2i+1) against halves (i, i+n/2)",
    "Pair the channels as {code} does, or permute the rows of the query and key weights to match the port's rope.",
)
_SPAN = Wording(
    "rope-span",
    _RANK + 1,
    "mixes up the width of a head with the width that the rope turns, in {site} ({value})",
    "Pair the channels as {code} does, and check which width divides the exponents of the frequencies.",
    is_rare=True,
)
_SPANS = ("in-pairs", "in-pairs-and-exponents")
_ALONG_HEADS = Wording(
    "rope-along-heads",
    _RANK + 1,
    "takes a head's number for its position in {site}, as a rope does that is given rows and heads transposed",
    "Transpose heads and rows before {code}, as the model does.",
    is_rare=True,
)
_ALONE = "alone"  # queries and keys may each have a call, and an edit is otherwise made in both
_HELPERS = {
    _PAIRING.kind: "rope_with_other_pairs",
    _SPAN.kind: "rope_with_other_span",
    _ALONG_HEADS.kind: "rope_along_heads",
}


def offer(offers: Offers) -> None:
    tables = [table for rotary in rotaries(offers.trace.model) for table in frequencies_of(rotary).values()]
    for traced in traced_functions(offers.trace):
        nodes = (traced.function.nodes[label] for label in traced.values)
        calls = [node for node in nodes if isinstance(node, ast.Call) and _is_rope(traced, node)]
        if not calls:
            continue
        first = calls[0]
        offer_here = partial(traced.offer, offers, code=quoted(first.func))
        offer_here(_PAIRING, first)
        for call in calls if len(calls) > 1 else []:
            offer_here(_PAIRING, call, _ALONE)
        if tables and offers.places.of[traced.module].stack == "text":
            offer_here(_ALONG_HEADS, first)
            if any(2 * table.count_nonzero() < traced.value(first.args[0]).shape[-1] for table in tables):
                offer_here(_SPAN, first, parameter=Choice(_SPANS))


def _is_rope(traced: Traced, node: ast.Call) -> bool:
    result = traced.value(node)
    rotated = result[0] if isinstance(result, tuple) and len(result) == 2 else result
    takes_tables = len(node.args) + len(node.keywords) > (2 if isinstance(result, tuple) else 1)
    is_named = re.search("rotary|rope", called(node)) is not None
    return is_named and takes_tables and bool(node.args) and could_replace(traced.value(node.args[0]), rotated)


def _through_helper(tree: ast.AST, node: ast.Call, helper: str, is_alone: bool) -> None:
    alike = [call for call in ast.walk(tree) if isinstance(call, ast.Call) and called(call) == called(node)]
    for call in [node] if is_alone else alike:
        call.args.insert(0, call.func)
        call.func = helper_call(helper).func


def _with_other_exponents(head: int, frequencies: Tensor) -> Tensor:
    """Only a proportional rope, whose table ends in zeros, divides its exponents by the width of the whole head."""
    share = 2 * int(frequencies.count_nonzero()) / head
    return frequencies ** (share if frequencies.all() else 1 / share)


def _one_for_each_head(config: Any, positions: Tensor) -> Tensor:
    return positions[..., :1] + torch.arange(config.num_attention_heads, device=positions.device)


def _make(patches: Patches, fault: Fault) -> None:
    def plan(_: Function, node: Any, more: str) -> Rewrite | None:
        is_suited = isinstance(node, ast.Call) and more in ("", _ALONE)
        return Rewrite(label_of(node), _through_helper, (_HELPERS[fault.kind], bool(more))) if is_suited else None

    rewrite(patches, fault, plan)
    if fault.kind != _SPAN.kind:
        fault.no_value()
    elif fault.choice(_SPANS) == _SPANS[1]:
        head = head_width(patches.places.find(fault, fault.target.partition(":")[0])[0])
        if head is None:
            raise fault.error("wants an attention that knows the width of its heads")
        wrap_rotaries(patches, fault, with_frequencies(patches.model, partial(_with_other_exponents, head)))
    if fault.kind == _ALONG_HEADS.kind:
        wrap_rotaries(patches, fault, with_positions(partial(_one_for_each_head, patches.model.family.text_config)))


MAKERS = dict.fromkeys(_HELPERS, _make)
