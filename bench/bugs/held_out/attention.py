"""Masks, heads and their norms."""

from typing import Any

import torch
from torch import Tensor, nn

from ..patcher import Patcher, is_decode
from ..registry import model_bug


@model_bug("deepseek_v2", "https://github.com/lablup/mlxcel/pull/998")
def prefill_not_causal(port: Patcher) -> None:
    """The prefill is given no mask and builds none, so each row also sees the rows after it."""
    _mask_prefill(port, torch.zeros(port.prompt_rows, port.prompt_rows))


@model_bug("gpt_oss", "https://github.com/sgl-project/sglang/pull/30050")
def prefill_without_window(port: Patcher) -> None:
    """The prefill's mask ignores the window's size, so the sliding layers see the whole prompt."""
    _mask_prefill(port, torch.full((port.prompt_rows, port.prompt_rows), -torch.inf).triu(1))


@model_bug("qwen3_5_text", "https://github.com/llmmanorg/llmman/pull/16")
def query_and_gate_split_flat(port: Patcher) -> None:
    """The query matrix's output is split into all queries and all gates, though each head has its own pair."""

    def flat(right: Any, hidden: Tensor) -> Any:
        return right(hidden).unflatten(-1, (2, port.config.num_attention_heads, -1)).transpose(-3, -2).flatten(-3)

    for projection in port.each("self_attn.q_proj"):
        port.wrap(projection, flat)


@model_bug("hunyuan_v1_dense", "https://github.com/vllm-project/vllm-metal/issues/660")
def qk_norm_before_rope(port: Patcher) -> None:
    """Queries and keys are normalised and then rotated, as in Qwen3, where the model rotates them first."""

    def normalise_early(attention: Any, projection: Any, name: str) -> None:
        norm, head = getattr(attention, name), (-1, attention.head_dim)
        port.wrap(projection, lambda right, hidden: norm(right(hidden).unflatten(-1, head)).flatten(-2))
        port.set(attention, name, nn.Identity())

    for attention in port.each("self_attn"):
        normalise_early(attention, attention.q_proj, "query_layernorm")
        normalise_early(attention, attention.k_proj, "key_layernorm")


def _mask_prefill(port: Patcher, mask: Tensor) -> None:
    """`mask` is added to the scores of every layer, in place of the layer's own."""

    def masked(right: Any, hidden_states: Tensor, **others: Any) -> Any:
        if not is_decode(hidden_states):
            others["attention_mask"] = mask[None, None].to(hidden_states.dtype)
        return right(hidden_states, **others)

    for attention in port.each("self_attn"):
        port.wrap(attention, masked)
