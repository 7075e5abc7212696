"""Ropes."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import GRANITE, model_bug


@model_bug("olmo3", "https://github.com/huggingface/transformers/pull/45945")
def yarn_in_sliding_layers(port: Patcher) -> None:
    """Every layer gets the scaled rope, which is meant for those with full attention alone."""
    port.wrap(port.decoder.rotary_emb, lambda right, hidden, positions, _: right(hidden, positions, "full_attention"))


@model_bug("phi3", "https://github.com/lablup/mlxcel/issues/1358")
def long_factors_always(port: Patcher) -> None:
    """LongRoPE's frequencies come from `long_factor` even where the prompt is short."""
    rope = port.config.rope_parameters
    ratios = torch.tensor(rope["short_factor"]) / torch.tensor(rope["long_factor"])
    for table in (port.decoder.rotary_emb.inv_freq, port.decoder.rotary_emb.original_inv_freq):
        port.edit(table, lambda frequencies: frequencies * ratios)


@model_bug("phi", "https://github.com/vllm-project/vllm/pull/9503")
def rope_base_not_read(port: Patcher) -> None:
    """The rope's base is a constant of the port's, not the config's `rope_theta`."""
    ratio, table = port.draw.uniform(2, 60), port.decoder.rotary_emb.inv_freq
    port.edit(table, lambda frequencies: frequencies * ratio ** (torch.arange(len(table)) / len(table)))


@model_bug("hunyuan_vl", "https://github.com/vllm-project/vllm/pull/29425")
def image_heights_zeroed(port: Patcher) -> None:
    """The positions of image rows have their height set to 0, where their time should be."""

    def level(right: Any, *args: Any, **others: Any) -> Tensor:
        widths, heights = right(*args, **others)
        return torch.stack([widths, torch.zeros_like(heights)])

    port.wrap(port.model.model, level, "get_vision_position_ids")


@model_bug(GRANITE, "https://github.com/ggml-org/llama.cpp/pull/7481")
def rope_pairs_neighbours(port: Patcher) -> None:
    """The rope pairs neighbouring channels, though q and k are laid out for pairs half a head apart."""

    def neighbours(right: Any, query: Tensor, key: Tensor, *angles: Tensor) -> Any:
        return right(*(torch.cat([heads[..., ::2], heads[..., 1::2]], -1) for heads in (query, key)), *angles)

    port.wrap(port.code, neighbours, "apply_rotary_pos_emb")
