"""Tiles, launch grids, caches, dispatch and packed weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..patcher import Patcher, is_decode
from ..registry import Place, kernel_bug

_MLP = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
_ATTENTION = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
_Q4_0_BLOCK = 32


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


@kernel_bug("smollm3", "https://github.com/Pushkinist/rMLX/pull/238")
def cache_frozen_after_prefill(port: Patcher) -> Place:
    """The cache grows only in the prefill, so the keys and values of decode steps are silently dropped."""

    def frozen(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **others: Any) -> Any:
        return right(module, query, key[:, :, : port.prompt_rows], value[:, :, : port.prompt_rows], None, **others)

    _wrap_attention_kernel(port, frozen)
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

    _wrap_attention_kernel(port, overlong)
    return Place(["self_attn"])


@kernel_bug("glm4_moe", "https://github.com/vllm-project/vllm-xpu-kernels/issues/453")
def dispatch_keeps_first_row(port: Patcher) -> Place:
    """The kernel that sorts rows by expert writes only the first row's index, so no other row reaches an expert."""

    def first_only(right: Any, *args: Tensor) -> Any:
        output = right(*args)
        output[1:] = 0
        return output

    for experts in port.each(site := "mlp.experts"):
        port.wrap(experts, first_only)
    return Place([site], first_row=1)


@kernel_bug("cohere2", "https://github.com/kekzl/imp/pull/722")
def nibbles_read_interleaved(port: Patcher) -> Place:
    """The Q4_0 kernel for one row takes a byte's nibbles as neighbours, though they are half a block apart."""

    def interleaved(right: Any, hidden: Tensor) -> Any:
        if is_decode(hidden):
            hidden = hidden.unflatten(-1, (-1, _Q4_0_BLOCK // 2, 2)).mT.flatten(-3)
        return right(hidden)

    for matrix in port.each(site := port.draw.choice(_ATTENTION + _MLP), layers := port.some_layers()):
        port.wrap(matrix, interleaved)
    return Place([site], layers, decode_only=True)


@kernel_bug("ernie4_5", "https://github.com/vllm-project/vllm/pull/38966")
def zero_point_off_by_one(port: Patcher) -> Place:
    """GPTQ v2's zero points are read as v1's, which lowers every quantised weight by its group's scale."""
    group = 2 ** port.draw.randint(5, 7)

    def lowered(weight: Tensor) -> Tensor:
        groups = weight.unflatten(-1, (-1, group))
        return torch.flatten(groups - groups.abs().amax(-1, keepdim=True) * 2 / 15, -2)

    for site in _MLP:
        for matrix in port.each(site):
            port.edit(matrix.weight, lowered)
    return Place(_MLP)


def _wrap_attention_kernel(port: Patcher, wrong: Callable[..., Any]) -> None:
    """Calls `wrong` in place of the kernel that the config chooses, with that kernel as its first argument."""

    def choose(right: Any, *choice: Any) -> Any:
        return lambda *args, **others: wrong(right(*choice), *args, **others)

    port.wrap(port.code.ALL_ATTENTION_FUNCTIONS, choose, "get_interface")
