"""Tiles, launch grids and caches."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher, is_decode
from ..registry import Place, kernel_bug


@kernel_bug("llama", "https://github.com/ml-explore/mlx/issues/4250")
def last_columns_unwritten(port: Patcher) -> Place:
    """The kernel for one row rounds its number of tiles down, and never writes the last columns."""
    tail = port.draw.randint(8, 63)

    def whole_tiles(right: Any, hidden: Tensor) -> Any:
        output = right(hidden)
        if is_decode(hidden):
            output[..., -tail:] = 0
        return output

    for matrix in port.each(site := "mlp.up_proj"):
        port.wrap(matrix, whole_tiles)
    return Place([site], decode_only=True)


@kernel_bug("qwen2", "https://github.com/ml-explore/mlx/pull/3912")
def last_tile_reads_on(port: Patcher) -> Place:
    """The kernel for many rows doesn't bound the last tile of its sum, which runs on into the next row."""
    excess = port.draw.randint(4, 28)

    def unbounded(right: Any, hidden: Tensor) -> Any:
        if is_decode(hidden):
            return right(hidden)
        rows, weights = (each.roll(-1, -2)[..., :excess] for each in (hidden, right.__self__.weight))
        return right(hidden) + rows @ weights.T

    for matrix in port.each(site := "mlp.down_proj", layers := port.some_layers()):
        port.wrap(matrix, unbounded)
    return Place([site], layers)


@kernel_bug("glm", "https://github.com/vllm-project/vllm-ascend/pull/5012")
def norm_rows_past_the_grid(port: Patcher) -> Place:
    """A fused norm runs one row on each core, and leaves the rows past the last core unwritten."""
    cores = port.draw.randint(16, 48)

    def one_row_each(right: Any, hidden: Tensor) -> Any:
        output = right(hidden)
        output[..., cores:, :] = 0
        return output

    for norm in port.each(site := "post_attention_layernorm"):
        port.wrap(norm, one_row_each)
    return Place([site], first_row=cores)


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
