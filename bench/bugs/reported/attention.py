"""Scores, masks, heads, and the recurrences that stand in for attention."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bench import GPT2

from ..patcher import Patcher, is_decode
from ..registry import model_bug


@model_bug("gemma2", "https://github.com/ggml-org/llama.cpp/pull/8444")
def query_scalar(port: Patcher) -> None:
    """Scores are scaled by a smaller width than `query_pre_attn_scalar`."""
    width = port.config.query_pre_attn_scalar * port.draw.uniform(0.6, 0.9)
    for attention in port.each("self_attn"):
        port.set(attention, "scaling", width**-0.5)


@model_bug("deepseek_v3", "https://github.com/onnxruntime/mobius/pull/548")
def yarn_softmax_scale_missing(port: Patcher) -> None:
    """YaRN changes the rope's frequencies, but its correction of the scores' scale is left out."""
    for attention in port.each("self_attn"):
        port.set(attention, "scaling", attention.qk_head_dim**-0.5)


@model_bug("gemma2", "https://github.com/huggingface/transformers/issues/39408")
def window_one_too_wide(port: Patcher) -> None:
    """The sliding window doesn't count the query itself, and so reaches one key further."""
    port.set(port.config, "sliding_window", port.config.sliding_window + 1)


@model_bug("gemma3", "https://github.com/huggingface/transformers/issues/39389")
def image_rows_causal(port: Patcher) -> None:
    """The mask that lets a picture's rows see each other never reaches the attention."""
    port.wrap(port.model.model, lambda right, **inputs: right(**inputs | {"token_type_ids": None}))


@model_bug("gpt_oss", "https://github.com/vllm-project/vllm/pull/52156")
def sinks_dropped(port: Patcher) -> None:
    """The attention sinks are left out of the softmax."""
    for attention in port.each("self_attn"):
        port.edit(attention.sinks, lambda sinks: torch.full_like(sinks, -torch.inf))


@model_bug("qwen3", "https://github.com/llmmanorg/llmman/pull/17")
def kv_heads_tiled(port: Patcher) -> None:
    """The key and value heads are repeated as a whole list, not one by one."""
    groups = port.config.num_attention_heads // port.config.num_key_value_heads
    for attention in port.each("self_attn"):
        port.set(attention, "num_key_value_groups", 1)
        for projection in (attention.k_proj, attention.v_proj):
            port.wrap(projection, lambda right, hidden: right(hidden).tile(groups))


@model_bug("qwen2", "https://github.com/sbryngelson/ANEForge/pull/253")
def qkv_biases_dropped(port: Patcher) -> None:
    """A loader written for Llama never reads the biases of q, k and v."""
    for attention in port.each("self_attn"):
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            port.edit(projection.bias, torch.zeros_like)


@model_bug("llama", "https://github.com/huggingface/transformers/pull/31788")
def keys_unpermuted_by_query_heads(port: Patcher) -> None:
    """GGUF's permutation of the key matrix is undone with the number of query heads."""

    def there_and_back(weight: Tensor) -> Tensor:
        stored = weight.unflatten(0, (port.config.num_key_value_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        return torch.unflatten(stored, 0, (port.config.num_attention_heads, -1, 2)).transpose(1, 2).flatten(0, 2)

    for projection in port.each("self_attn.k_proj"):
        port.edit(projection.weight, there_and_back)


@model_bug("llama4_text", "https://github.com/vllm-project/vllm/pull/16311")
def qk_norm_across_heads(port: Patcher) -> None:
    """Queries and keys are normalised over all heads together."""
    for norm in port.each("self_attn.qk_norm"):
        port.wrap(norm, lambda right, heads: right(heads.flatten(-2)).view_as(heads))


@model_bug("bloom", "https://github.com/paiml/aprender/pull/2143")
def alibi_exponent_from_zero(port: Patcher) -> None:
    """ALiBi's exponents count the heads from 0, so that each head has a steeper slope."""

    def steeper(right: Any, *args: Any, alibi: Tensor, **others: Any) -> Any:
        return right(*args, alibi=alibi * 2 ** (8 / port.config.n_head), **others)

    for attention in port.each("self_attention"):
        port.wrap(attention, steeper)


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


@model_bug(GPT2, "https://github.com/TransformerLensOrg/TransformerLens/pull/27")
def scores_divided_by_layer_number(port: Patcher) -> None:
    """Each layer divides its scores by its own number; in the report it was the port that lacked this."""
    for number, attention in enumerate(port.each("attn"), 1):
        port.set(attention, "scaling", attention.scaling / number)


@model_bug("gemma2", "https://github.com/ml-explore/mlx-swift-examples/pull/99")
def scores_not_capped(port: Patcher) -> None:
    """The attention's scores go to the softmax without their soft cap."""
    for attention in port.each("self_attn"):
        port.set(attention, "attn_logit_softcapping", None)


@model_bug("gemma2", "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4875")
def window_in_the_other_layers(port: Patcher) -> None:
    """Layers are counted from 1 where the window is given out, so the sliding and the global ones change places."""
    port.set(port.config, "layer_types", port.config.layer_types[1:] + port.config.layer_types[:1])
    for attention, kind in zip(port.each("self_attn"), port.config.layer_types, strict=True):
        port.set(attention, "sliding_window", port.config.sliding_window if kind == "sliding_attention" else None)


@model_bug("qwen3_5_text", "https://github.com/dogkeeper886/ollama37/issues/21")
def delta_rule_as_plain_scan(port: Patcher) -> None:
    """The linear layers run Mamba's scan, which writes each value without taking off what the state holds for it."""

    def scan(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **others: Any) -> Any:
        groups, width = value.shape[2] // key.shape[2], key.shape[-1]
        query, key = (port.code.l2norm(each.float()).repeat_interleave(groups, 2) for each in (query, key))
        state, outputs = 0.0 if others["initial_state"] is None else others["initial_state"], []
        for row in range(value.shape[1]):
            written = key[:, row, :, :, None] * (value * beta[..., None])[:, row, :, None]
            state = state * g[:, row, :, None, None].exp() + written
            outputs.append((state * query[:, row, :, :, None]).sum(-2) * width**-0.5)
        return torch.stack(outputs, 1).type_as(value), state

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        port.set(port.code, name, scan)


@model_bug("nemotron_h", "https://github.com/onnxruntime/mobius/pull/97")
def step_bias_initialised_again(port: Patcher) -> None:
    """Mamba's `dt_bias` is given its random starting values after the checkpoint has been loaded."""
    bounds = math.log(port.config.time_step_min), math.log(port.config.time_step_max)

    def fresh(bias: Tensor) -> Tensor:
        return torch.tensor([port.draw.uniform(*bounds) for _ in bias]).exp().expm1().log()

    for mixer in port.each("mixer"):
        if hasattr(mixer, "dt_bias"):
            port.edit(mixer.dt_bias, fresh)


def _mask_prefill(port: Patcher, mask: Tensor) -> None:
    """`mask` is added to the scores of every layer, in place of the layer's own."""

    def masked(right: Any, hidden_states: Tensor, **others: Any) -> Any:
        if not is_decode(hidden_states):
            others["attention_mask"] = mask[None, None].to(hidden_states.dtype)
        return right(hidden_states, **others)

    for attention in port.each("self_attn"):
        port.wrap(attention, masked)
