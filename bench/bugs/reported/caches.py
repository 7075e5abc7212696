"""What a cache or a scan keeps from one call or chunk to the next."""

from typing import Any

import torch
from torch import Tensor, nn

from ..patcher import Patcher, is_decode
from ..registry import Place, kernel_bug
from .common import wrap_attention_kernel


@kernel_bug("mamba2", "https://github.com/vllm-project/vllm/pull/22034")
def scan_state_lost_between_chunks(port: Patcher) -> Place:
    """Each chunk of a prefill starts its scan from an empty state."""
    chunk = port.draw.randint(12, 45)

    def forgetful(right: Any, hidden: Tensor, step: Tensor, decay: Tensor, *b_and_c: Tensor, **settings: Any) -> Any:
        chunks = zip(*(rows.split(chunk, 1) for rows in (hidden, step, *b_and_c)), strict=True)
        scans = [right(rows, steps, decay, b, c, **settings) for rows, steps, b, c in chunks]
        return torch.cat([output for output, _ in scans], 1), scans[-1][1]

    port.wrap(port.code, forgetful, "mamba2_chunk_scan")
    return Place(["mixer"], first_row=chunk)


@kernel_bug("lfm2", "https://github.com/ggml-org/llama.cpp/pull/11445")
def conv_state_not_saved(port: Patcher) -> Place:
    """The last tokens are never written to the cache, so each decode step mixes its token with zeros."""

    def from_zeros(right: Any, hidden: Tensor, state: Tensor, *args: Any, **others: Any) -> Any:
        return right(hidden, torch.zeros_like(state), *args, **others)

    port.wrap(port.code, from_zeros, "causal_conv1d_update")
    return Place(["conv.conv"], decode_only=True)


@kernel_bug("mistral", "https://github.com/vllm-project/vllm-metal/pull/144")
def cache_offset_not_restored(port: Patcher) -> Place:
    """A restored cache has its keys but an offset of 0, so decode steps are rotated as if they came first."""

    def from_zero(right: Any, hidden: Tensor, position_ids: Tensor) -> Any:
        return right(hidden, position_ids - port.prompt_rows * is_decode(hidden))

    port.wrap(port.decoder.rotary_emb, from_zero)
    return Place(["self_attn"], decode_only=True)


@kernel_bug("smollm3", "https://github.com/Pushkinist/rMLX/pull/238")
def cache_frozen_after_prefill(port: Patcher) -> Place:
    """The cache grows only in the prefill, so the keys and values of decode steps are silently dropped."""

    def frozen(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **others: Any) -> Any:
        return right(module, query, key[:, :, : port.prompt_rows], value[:, :, : port.prompt_rows], None, **others)

    wrap_attention_kernel(port, frozen)
    return Place(["self_attn"], decode_only=True)


@kernel_bug("qwen3", "https://github.com/GeeeekExplorer/nano-vllm/pull/213")
def chunk_reads_unwritten_keys(port: Patcher) -> Place:
    """Each chunk of a prefill is told that the whole prompt is cached, and so reads slots that nothing has written."""
    chunk = port.draw.randint(12, 45)

    def overlong(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **others: Any) -> Any:
        length, outputs = key.shape[2], []
        end = length - query.shape[2]
        for rows in query.split(chunk, 2):
            count = rows.shape[2]
            end += count
            written = (nn.functional.pad(each[:, :, :end], (0, 0, 0, length - end)) for each in (key, value))
            mask = query.new_full((1, 1, count, length), -torch.inf).triu(length - count + 1)  # aligned at its end
            outputs.append(right(module, rows, *written, mask, **others)[0])
        return torch.cat(outputs, 1), None

    wrap_attention_kernel(port, overlong)
    return Place(["self_attn"])


@kernel_bug("llama", "https://github.com/tenstorrent/tt-metal/issues/54742")
def cache_write_misses_next_head(port: Patcher) -> Place:
    """A core that fills the cache past a head's end stays in that head, so the next head's first slots stay empty."""
    lost = port.draw.randint(4, 40)

    def holed(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **others: Any) -> Any:
        key, value = key.clone(), value.clone()
        key[:, 1:, :lost] = value[:, 1:, :lost] = 0
        return right(module, query, key, value, *args, **others)

    wrap_attention_kernel(port, holed)
    return Place(["self_attn"])


