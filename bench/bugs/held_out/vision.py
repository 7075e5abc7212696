"""Towers and projectors."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("llava", "https://github.com/ggml-org/llama.cpp/issues/25814")
def class_token_last(port: Patcher) -> None:
    """CLIP's class token is put after the patches, while the positions and the row that is dropped expect it first."""
    embeddings = port.model.model.vision_tower.embeddings
    port.edit(embeddings.position_embedding.weight, lambda table: table.roll(1, 0))
    port.wrap(embeddings, lambda right, *args, **others: right(*args, **others).roll(-1, 1))


@model_bug("qwen2_5_vl", "https://github.com/lablup/mlxcel/pull/1601")
def window_order_not_inverted(port: Patcher) -> None:
    """The merged rows are put back in order with the windows' permutation itself, not with its inverse."""
    tower = port.model.model.visual
    sizes = {name: getattr(tower, name) for name in ("spatial_merge_size", "window_size", "patch_size")}

    def permuted_again(right: Any, patches: Tensor, grid_thw: Tensor, **others: Any) -> Any:
        output = right(patches, grid_thw, **others)
        order, _ = port.code.get_vision_window_index(grid_thw, **sizes)
        output.pooler_output = output.pooler_output[order][order]
        return output

    port.wrap(tower, permuted_again)


@model_bug("qwen3_vl_moe", "https://github.com/mlx-node/mlx-node/pull/80")
def patch_kernel_first_frame(port: Patcher) -> None:
    """The patch embedding uses only the first frame of its 3D kernel, not the sum of both, and has no bias."""
    convolution = port.model.model.visual.patch_embed.proj
    port.edit(convolution.weight, lambda kernel: kernel.index_fill(2, torch.arange(1, kernel.shape[2]), 0))
    port.edit(convolution.bias, torch.zeros_like)


@model_bug("qwen3_vl", "https://github.com/warpfront/hipfire/issues/324")
def position_table_not_resized(port: Patcher) -> None:
    """The patches take the first rows of the tower's position table, which should be resized to the picture's grid."""

    def in_order(right: Any, *args: Any, **others: Any) -> tuple[Tensor, Tensor]:
        indices, weights = right(*args, **others)
        return torch.arange(len(indices))[:, None], torch.ones_like(weights[:, :1])

    port.wrap(port.code, in_order, "get_vision_interpolation_indices_and_weights")


@model_bug("lfm2_vl", "https://github.com/Blaizzy/mlx-vlm/pull/2266")
def tower_sees_padding(port: Patcher) -> None:
    """The tower never gets `pixel_attention_mask`, so the picture's patches also see those that pad it."""

    def unmasked(right: Any, pixel_attention_mask: Tensor, **others: Any) -> Any:
        return right(pixel_attention_mask=torch.ones_like(pixel_attention_mask), **others)

    port.wrap(port.model.model.vision_tower, unmasked)


@model_bug("gemma3", "https://github.com/kekzl/imp/pull/489")
def projector_matrix_transposed(port: Patcher) -> None:
    """The projector's matrix is stored with its inputs first, and is read with its outputs first, as LLaVA's is."""
    matrix = port.model.model.multi_modal_projector.mm_input_projection_weight
    port.edit(matrix, lambda stored: stored.reshape(stored.shape[::-1]).T.contiguous())
