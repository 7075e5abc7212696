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
