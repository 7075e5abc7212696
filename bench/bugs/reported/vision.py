"""Towers, projectors, and how their rows reach the text model."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("qwen2_5_vl", "https://github.com/nvidia-cosmos/cosmos-rl/pull/171")
def tower_always_windowed(port: Patcher) -> None:
    """No tower layer is ever found in the list of those with full attention."""
    port.set(port.model.model.visual, "fullatt_block_indexes", [])


@model_bug("qwen3_vl_moe", "https://github.com/ggml-org/llama.cpp/pull/25781")
def position_table_corners(port: Patcher) -> None:
    """The tower's position table is resized without aligning its corners."""
    port.set(port.model.model.visual, "interpolation_align_corners", False)


@model_bug("llava", "https://github.com/mindspore-lab/mindone/pull/225")
def tower_gelu_not_quick(port: Patcher) -> None:
    """CLIP's MLP uses GELU in place of QuickGELU."""
    for layer in port.tower:
        port.set(layer.mlp, "activation_fn", nn.GELU())


@model_bug("llava", "https://github.com/huggingface/text-generation-inference/pull/2455")
def tower_final_norm_applied(port: Patcher) -> None:
    """The projector is given rows that have been through the tower's last norm."""
    parts = port.model.model
    port.wrap(parts.multi_modal_projector, lambda right, rows: right(parts.vision_tower.post_layernorm(rows)))


@model_bug("gemma4", "https://github.com/vllm-project/vllm/pull/40411")
def projector_norm_last(port: Patcher) -> None:
    """The projector's norm comes after its matrix, not before."""
    embedder = port.model.model.embed_vision
    norm, project = embedder.embedding_pre_projection_norm, embedder.embedding_projection
    port.set(embedder, "forward", lambda inputs_embeds: norm(project(inputs_embeds)))


@model_bug("gemma3", "https://github.com/vllm-project/vllm/issues/52667")
def image_rows_scaled_down(port: Patcher) -> None:
    """Image rows are divided by the root of the width, to cancel a scale that they never get."""
    port.wrap(port.model.model.multi_modal_projector, lambda right, rows: right(rows) * port.config.hidden_size**-0.5)


@model_bug("qwen2_vl", "https://github.com/1bit-MONSTER/1bit-MONSTER/pull/1453")
def tower_without_rope(port: Patcher) -> None:
    """The tower's queries and keys go to the attention without their 2D rope."""
    port.set(port.code, "apply_rotary_pos_emb_vision", lambda query, key, *_: (query, key))


@model_bug("lfm2_vl", "https://github.com/lablup/mlxcel/pull/1619")
def patch_channels_first(port: Patcher) -> None:
    """SigLIP 2 gets each patch colour by colour, not pixel by pixel; the report had the patches out of order too."""

    def by_colour(patches: Tensor) -> Tensor:
        return torch.unflatten(patches, -1, (-1, 3)).mT.flatten(-2)

    matrix = port.model.model.vision_tower.embeddings.patch_embedding
    port.wrap(matrix, lambda right, patches: right(by_colour(patches)))


@model_bug("qwen3_vl", "https://github.com/microsoft/onnxruntime-genai/pull/2513")
def deepstack_dropped(port: Patcher) -> None:
    """The features of the tower's inner layers are never added to the first text layers' image rows."""
    port.set(port.decoder, "_deepstack_process", lambda hidden, *_: hidden)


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


@model_bug("gemma3", "https://github.com/mlc-ai/mlc-llm/pull/3456")
def tower_final_norm_skipped(port: Patcher) -> None:
    """The tower's last norm is loaded and never applied."""
    port.set(port.model.model.vision_tower.post_layernorm, "forward", lambda rows: rows)


@model_bug("llava", "https://github.com/pytorch/torchtitan/pull/1615")
def tower_causal(port: Patcher) -> None:
    """The tower uses the text model's causal mask, so no patch sees those after it."""

    def causal(right: Any, hidden_states: Tensor, **others: Any) -> Any:
        rows = hidden_states.shape[1]
        mask = hidden_states.new_full((1, 1, rows, rows), -torch.inf).triu(1)
        return right(hidden_states, **others | {"attention_mask": mask})

    for layer in port.tower:
        port.wrap(layer.self_attn, causal)


@model_bug("gemma4", "https://github.com/Blaizzy/mlx-vlm/pull/906")
def image_rows_take_embedding_scale(port: Patcher) -> None:
    """The embeddings are scaled after the picture is merged in, so its rows get a scale that is meant for tokens."""
    scale = port.config.hidden_size**0.5
    port.wrap(port.model.model.embed_vision, lambda right, inputs_embeds: right(inputs_embeds) * scale)


@model_bug("lfm2_vl", "https://github.com/openvinotoolkit/openvino.genai/pull/4444")
def position_table_not_antialiased(port: Patcher) -> None:
    """The tower's position table is shrunk to the picture's grid without antialiasing."""

    def aliased(right: Any, table: Tensor, shapes: Tensor, max_length: int) -> Any:
        resized = right(table, shapes, max_length)
        for rows, shape in zip(resized, shapes.tolist(), strict=True):
            grid = nn.functional.interpolate(table.float().permute(2, 0, 1)[None], shape, mode="bilinear")
            rows[: math.prod(shape)] = grid[0].flatten(1).T
        return resized

    port.wrap(port.model.model.vision_tower.embeddings, aliased, "resize_positional_embeddings")


@model_bug("qwen2_vl", "https://github.com/baidu-baige/LoongForge/pull/111")
def merger_norm_as_rms(port: Patcher) -> None:
    """The merger's LayerNorm is built as Qwen2.5-VL's RMSNorm, which has no bias and keeps the mean."""
    norm = port.model.model.visual.merger.ln_q
    port.set(norm, "forward", lambda rows: nn.functional.rms_norm(rows, norm.normalized_shape, norm.weight, norm.eps))


@model_bug("qwen2_5_vl", "https://github.com/kornia/kornia/pull/3491")
def tower_mlp_not_gated(port: Patcher) -> None:
    """The tower's MLP is built with two matrices, so the gate is never loaded and the activation goes on up."""

    def plain(right: Any, hidden: Tensor) -> Any:
        mlp = right.__self__
        return mlp.down_proj(mlp.act_fn(mlp.up_proj(hidden)))

    for layer in port.tower:
        port.wrap(layer.mlp, plain)


@model_bug("qwen3_vl", "https://github.com/tenstorrent/tt-metal/pull/32464")
def tower_weights_permuted_like_text(port: Patcher) -> None:
    """The converter interleaves the halves of each query and key head in the tower too, though only text needs it."""
    heads = port.model.config.vision_config.num_heads

    def interleaved(fused: Tensor) -> Tensor:
        *turned, value = fused.chunk(3)
        return torch.cat([*(each.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2) for each in turned), value])

    for layer in port.tower:
        port.edit(layer.attn.qkv.weight, interleaved)


@model_bug("qwen3_vl_moe", "https://github.com/osaurus-ai/vmlx-swift/pull/225")
def tower_rope_axes_swapped(port: Patcher) -> None:
    """The tower's rope turns the height's channels by a patch's column, and the width's by its row."""
    port.wrap(port.model.model.visual.rotary_emb, lambda right, hidden, positions: right(hidden, positions.flip(-1)))
