"""Tiles, reductions, strides, merges and routing kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from bench import GPT2

from ..patcher import Patcher, is_decode
from ..registry import Place, kernel_bug
from ..reported.common import MLP_MATRICES, wrap_attention_kernel

_GPTQ_GROUP = 32
_WAVE = 64


@kernel_bug(GPT2, "https://github.com/Dao-AILab/flash-attention/issues/2789")
def last_tile_stored_into_next_row(port: Patcher) -> Place:
    """A matrix kernel stores its last tile unmasked, so each row's first columns land on those of the next row."""
    excess = port.draw.randint(8, 120)

    def unmasked(right: Any, hidden: Tensor) -> Any:
        output = right(hidden)
        output[..., 1:, :excess] = output[..., :-1, :excess].clone()  # the spare lanes wrap round to column 0
        return output

    for matrix in port.each(site := "mlp.c_fc"):
        port.wrap(matrix, unmasked)
    return Place([site], first_row=1)


@kernel_bug("cohere2", "https://github.com/linkedin/Liger-Kernel/pull/519")
def spare_lanes_in_variance(port: Patcher) -> Place:
    """The layer norm's kernel takes the mean from its spare lanes too, and counts them into the variance."""
    spare = port.draw.uniform(0.15, 0.9)  # as a share of the width

    def unmasked(right: Any, hidden: Tensor) -> Any:
        norm = right.__self__
        variance, mean = torch.var_mean(hidden.float(), -1, correction=0, keepdim=True)
        normalised = (hidden - mean) * torch.rsqrt(variance + spare * mean.square() + norm.variance_epsilon)
        return (normalised * norm.weight).type_as(hidden)

    for norm in port.each(site := "input_layernorm"):
        port.wrap(norm, unmasked)
    return Place([site])


@kernel_bug("qwen3", "https://github.com/GeeeekExplorer/nano-vllm/issues/170")
def first_norm_overwrites_residual(port: Patcher) -> Place:
    """The first layer's norm works in place, so the residual is the norm's output and not its input."""
    layer = port.layers[0]
    port.wrap(layer, lambda right, hidden, *args, **others: right(hidden.clone(), *args, **others))  # spares `embed`
    port.wrap(layer.input_layernorm, lambda right, hidden: hidden.copy_(right(hidden)))
    return Place(["input_layernorm"], [0])


@kernel_bug("qwen3_5_text", "https://github.com/vllm-project/vllm/pull/39705")
def tile_takes_first_group_scale(port: Patcher) -> Place:
    """A tile of the 4-bit kernel spans several groups of weights, and uses the first group's scale for them all."""
    groups_per_tile = 2 ** port.draw.randint(1, 2)

    def rescaled(weight: Tensor) -> Tensor:
        groups = weight.unflatten(-1, (-1, groups_per_tile, _GPTQ_GROUP))
        scales = groups.abs().amax(-1, keepdim=True)
        return torch.flatten(groups / scales * scales[..., :1, :], -3)

    for site in MLP_MATRICES:
        for matrix in port.each(site):
            port.edit(matrix.weight, rescaled)
    return Place(MLP_MATRICES)


@kernel_bug("mistral", "https://github.com/huggingface/candle/pull/3703")
def attention_ignores_row_stride(port: Patcher) -> Place:
    """The attention kernel takes a head's rows to lie end to end, though a prompt's are stored token by token."""

    def misread(heads: Tensor) -> Tensor:
        stored = heads.transpose(1, 2).flatten(1, 2)
        return stored[:, torch.arange(heads.shape[1])[:, None] + torch.arange(heads.shape[2])]

    def packed(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **others: Any) -> Any:
        if not is_decode(query):  # a decode step reads the cache, which is contiguous
            query, key, value = map(misread, (query, key, value))
        return right(module, query, key, value, *args, **others)

    wrap_attention_kernel(port, packed)
    return Place(["self_attn"], first_row=1)


