"""Where a tower takes its patches to be: its table of positions, and the two axes of its rope."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..places import is_position_table
from ..rotaries import rotaries, with_positions, wrap_rotaries

_IN_ORDER = Wording(
    "table-in-order",
    Plainness.MODULE + 6,
    "gives the patches the first rows of {site}, one after another",
    "Look {site} up by each patch's place in the picture's grid, as the model does.",
)
_ROPE = Wording(
    "tower-rope-axes",
    Plainness.MODULE + 6,
    "gives the tower's rope each patch's coordinates as ({value}), where the model gives (first,second)",
    "Give the tower's rope each patch's two coordinates in the model's order.",
)
_AXES = {"second,first": [1, 0], "first,first": [0, 0], "second,second": [1, 1]}


def offer(offers: Offers) -> None:
    trace = offers.trace
    text = set(trace.model.decoder.modules())
    for module in trace.calls:
        if is_position_table(offers.places, module) and module not in text:
            offers.add(_IN_ORDER, module)
    for layer in trace.layers:
        if layer in trace.model.tower and layer in trace.layers_with_rope and rotaries(trace.model, "tower"):
            offers.add(_ROPE, layer, "", Choice(tuple(_AXES)))


def _look_up_in_order(patches: Patches, fault: Fault) -> None:
    def around(table: Any, forward: Any, indices: Tensor, /) -> Any:
        """The longest axis counts the patches. Another may hold crops, or the corners to interpolate between."""
        axis = indices.shape.index(max(indices.shape))
        numbers = torch.arange(indices.shape[axis], device=indices.device) % table.num_embeddings
        return forward(numbers.expand_as(indices.movedim(axis, -1)).movedim(-1, axis))

    fault.no_value()
    for table in patches.places.find(fault, fault.target):
        if not is_position_table(patches.places, table):
            raise fault.error("wants a table of position embeddings")
        patches.wrap(table, partial(around, table))


def _choose_axes(patches: Patches, fault: Fault) -> None:
    def chosen(positions: Tensor) -> Tensor:
        return positions[..., axes] if positions.shape[-1] == len(axes) else positions

    axes = _AXES[fault.choice(tuple(_AXES))]
    if fault.target != "tower/layer":
        raise fault.error("wants the target `tower/layer`")
    wrap_rotaries(patches, fault, with_positions(chosen), "tower")


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {_IN_ORDER.kind: _look_up_in_order, _ROPE.kind: _choose_axes}
