"""Scores, masks and heads."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("qwen3_moe", "https://github.com/paiml/aprender/pull/1228")
def qk_norm_skipped(port: Patcher) -> None:
    """The code for the model with experts lacks the norms of queries and keys, which the dense model's code has."""
    for norm in port.each("self_attn.q_norm") + port.each("self_attn.k_norm"):
        port.set(norm, "forward", lambda heads: heads)


@model_bug("cohere2", "https://github.com/ROCm/ATOM/pull/1908")
def global_layers_inherit_window(port: Patcher) -> None:
    """The global layers are given no window of their own, and so fall back on that of the sliding layers."""

    def windowed(right: Any, hidden_states: Tensor, cache: Any, **others: Any) -> Any:
        past = cache.get_seq_length(right.__self__.layer_idx)
        keys = torch.arange(past + hidden_states.shape[1])
        distances = keys[past:, None] - keys
        unseen = (distances < 0) | (distances >= port.config.sliding_window)
        mask = hidden_states.new_zeros(1, 1, *unseen.shape).masked_fill(unseen, -torch.inf)
        return right(hidden_states, cache=cache, **others | {"attention_mask": mask})

    for attention in port.each("self_attn"):
        if attention.sliding_window is None:
            port.wrap(attention, windowed)


@model_bug("qwen3_5_text", "https://github.com/ohdearquant/lattice/pull/427")
def delta_gates_by_key_head(port: Patcher) -> None:
    """The delta rule's decay and write strength are looked up by key head, though each value head has its own."""
    values, keys = port.config.linear_num_value_heads, port.config.linear_num_key_heads
    key_heads = torch.arange(values) // (values // keys)
    for mixer in port.each("linear_attn"):
        for weight in (mixer.A_log, mixer.dt_bias, mixer.in_proj_a.weight, mixer.in_proj_b.weight):
            port.edit(weight, lambda heads: heads[key_heads])
