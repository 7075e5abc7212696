"""What the text model is given beside its rows, such as deepstack sets, when a port feeds the prompt in chunks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..edit import Fault, Plainness, Rows
from ..offers import Offers, Wording, worded
from ..patches import Patches
from ..trace import is_float

_RESTARTED = Wording(
    "chunk-input-restarted",
    Plainness.MODULE,
    "takes `{name}` from its start again in each chunk of {value} rows",
    "Give each chunk of the prompt its own slice of `{name}`.",
)


def offer(offers: Offers) -> None:
    for name, value in offers.trace.text_arguments.items():
        if "inputs_embeds" not in name and "mask" not in name and any(map(is_float, tree_leaves(value))):
            offers.add_edit(worded(_RESTARTED, name, Rows(), None, name=name), frozenset())


def _restart(name: str, chunk: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    def restarted(values: Tensor) -> Tensor:
        row = torch.arange(rows := kwargs["inputs_embeds"].shape[1], device=values.device)
        if values.shape[:2] == (1, rows):
            return values[:, row % chunk]
        # It has a row for each that a mask marks. Counting those starts again with each chunk.
        masks = (each for each in kwargs.values() if isinstance(each, Tensor) and each.dtype == torch.bool)
        mask = next(each for each in masks if each.shape == (1, rows) and each.sum() == len(values))
        chunks = row[mask[0]] // chunk
        return values[torch.arange(len(values), device=values.device) - torch.searchsorted(chunks, chunks)]

    if name in kwargs:
        kwargs[name] = tree_map_only(Tensor, restarted, kwargs[name])
    return forward(*args, **kwargs)


def _make(patches: Patches, fault: Fault) -> None:
    patches.places.check_layers(fault, None)
    patches.wrap(patches.model.decoder, partial(_restart, fault.target, fault.whole(1)))


MAKERS = {_RESTARTED.kind: _make}
