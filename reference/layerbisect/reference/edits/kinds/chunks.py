"""What a port may lose when it feeds the prompt in chunks: its place in a further input, or a recurrence's state."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...calls import CACHE_NAMES
from ..edit import Fault, Plainness, Rows
from ..offers import Offers, Wording, worded
from ..patches import Patches, named_arguments, with_arguments
from ..trace import is_float

_RESTARTED = Wording(
    "chunk-input-restarted",
    Plainness.MODULE,
    "takes `{name}` from its start again in each chunk of {value} rows",
    "Give each chunk of the prompt its own slice of `{name}`.",
)
_STATE_LOST = Wording(
    "chunk-state-lost",
    Plainness.MODULE + 2,
    "starts {site} from an empty state in each chunk of {value} rows",
    "Carry the states of {site} from one chunk of the prompt to the next.",
    is_rare=True,
)


def offer(offers: Offers) -> None:
    for module in offers.trace.calls:
        is_recurrent = any(isinstance(child, nn.Conv1d) for child in module.children())
        if is_recurrent and offers.places.of[module].stack == "text" and not offers.is_decoding:
            offers.add(_STATE_LOST, module, "", Rows(spares_earlier_rows=True))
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


def _in_chunks(module: Any, chunk: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only the last chunk gets the cache, and so fills it. The masks of such modules only hide padding."""
    given = named_arguments(module, args, kwargs)
    name, rows = next(iter(given.items()))
    parts, outputs = rows.split(chunk, 1), []
    for part in parts:
        dropped = [other for other in given if "mask" in other or (other in CACHE_NAMES and part is not parts[-1])]
        own_args, own_kwargs = with_arguments(module, args, kwargs, {name: part} | dict.fromkeys(dropped))
        outputs.append(forward(*own_args, **own_kwargs))
    return torch.cat(outputs, 1)


def _lose_state(patches: Patches, fault: Fault) -> None:
    for module in patches.places.find(fault, fault.target):
        patches.wrap(module, partial(_in_chunks, module, fault.whole(1)))


MAKERS = {_RESTARTED.kind: _make, _STATE_LOST.kind: _lose_state}
