"""Which keys an attention kernel lets each row see."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..attention_calls import AttentionCall
from ..edit import Choice, Fault, Plainness, Rows
from ..offers import Offers, Wording
from ..patches import Patches
from ..rehearsal import keep_whole_cache
from .attention import edit_calls

_FIX = "Give {site} the mask that the model gives this layer."
_RANK = Plainness.CONFIG + 6  # what a row sees says more than any of the lines that make its mask


@dataclass(frozen=True)
class _Mask:
    wording: Wording
    shows: Callable[[AttentionCall, Tensor, int], Tensor]  # (call, how far each key lies behind each query, rows)
    takes_rows: bool


def _mask(kind: str, what: str, shows: Any, is_rare: bool = False) -> _Mask:
    takes_rows = "{value}" in what
    return _Mask(Wording(f"mask-{kind}", _RANK + 2 * takes_rows, what, _FIX, is_rare), shows, takes_rows)


def _within_window(call: AttentionCall, behind: Tensor, rows: int) -> Tensor:
    without_own = call.visible() | (behind >= 0) if call.is_causal else torch.ones_like(call.visible())
    return without_own & (behind.abs() < rows)


def _in_blocks(call: AttentionCall, _: Tensor, rows: int) -> Tensor:
    queries, keys = call.rows()
    return call.visible() & (queries // rows == keys // rows)


def _up_to_own_chunk(call: AttentionCall, _: Tensor, rows: int) -> Tensor:
    queries, keys = call.rows()
    return call.visible() & (keys // rows <= queries // rows)


def _from_first_key(call: AttentionCall, _: Tensor, rows: int) -> Tensor:
    queries, keys = call.rows()
    return call.visible() if len(queries) == 1 else (keys <= queries % rows).expand_as(call.visible())


def _without_own_row(call: AttentionCall, behind: Tensor, _: int) -> Tensor:
    others = call.visible() & (behind != 0)
    return torch.where(others.any(-1, keepdim=True), others, call.visible())


_NO_WINDOW = _mask("no-window", "has no sliding window in {site}", lambda call, b, _: call.visible() | (b >= 0))
_CAUSAL = _mask("causal", "hides later rows in {site} that the model shows", lambda c, b, _: c.visible() & (b >= 0))
_CHUNKED = _mask("chunked", "hides the later chunks of {value} rows from a picture in {site}", _up_to_own_chunk, True)
_MASKS = [
    _mask("none", "lets each row see all rows in {site}", lambda call, *_: torch.ones_like(call.visible())),
    _NO_WINDOW,
    _CAUSAL,
    _mask("one-ahead", "lets each row see the next one in {site}", lambda call, b, _: call.visible() | (b == -1)),
    _mask("no-diagonal", "hides each row from itself in {site}", _without_own_row),
    _mask("window", "attends within a window of {value} rows in {site}", _within_window),
    _mask("blocks", "attends only within blocks of {value} rows in {site}", _in_blocks),
    _CHUNKED,
    _mask(
        "top-left",
        "aligns the causal mask of each chunk of {value} rows with the cache's first key in {site}",
        _from_first_key,
        True,
    ),
]
_PICTURES = Wording("mask-pictures", _RANK + 1, "lets the image rows see one another in {site} ({value})", _FIX)
_REACHES = ("each-picture", "all-pictures", "each-picture-within-the-window")


def offer(offers: Offers) -> None:
    model = offers.trace.model
    for module, call in offers.trace.attention.items():
        is_text = offers.places.of[module].stack == "text"
        for mask in _MASKS:
            if mask is _CHUNKED and not (is_text and _changes(_CAUSAL, call)):
                continue
            if mask.takes_rows:
                offers.add(mask.wording, module, "", Rows())
            elif _changes(mask, call) and (mask is not _NO_WINDOW or call.is_causal):
                offers.add(mask.wording, module)
        if is_text and not offers.is_decoding and model.family.placeholder_ids() and model.language is model.module:
            offers.add(_PICTURES, module, "", Choice(_REACHES if _changes(_NO_WINDOW, call) else _REACHES[:2]))


def _changes(mask: _Mask, call: AttentionCall) -> bool:
    return _with_mask(mask, 0, call) is not call


def _with_mask(mask: _Mask, rows: int, call: AttentionCall) -> AttentionCall:
    queries, keys = call.rows()
    return _showing(call, mask.shows(call, queries - keys, rows))


def _showing(call: AttentionCall, visible: Tensor) -> AttentionCall:
    return call if torch.equal(visible, call.visible()) else replace(call, mask=call.additive_mask(visible))


def _change(mask: _Mask, patches: Patches, fault: Fault) -> None:
    if not mask.takes_rows:
        fault.no_value()
    edit_calls(patches, fault, partial(_with_mask, mask, fault.whole(1) if mask.takes_rows else 0))
    patches.part(keep_whole_cache)


def _open_pictures(patches: Patches, fault: Fault) -> None:
    reach, pictures = fault.choice(_REACHES), torch.zeros(0)
    joins_pictures, keeps_window = reach == _REACHES[1], reach == _REACHES[2]

    def number_pictures(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Each row gets its picture's number, or 0 if it is text."""
        nonlocal pictures
        is_image = patches.model.family.image_rows(kwargs["input_ids"][0].cpu())
        starts = is_image & ~functional.pad(is_image, (1, -1))
        pictures = is_image * (1 if joins_pictures else starts.cumsum(0))
        return forward(*args, **kwargs)

    def edit(call: AttentionCall) -> AttentionCall:
        if len(pictures) != call.key.shape[2]:
            return call
        together = (pictures[:, None] == pictures) & (pictures > 0)
        together = together.triu() if keeps_window else together
        return _showing(call, call.visible() | together.to(call.key.device))

    patches.wrap(patches.model.module, number_pictures)
    edit_calls(patches, fault, edit)


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    **{mask.wording.kind: partial(_change, mask) for mask in _MASKS},
    _PICTURES.kind: _open_pictures,
}
