"""Towers and projectors."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..patcher import Patcher
from ..registry import model_bug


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