@kernel_bug("qwen2_moe", "https://github.com/kekzl/imp/pull/2056")
def top_k_misses_last_experts(port: Patcher) -> Place:
    """The top-k kernel has a thread for each expert and too few threads, so the last experts are never chosen."""
    count = port.config.num_experts
    threads = port.draw.randint(count // 2, count - 1)

    def capped(right: Any, hidden: Tensor) -> Any:
        logits, weights, _ = right(hidden)
        best, chosen = logits.float().softmax(-1)[:, :threads].topk(weights.shape[-1])
        return logits, best.type_as(weights), chosen

    for router in port.each(site := "mlp.gate"):
        port.wrap(router, capped)
    return Place([site], experts=list(range(threads, count)))


@kernel_bug("minimax_m2", "https://github.com/MetaX-MACA/vLLM-metax/issues/270")
def sigmoid_kernel_weighs_by_softmax(port: Patcher) -> Place:
    """The sigmoid router's kernel chooses the right experts, but takes their weights from its softmax branch."""

    def by_softmax(right: Any, *args: Tensor) -> Any:
        logits, _, chosen = right(*args)
        return logits, logits.float().gather(1, chosen).softmax(-1), chosen

    for router in port.each(site := "mlp.gate"):
        port.wrap(router, by_softmax)
    return Place([site])


@kernel_bug("deepseek_v3", "https://github.com/sgl-project/sglang/issues/40903")
def attention_merged_in_wrong_base(port: Patcher) -> Place:
    """Attention over a cached prefix and over the new rows is merged by base-2 log-sums that are read as natural."""
    prefix = port.draw.randint(12, 45)

    def merged(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
        if not is_decode(query):
            causal = torch.full((port.prompt_rows, port.prompt_rows), -torch.inf).triu(1)
            scores = query.float() @ key.float().mT * module.scaling + causal
            sums = [part.logsumexp(-1, keepdim=True).expand_as(part) for part in scores.tensor_split([prefix], -1)]
            excess = torch.cat(sums, -1) * (math.log2(math.e) - 1)
            mask = (causal + excess - excess[..., :1]).type_as(query)
        return right(module, query, key, value, mask, **others)

    wrap_attention_kernel(port, merged)
    return Place(["self_attn"], first_row=prefix)


@kernel_bug("ernie4_5", "https://github.com/Luce-Org/lucebox/pull/500")
def norm_sums_half_of_each_wave(port: Patcher) -> Place:
    """The norm's kernel assumes waves of 32 lanes where they have 64, and leaves the upper lanes out of its sum."""
    sites = ["input_layernorm", "post_attention_layernorm"]

    def lower_lanes(right: Any, hidden: Tensor) -> Any:
        norm, summed = right.__self__, torch.arange(hidden.shape[-1]) % _WAVE < _WAVE // 2
        variance = (hidden.float().square() * summed).mean(-1, keepdim=True)
        return norm.weight * (hidden * torch.rsqrt(variance + norm.variance_epsilon)).type_as(hidden)

    for site in sites:
        for norm in port.each(site):
            port.wrap(norm, lower_lanes)
    return Place(sites)


@kernel_bug("glm4_moe", "https://github.com/vllm-project/vllm/pull/43676")
def fused_rope_reads_past_table_row(port: Patcher) -> Place:
    """A fused kernel turns whole heads with a table made for half heads, and reads its sines from the next row."""

    def overlong(right: Any, hidden: Tensor, position_ids: Tensor) -> Any:
        def table_row(positions: Tensor) -> Tensor:
            return torch.cat([each.chunk(2, -1)[0] for each in right(hidden, positions)], -1)

        return table_row(position_ids).tile(2), table_row(position_ids + 1).tile(2)

    port.wrap(port.decoder.rotary_emb, overlong)
    return Place(["self_attn"], first_row=1)  # row 0 has one key, so its score doesn't matter
