"""Ropes."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("gpt_oss", "https://github.com/vllm-project/vllm/pull/28244")
def yarn_range_rounded(port: Patcher) -> None:
    """The ends of YaRN's ramp are rounded to whole channels, though the config sets `truncate` to false."""
    port.set(port.config, "rope_parameters", port.config.rope_parameters | {"truncate": True})
    port.edit(port.decoder.rotary_emb.inv_freq, lambda _: ROPE_INIT_FUNCTIONS["yarn"](port.config)[0])


@model_bug("ministral3", "https://github.com/paiml/aprender/pull/2161")
def yarn_on_ntk_base(port: Patcher) -> None:
    """YaRN starts from frequencies whose base has been raised as in NTK scaling, not from the model's own."""
    table, factor = port.decoder.rotary_emb.inv_freq, port.config.rope_parameters["factor"]
    port.edit(table, lambda frequencies: frequencies / factor ** torch.linspace(0, 1, len(table)))


@model_bug("deepseek_v3", "https://github.com/apache/tvm/pull/18576")
def yarn_factor_inside_power(port: Patcher) -> None:
    """YaRN's interpolated frequencies multiply the base by the factor, where they should be divided by it."""
    rope, table = port.config.rope_parameters, port.decoder.rotary_emb.inv_freq
    exponents = -torch.arange(len(table)) / len(table)
    plain, stretched = rope["rope_theta"] ** exponents, (rope["rope_theta"] * rope["factor"]) ** exponents
    ramp = (1 - table / plain) / (1 - 1 / rope["factor"])
    port.edit(table, lambda _: torch.lerp(plain, stretched, ramp))


@model_bug("phi3", "https://github.com/pytorch/executorch/pull/19235")
def longrope_as_plain_rope(port: Patcher) -> None:
    """LongRoPE is run as a plain rope, without its scale of the cosines and sines or its short factors."""
    rope, factors = port.decoder.rotary_emb, torch.tensor(port.config.rope_parameters["short_factor"])
    port.set(rope, "attention_scaling", 1.0)
    for table in (rope.inv_freq, rope.original_inv_freq):
        port.edit(table, lambda frequencies: frequencies * factors)


@model_bug("phi", "https://github.com/huggingface/text-generation-inference/pull/1442")
def rope_width_from_head_count(port: Patcher) -> None:
    """The slice of each head that the rope turns is as wide as the number of heads, not as the rotary width."""
    width = port.config.num_attention_heads
    port.edit(port.decoder.rotary_emb.inv_freq, lambda frequencies: frequencies[: width // 2].clone())
    for attention in port.each("self_attn"):
        port.set(attention, "rotary_ndims", width)


@model_bug("qwen2", "https://github.com/lablup/mlxcel/issues/1688")
def rope_counts_heads(port: Patcher) -> None:
    """The rope runs before heads and rows are transposed, so it takes a head's index for the position."""
    heads = torch.arange(port.config.num_attention_heads)

    def by_head(right: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            right(each, each, cos[:, : each.shape[1]], sin[:, : each.shape[1]], unsqueeze_dim=2)[0]
            for each in (query, key)
        )

    port.wrap(port.decoder.rotary_emb, lambda right, hidden, position_ids: right(hidden, position_ids[:, :1] + heads))
    port.wrap(port.code, by_head, "apply_rotary_pos_emb")
