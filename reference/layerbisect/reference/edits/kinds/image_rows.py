"""A picture's rows that are right in themselves, and are put in the wrong place among the text's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording, worded
from ..patches import Patches

_PLACED = Wording(
    "image-rows-placed",
    Plainness.MODULE + 2,
    "puts the pictures' rows in another place than their placeholders have ({value})",
    "Write each image row over its own placeholder's embedding, in order, and leave the text's rows where they are.",
)
_PLACES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "before-the-text": lambda rows, is_image: torch.cat([rows[is_image], rows[~is_image]]),
    "after-the-text": lambda rows, is_image: torch.cat([rows[~is_image], rows[is_image]]),
    "in-reverse": lambda rows, is_image: rows.index_put((is_image,), rows[is_image].flip(0)),
}


def offer(offers: Offers) -> None:
    trace = offers.trace
    is_between_layers = trace.layers and trace.model.language.get_input_embeddings() not in trace.calls
    if trace.model.tower and not is_between_layers and not offers.is_decoding:
        offers.add_edit(worded(_PLACED, "embed", Choice(tuple(_PLACES)), None), frozenset())


def _place(patches: Patches, fault: Fault) -> None:
    def note_ids(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        marks[:] = [patches.model.family.image_rows(kwargs["input_ids"][0].cpu())] if "input_ids" in kwargs else []
        return forward(*args, **kwargs)

    def rearranged(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if marks and (is_image := marks.pop()).any() and kwargs.get("inputs_embeds") is not None:
            kwargs["inputs_embeds"] = place(kwargs["inputs_embeds"][0], is_image)[None]
        return forward(*args, **kwargs)

    if fault.target != "embed":
        raise fault.error("wants the target `embed`")
    patches.places.check_layers(fault, None)
    marks: list[Tensor] = []
    place = _PLACES[fault.choice(tuple(_PLACES))]
    patches.wrap(patches.model.decoder, rearranged)
    patches.wrap(patches.model.module, note_ids)


MAKERS = {_PLACED.kind: _place}
