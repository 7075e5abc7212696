"""Rings, chunked prefills, decode steps, and caches that move between servers."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher, is_decode
from ..registry import Place, kernel_bug
from ..reported.common import wrap_attention_kernel


@kernel_bug("gemma2", "https://github.com/Lightning-AI/litgpt/issues/2182")
def prefill_overwrites_its_ring(port: Patcher) -> Place:
    """A prompt longer than the window overwrites its ring before it is read, so every row sees the last keys."""
    layers, window, last = _layers_of(port, "sliding_attention"), port.config.sliding_window, port.prompt_rows - 1
    held = last - (last - torch.arange(window)) % window

    def ringed(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
        if module.layer_idx in layers and not is_decode(query):
            key, value = key[:, :, held], value[:, :, held]
            mask = query.new_full((1, 1, port.prompt_rows, window), -torch.inf).triu(1)
        return right(module, query, key, value, mask, **others)

    wrap_attention_kernel(port, ringed)
    return Place(["self_attn"], layers)


@kernel_bug("gemma4", "https://github.com/pytorch/executorch/pull/20346")
def chunk_evicts_its_own_window(port: Patcher) -> Place:
    """Each chunk of a prefill fills the whole ring, so its first rows lose the keys of the chunk before."""
    layers, ring = _layers_of(port, "sliding_attention"), 2 * port.config.sliding_window
    sliding, rows = port.each("self_attn", layers), torch.arange(port.prompt_rows)
    chunk_ends = ((rows // ring + 1) * ring).clamp(max=port.prompt_rows)
    evicted = rows < chunk_ends[:, None] - ring

    def shortened(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
        if module in sliding and not is_decode(query):  # the tower calls this kernel too
            mask = mask.masked_fill(evicted, -torch.inf if mask.is_floating_point() else False)
        return right(module, query, key, value, mask, **others)

    wrap_attention_kernel(port, shortened)
    return Place(["self_attn"], layers, first_row=ring)


@kernel_bug("nemotron_h", "https://github.com/huggingface/transformers/pull/46741")
def later_chunks_take_one_step(port: Patcher) -> Place:
    """Once Mamba has a state, a whole chunk goes down the path for one token, and its first row stands for all."""
    layers, chunk = _layers_of(port, "linear_attention"), port.draw.randint(12, 45)

    def stepped(right: Any, hidden: Tensor, **others: Any) -> Any:
        first, *later = hidden.split(chunk, 1)
        outputs = [right(first, **others), *(right(rows[:, :1], **others).expand_as(rows) for rows in later)]
        return torch.cat(outputs, 1)

    for mixer in port.each(site := "mixer", layers):
        port.wrap(mixer, stepped)
    return Place([site], layers, first_row=chunk + 1)


@kernel_bug("qwen3_5_text", "https://github.com/sgl-project/sglang/pull/22060")
def conv_state_gathered_rank_by_rank(port: Patcher) -> Place:
    """The decode server joins the prefill ranks' convolution states end to end, not their q, k and v apart."""
    config = port.config
    ranks = config.linear_num_key_heads
    keys, values = ranks * config.linear_key_head_dim, config.linear_num_value_heads * config.linear_value_head_dim
    parts = torch.arange(2 * keys + values).split([keys, keys, values])
    order = torch.cat([part.view(ranks, -1) for part in parts], 1).flatten()
    received: set[int] = set()

    def joined(right: Any, hidden: Tensor, state: Tensor, weight: Tensor, *args: Any, **others: Any) -> Any:
        if weight.data_ptr() not in received:  # this layer's first decode step
            received.add(weight.data_ptr())
            state.copy_(state[:, order])
        return right(hidden, state, weight, *args, **others)

    port.wrap(port.code, joined, "causal_conv1d_update")
    return Place(["linear_attn.conv1d"], decode_only=True)


@kernel_bug("mamba2", "https://github.com/vllm-project/vllm/pull/56196")
def short_chunk_state_in_wrong_block(port: Patcher) -> Place:
    """A very short chunk saves its convolution state in the prefix's block, so the next chunk starts from zeros."""
    end = port.draw.randint(12, 42) + port.draw.randint(1, port.config.conv_kernel - 2)  # the prefix, then the chunk

    def restarted(right: Any, hidden: Tensor, *args: Any, **others: Any) -> Any:
        return torch.cat([right(rows, *args, **others) for rows in hidden.tensor_split([end], -1)], -1)

    port.wrap(port.code, restarted, "causal_conv1d_fn")
    return Place(["mixer.conv1d"], first_row=end)


@kernel_bug("qwen3_moe", "https://github.com/vllm-project/vllm/pull/52516")
def only_first_head_transferred(port: Patcher) -> Place:
    """The decode server fetches the prompt's cache from rank 0 alone, so the other heads' slots stay empty."""

    def partial(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **others: Any) -> Any:
        if is_decode(query):
            key, value = key.clone(), value.clone()
            key[:, 1:, : port.prompt_rows] = value[:, 1:, : port.prompt_rows] = 0
        return right(module, query, key, value, *args, **others)

    wrap_attention_kernel(port, partial)
    return Place(["self_attn"], decode_only=True)


@kernel_bug("bloom", "https://github.com/keras-team/keras-hub/pull/2862")
def alibi_not_over_the_cache(port: Patcher) -> Place:
    """ALiBi's bias is built over the new rows and not over the cache, so decode steps get none."""

    def unbiased(right: Any, hidden: Tensor, *args: Any, alibi: Tensor, **others: Any) -> Any:
        return right(hidden, *args, alibi=alibi * (not is_decode(hidden)), **others)

    for attention in port.each(site := "self_attention"):
        port.wrap(attention, unbiased)
    return Place([site], decode_only=True)


@kernel_bug("phi3", "https://github.com/openvinotoolkit/openvino/pull/37017")
def decode_sees_first_key_only(port: Patcher) -> Place:
    """The causal kernel doesn't count the cached rows, so a decode step sees only the first key."""

    def top_left(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
        if is_decode(query):
            key, value, mask = key[:, :, :1], value[:, :, :1], None
        return right(module, query, key, value, mask, **others)

    wrap_attention_kernel(port, top_left)
    return Place(["self_attn"], decode_only=True)


def _layers_of(port: Patcher, kind: str) -> list[int]:
    return [index for index, each in enumerate(port.config.layer_types) if each == kind]