@kernel_bug("qwen3", "https://github.com/microsoft/onnxruntime-genai/pull/2354")
def decode_skips_a_slot(port: Patcher) -> Place:
    """Decode steps count their own token as cached, so they lie one position too far on and read an empty slot."""

    def further(right: Any, hidden: Tensor, position_ids: Tensor) -> Any:
        return right(hidden, position_ids + is_decode(hidden))

    def holed(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
        if is_decode(query):  # the order of the keys doesn't matter
            key, value, mask = *(nn.functional.pad(each, (0, 0, 0, 1)) for each in (key, value)), None
        return right(module, query, key, value, mask, **others)

    port.wrap(port.decoder.rotary_emb, further)
    wrap_attention_kernel(port, holed)
    return Place(["self_attn"], decode_only=True)


@kernel_bug("smollm3", "https://github.com/NVIDIA/TensorRT-LLM/pull/18244")
def value_pages_not_advanced(port: Patcher) -> Place:
    """The decode kernel looks up the values' pages once for two tiles, so every second tile reads the one before."""
    tile = port.draw.randint(8, 32)

    def repeated(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **others: Any) -> Any:
        if is_decode(query):
            slots = torch.arange(value.shape[2])
            value = value[:, :, slots - slots // tile % 2 * tile]
        return right(module, query, key, value, *args, **others)

    wrap_attention_kernel(port, repeated)
    return Place(["self_attn"], decode_only=True)


@kernel_bug("qwen3_5_text", "https://github.com/gittensor-ai-lab/sparkinfer/pull/615")
def decode_reads_state_transposed(port: Patcher) -> Place:
    """The delta rule's prefill kernel stores its state in one order, and the decode kernel reads it in the other."""

    def transposed(right: Any, *args: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
        output, state = right(*args, **others)
        return output, state.mT.contiguous()

    port.wrap(port.code, transposed, "torch_chunk_gated_delta_rule")
    return Place(["linear_attn"], decode_only=True)


@kernel_bug("qwen3_5_text", "https://github.com/vllm-project/tpu-inference/pull/2431")
def state_of_last_request_kept(port: Patcher) -> Place:
    """The delta rule starts a new prompt from the state that the last request left in its slot."""
    order = torch.tensor(port.draw.sample(range(port.prompt_rows), port.prompt_rows))

    def stale(right: Any, *heads: Tensor, g: Tensor, beta: Tensor, **others: Any) -> Any:
        shuffled = (each[:, order] for each in heads)  # stands in for the last request
        _, state = right(*shuffled, g=g[:, order], beta=beta[:, order], **others)
        return right(*heads, g=g, beta=beta, **others | {"initial_state": state})

    port.wrap(port.code, stale, "torch_chunk_gated_delta_rule")
    return Place(["linear_attn"])


@kernel_bug("mamba2", "https://github.com/vllm-project/vllm/pull/55178")
def state_saved_after_padding(port: Patcher) -> Place:
    """The prompt is padded at its end, and Mamba's state is saved after the padding, not after the last token."""
    count, token = port.draw.randint(1, 7), port.draw.randrange(port.config.vocab_size)

    def padded(right: Any, hidden: Tensor, **others: Any) -> Any:
        if is_decode(hidden):
            return right(hidden, **others)
        norm = port.layers[right.__self__.layer_idx].norm
        padding = norm.forward(port.decoder.embeddings.weight[token]).type_as(hidden).expand(1, count, -1)
        return right(torch.cat([hidden, padding], 1), **others)[:, :-count]

    for mixer in port.each(site := "mixer"):
        port.wrap(mixer, padded)
    return Place([site], decode_only=True)


@kernel_bug("llama", "https://github.com/mlx-node/mlx-node/pull/33")
def chunk_offset_counted_twice(port: Patcher) -> Place:
    """Each chunk of a prefill adds its start to a cache offset that holds it already, and is rotated too far."""
    chunk = port.draw.randint(12, 45)

    def doubled(right: Any, hidden: Tensor, position_ids: Tensor) -> Any:
        return right(hidden, position_ids if is_decode(hidden) else position_ids + position_ids // chunk * chunk)

    port.wrap(port.decoder.rotary_emb, doubled)
    return Place(["self_attn"], first_row=chunk)


@kernel_bug("ernie4_5", "https://github.com/pytorch/executorch/pull/21749")
def chunk_mask_aligned_at_start(port: Patcher) -> Place:
    """Each chunk's causal mask starts at the cache's first key, so later chunks see only the start of the prompt."""
    rows, chunk = torch.arange(port.prompt_rows), port.draw.randint(12, 45)
    unseen = rows > rows[:, None] % chunk

    def from_start(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
        if not is_decode(query):
            mask = query.new_zeros(1, 1, *unseen.shape).masked_fill(unseen, -torch.inf)
        return right(module, query, key, value, mask, **others)

    wrap_attention_kernel(port, from_start)
    return Place(["self_attn"], first_row=chunk)


@kernel_bug("mistral", "https://github.com/flashinfer-ai/flashinfer/issues/4979")
def prefill_ignores_cache_scales(port: Patcher) -> Place:
    """Keys and values are stored divided by their FP8 scales, and the prefill kernel never multiplies them back."""
    scales = [(port.draw.uniform(0.15, 0.7), port.draw.uniform(0.15, 0.7)) for _ in port.layers]

    def unscaled(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **others: Any) -> Any:
        key_scale, value_scale = (1, 1) if is_decode(query) else scales[module.layer_idx]
        return right(module, query, key / key_scale, value / value_scale, *args, **others)

    wrap_attention_kernel(port, unscaled)
    return Place(["self_attn"])


@kernel_bug("deepseek_v2", "https://github.com/sgl-project/sglang/pull/18396")
def decode_scales_unquantised_keys(port: Patcher) -> Place:
    """The decode kernel multiplies its scores by the checkpoint's FP8 key scale, though the cache isn't quantised."""
    scales = [port.draw.uniform(0.03, 0.15) for _ in port.layers]

    def scaled(right: Any, module: Any, query: Tensor, *args: Any, **others: Any) -> Any:
        return right(module, query * scales[module.layer_idx] if is_decode(query) else query, *args, **others)

    wrap_attention_kernel(port, scaled)
    return Place(["self_attn"], decode_only=True)
