"""The tower and the projector."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from ..port import Port
from .registry import ANY_TOWER, DEEPSTACKED, PICTURED, Draw, bug


def square_projection(port: Port) -> Any:
    """The projector's first linear layer, which takes four patches side by side."""
    inner = port.model.model
    return inner.merger.mlp[0].linear_1 if port.is_minicpm else inner.visual.merger.linear_fc1


@bug("tower-activation", ANY_TOWER)
def tower_activation(port: Port, draw: Draw) -> None:
    activation = ACT2FN[draw.value("quick_gelu", "relu", "silu")]
    for layer in port.tower_layers:
        port.swap(layer.mlp, "act_fn" if port.is_qwen else "activation_fn", activation)


@bug("tower-slices-unmasked", PICTURED)
def tower_slices_unmasked(port: Port, _: Draw) -> None:
    for layer in port.tower_layers:
        port.before(layer, lambda inputs, named: (inputs, named | {"cu_seqlens": named["cu_seqlens"][[0, -1]]}))


@bug("pos-table-resample", PICTURED)
def pos_table_resample(port: Port, draw: Draw) -> None:
    if port.is_qwen:
        port.swap(port.model.model.visual, "interpolation_align_corners", False)
        return
    embeddings = port.model.model.vision_tower.embeddings
    table = embeddings.position_embedding.weight.T.unflatten(1, (embeddings.num_patches_per_side, -1))[None]
    aligned = draw.form("bilinear", "bilinear, corners aligned") != "bilinear"

    def interpolated(picked: Tensor) -> Tensor:
        grids = port.processed["target_sizes"].tolist()
        crops = [functional.interpolate(table.float(), grid, mode="bilinear", align_corners=aligned) for grid in grids]
        return torch.cat([crop[0].flatten(1).T for crop in crops]).to(picked.dtype)

    port.after(embeddings.position_embedding, interpolated)


@bug("image-rows-scaled", ANY_TOWER)
def image_rows_scaled(port: Port, draw: Draw) -> None:
    factor = draw.number(1 / 32, 32)
    in_tap = draw.form("in the projector", "after the tap") == "in the projector"
    port.edit("pooled" if in_tap else "engine pooled", lambda rows: rows * factor)


@bug("projector-transposed", PICTURED)
def projector_transposed(port: Port, _: Draw) -> None:
    weight = square_projection(port).weight
    port.swap_weight(weight, weight.data.T)


@bug("deepstack-skipped", DEEPSTACKED)
def deepstack_skipped(port: Port, _: Draw) -> None:
    port.edit("engine deepstack", lambda _: [])
