"""Tiles, launch grids, strides, softmaxes, dispatch and packed weights."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher, is_decode
from ..registry import Place, kernel_bug
from .common import ATTENTION_MATRICES, MLP_MATRICES, wrap_attention_kernel

_Q4_0_BLOCK = 32
_NVFP4_RANGE = 448 * 6  # the largest block scale times the largest value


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

    for matrix in port.each(site := port.draw.choice(ATTENTION_MATRICES + MLP_MATRICES), layers := port.some_layers()):
        port.wrap(matrix, interleaved)
    return Place([site], layers, decode_only=True)


@kernel_bug("ernie4_5", "https://github.com/vllm-project/vllm/pull/38966")
def zero_point_off_by_one(port: Patcher) -> Place:
    """GPTQ v2's zero points are read as v1's, which lowers every quantised weight by its group's scale."""
    group = 2 ** port.draw.randint(5, 7)

    def lowered(weight: Tensor) -> Tensor:
        groups = weight.unflatten(-1, (-1, group))
        return torch.flatten(groups - groups.abs().amax(-1, keepdim=True) * 2 / 15, -2)

    for site in MLP_MATRICES:
        for matrix in port.each(site):
            port.edit(matrix.weight, lowered)
    return Place(MLP_MATRICES)


@kernel_bug("qwen2", "https://github.com/paiml/aprender/issues/2753")
def online_softmax_never_rescaled(port: Patcher) -> Place:
    """The decode kernel's running softmax never shrinks what it has summed when it meets a greater score."""

    def stale(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
        if is_decode(query):
            scores = query @ key.repeat_interleave(module.num_key_value_groups, 1).mT * module.scaling
            mask = -scores.cummax(-1).values
        return right(module, query, key, value, mask, **others)

    wrap_attention_kernel(port, stale)
    return Place(["self_attn"], decode_only=True)


@kernel_bug("gpt_oss", "https://github.com/ROCm/rocm-libraries/issues/12227")
def sink_counted_by_two_splits(port: Patcher) -> Place:
    """Where the window masks a decode step's first split of keys, both that split and the next count the sink."""
    layers = [index for index, kind in enumerate(port.config.layer_types) if kind == "sliding_attention"]

    def twice(right: Any, module: Any, query: Tensor, *args: Any, **others: Any) -> Any:
        output, weights = right(module, query, *args, **others)
        if is_decode(query) and module.layer_idx in layers:
            sink_share = 1 - weights.float().sum(-1, keepdim=True).transpose(1, 2)
            output = (output / (1 + sink_share)).type_as(output)
        return output, weights

    wrap_attention_kernel(port, twice)
    return Place(["self_attn"], layers, decode_only=True)


@kernel_bug("phi3", "https://github.com/huggingface/kernels-community/issues/106")
def activation_ignores_row_stride(port: Patcher) -> Place:
    """The activation's kernel reads the gate's half of a fused output as if its rows lay end to end."""

    def contiguous(right: Any, gate: Tensor) -> Any:
        return right(gate.as_strided((gate.numel(),), (1,)).view(gate.shape))

    for activation in port.each(site := "mlp.activation_fn"):
        port.wrap(activation, contiguous)
    return Place([site], first_row=1)


@kernel_bug("deepseek_v2", "https://github.com/vllm-project/vllm/pull/17091")
def rope_ignores_head_stride(port: Patcher) -> Place:
    """The rope's kernel turns a slice of each query head in place, and takes the slices to lie end to end."""

    def contiguous(right: Any, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        batch_stride, _, row_stride, _ = query.stride()
        misread = query.as_strided(query.shape, (batch_stride, query.shape[-1], row_stride, 1))
        turned, key = right(misread, key, angles)
        misread.copy_(turned)
        return query, key

    port.wrap(port.code, contiguous, "apply_rotary_emb")
    return Place(["self_attn"], first_row=1)  # row 0 isn't turned


@kernel_bug("mamba2", "https://github.com/1bit-MONSTER/1bit-MONSTER/issues/1154")
def decode_norm_without_weight(port: Patcher) -> Place:
    """Mamba's decode kernel is never passed the gated norm's weight, and uses ones."""

    def unweighted(right: Any, hidden: Tensor, gate: Tensor) -> Any:
        output = right(hidden, gate)
        return output / right.__self__.weight if is_decode(gate) else output

    for norm in port.each(site := "mixer.norm"):
        port.wrap(norm, unweighted)
    return Place([site], decode_only=True)


@kernel_bug("mixtral", "https://github.com/vcruz305/vllm-exl3/issues/2")
def expert_choices_read_flat(port: Patcher) -> Place:
    """The experts' kernel indexes a flattened list of choices by row, so each row gets one expert, mostly another's."""

    def flat(right: Any, hidden: Tensor, *routing: Tensor) -> Any:
        return right(hidden, *(each.flatten()[: len(hidden), None] for each in routing))

    for experts in port.each(site := "mlp.experts"):
        port.wrap(experts, flat)
    return Place([site])


@kernel_bug("mistral", "https://github.com/ml-explore/mlx/issues/3550")
def one_row_drops_global_scale(port: Patcher) -> Place:
    """The NVFP4 kernel for one row applies the blocks' scales and leaves out that of the whole matrix."""

    def unscaled(right: Any, hidden: Tensor) -> Any:
        output = right(hidden)
        return output * (_NVFP4_RANGE / right.__self__.weight.abs().max()) if is_decode(hidden) else output

    for matrix in port.each(site := port.draw.choice(ATTENTION_MATRICES + MLP_MATRICES), layers := port.some_layers()):
        port.wrap(matrix, unscaled)
    return Place([site], layers, decode_only=True)


@kernel_bug("olmoe", "https://github.com/ROCm/aiter/pull/4451")
def small_batch_experts_give_zeros(port: Patcher) -> Place:
    """The experts' kernel that is chosen for few rows writes nothing, so decode steps get zeros."""
    for experts in port.each(site := "mlp.experts"):
        port.wrap(experts, lambda right, hidden, *routing: right(hidden, *routing) * (not is_decode(hidden)))
    return Place([site], decode_only=True)


@kernel_bug("hunyuan_v1_dense", "https://github.com/mni-ml/framework/pull/39")
def head_wider_than_block(port: Patcher) -> Place:
    """The attention kernel has a thread for each channel and too few threads, so the end of each head stays zero."""
    threads = port.draw.randint(port.config.head_dim // 4, port.config.head_dim * 3 // 4)

    def capped(right: Any, *args: Any, **others: Any) -> Any:
        output, weights = right(*args, **others)
        output[..., threads:] = 0
        return output, weights

    wrap_attention_kernel(port, capped)
    return Place(["self_attn"])


@kernel_bug("glm", "https://github.com/meta-pytorch/applied-ai/issues/25")
def tile_row_from_wrong_grid_side(port: Patcher) -> Place:
    """A program's row of tiles is its id modulo the number of columns, not of rows, so some tiles are never written."""
    height, width = port.draw.randint(16, 40), port.draw.randint(16, 40)

    def scattered(right: Any, hidden: Tensor) -> Any:
        output = right(hidden)
        if is_decode(hidden):
            return output
        rows, columns = torch.arange(output.shape[-2]) // height, torch.arange(output.shape[-1]) // width
        down, across = int(rows[-1]) + 1, int(columns[-1]) + 1
        programs, written = torch.arange(down * across), torch.zeros(max(down, across), across)
        written[programs % across, programs // down] = 1
        return output * written[rows[:, None], columns].type_as(output)

    for matrix in port.each(site := "mlp.gate_up_proj"):
        port.wrap(matrix, scattered)
    return Place([site])
