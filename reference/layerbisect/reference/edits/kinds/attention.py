"""What an attention kernel is given: its scale, cap, sinks and padding, and which heads share keys."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..attention_calls import AttentionCall, AttentionCalls
from ..edit import Fault, Plainness, Rows, Scale, scale_around
from ..offers import Offers, Wording
from ..patches import Patches
from ..places import is_norm

_RANK = Plainness.LINE + 4

_SCALE = Wording(
    "attention-scale",
    Plainness.CONSTANT - 2,
    "scales the scores of {site} by {value}, where the model has {healthy}",
    "Scale the scores of {site} by {healthy}.",
)
_CAP = Wording(
    "attention-capped", _RANK + 4, "soft-caps the scores of {site} at {value}", "Do not cap the scores of {site}."
)
_TILED = Wording(
    "heads-tiled",
    _RANK,
    "gives query head h of {site} the key and value head h % {shared}, where the model takes h // {group}",
    "Repeat each key and value head {group} times in a row (repeat_interleave), rather than tiling them.",
)
_ONE_KEY = Wording(
    "heads-one-key",
    _RANK + 1,
    "gives every query head of {site} the first key and value head",
    "Give each group of query heads its own key and value head.",
    is_rare=True,
)
_PADDED = Wording(
    "padding-attended",
    _RANK + 3,
    "pads the keys and values of {site} with zeros to a multiple of {value} rows, and attends to the padding",
    "Mask the rows of the cache or the tile that lie past the last token.",
    is_rare=True,
    needs_all_rows=True,
)
_NO_SINKS = Wording(
    "sinks-ignored", _RANK, "ignores the attention sinks of {site}", "Add each head's sink to the softmax of {site}."
)
_ADDED_NORM = Wording(
    "qk-norm-added", _RANK + 4, "normalises the queries and keys of {site}", "Use no norm on the q and k of {site}."
)
_LATE_NORM = Wording(
    "norm-after-rope",
    _RANK + 4,
    "normalises the queries and keys of {site} after the rope",
    "In {site}, normalise the queries and keys before the rope.",
)


def offer(offers: Offers) -> None:
    for module, call in offers.trace.attention.items():
        (_, heads, _, width), shared = call.query.shape, call.key.shape[1]
        scale = scale_around(call.scaling, width**-0.5, 1 / width, (width * heads) ** -0.5)
        offers.add(_SCALE, module, "", scale, healthy=f"{call.scaling:.6g}")
        if call.options.get("softcap") is None:
            offers.add(_CAP, module, "", Scale(None, (20.0, 30.0, 50.0), (0.1, 1000.0)))
        if 1 < shared < heads:
            offers.add(_TILED, module, shared=str(shared), group=str(heads // shared))
        if shared > 1:
            offers.add(_ONE_KEY, module)
        offers.add(_PADDED, module, "", Rows())
        if "sinks" in module._parameters:
            offers.add(_NO_SINKS, module)
        norms = [offers.trace.calls[norm] for norm in _head_norms(module) if norm in offers.trace.calls]
        if [norm.output.shape[-1] for norm in norms] == [width, width]:
            offers.add(_LATE_NORM, module)
        if not any(map(is_norm, module.children())):
            offers.add(_ADDED_NORM, module)


def _head_norms(attention: Any) -> list[Any]:
    """The norm of the queries, and that of the keys."""
    named = [(name, child) for name, child in attention.named_children() if is_norm(child) and child._parameters]
    return [child for start in ("q|query", "k|key") for name, child in named if re.match(f"({start})_", name)]


def _capped(cap: float, call: AttentionCall) -> AttentionCall:
    """Not every kernel has a cap, so what it takes off each score goes into the mask."""
    keys = call.key.repeat_interleave(call.query.shape[1] // call.key.shape[1], 1)
    scores = call.query.float() @ keys.float().mT * call.scaling
    mask = call.additive_mask(call.visible())
    return replace(call, mask=torch.where(call.visible(), mask + (cap * (scores / cap).tanh() - scores).to(mask), mask))


def edit_calls(patches: Patches, fault: Fault, edit: Callable[[AttentionCall], AttentionCall]) -> None:
    for module in patches.places.find(fault, fault.target):
        patches.part(AttentionCalls).edit(module, edit)


def _scale(patches: Patches, fault: Fault) -> None:
    scaling = fault.number()
    edit_calls(patches, fault, lambda call: replace(call, options=call.options | {"scaling": scaling}))


def _cap(patches: Patches, fault: Fault) -> None:
    edit_calls(patches, fault, partial(_capped, fault.number()))


def _tile(patches: Patches, fault: Fault) -> None:
    """The kernel repeats each key head in a row, so the queries go in sorted by their tiled head, and come back."""

    def attend(shared: int, kernel: Any, module: Any, query: Tensor, *args: Any, **options: Any) -> Any:
        order = torch.arange(query.shape[1], device=query.device).view(-1, shared).T.flatten()
        with Patches(patches.model) as inner:
            if "sinks" in module._parameters:
                inner.edit_weight(module, "sinks", lambda sinks: sinks[order])
            output, weights = kernel(module, query[:, order], *args, **options)
        return output[:, :, order.argsort()], weights

    fault.no_value()
    edit_calls(patches, fault, lambda call: replace(call, kernel=partial(attend, call.key.shape[1], call.kernel)))


def _share_first_head(patches: Patches, fault: Fault) -> None:
    def edit(call: AttentionCall) -> AttentionCall:
        return replace(call, key=call.key[:, :1].expand_as(call.key), value=call.value[:, :1].expand_as(call.value))

    fault.no_value()
    edit_calls(patches, fault, edit)


def _padded(tile: int, call: AttentionCall) -> AttentionCall:
    rows = -call.key.shape[2] % tile
    key, value = (functional.pad(heads, (0, 0, 0, rows)) for heads in (call.key, call.value))
    return replace(call, key=key, value=value, mask=functional.pad(call.additive_mask(call.visible()), (0, rows)))


def _attend_to_padding(patches: Patches, fault: Fault) -> None:
    edit_calls(patches, fault, partial(_padded, fault.whole(1)))


def _ignore_sinks(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    for module in patches.places.find(fault, fault.target):
        if "sinks" not in module._parameters:
            raise fault.error(f"{fault.target!r} has no sinks")
        patches.edit_weight(module, "sinks", lambda sinks: torch.full_like(sinks, -1e4))


def _normalise_late(patches: Patches, fault: Fault) -> None:
    def edit(of_query: Any, of_key: Any, call: AttentionCall) -> AttentionCall:
        return replace(call, query=of_query(call.query), key=of_key(call.key))

    fault.no_value()
    for module in patches.places.find(fault, fault.target):
        if len(norms := _head_norms(module)) != 2:
            raise fault.error(f"{fault.target!r} has no norms of its queries and keys")
        patches.part(AttentionCalls).edit(module, partial(edit, *(norm.forward for norm in norms)))
        for norm in norms:
            patches.wrap(norm, lambda _, rows: rows)


def _add_norm(patches: Patches, fault: Fault) -> None:
    def normalised(heads: Tensor) -> Tensor:
        return functional.rms_norm(heads, heads.shape[-1:], eps=1e-6)

    fault.no_value()
    edit_calls(patches, fault, lambda call: replace(call, query=normalised(call.query), key=normalised(call.key)))


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    _SCALE.kind: _scale,
    _CAP.kind: _cap,
    _TILED.kind: _tile,
    _ONE_KEY.kind: _share_first_head,
    _PADDED.kind: _attend_to_padding,
    _NO_SINKS.kind: _ignore_sinks,
    _ADDED_NORM.kind: _add_norm,
    _LATE_NORM.kind: _normalise_late,
}
