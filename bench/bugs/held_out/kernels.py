"""Launch grids, tiles and sums over ranks."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher, is_decode
from ..registry import Place, kernel_bug
from ..reported.common import wrap_attention_kernel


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


@kernel_bug("gpt_oss", "https://github.com/sgl-project/sglang/pull/37199")
def experts_reduced_twice(port: Patcher) -> Place:
    """The experts' output is summed over the ranks, and then again by the scatter that follows."""
    ranks = port.draw.randint(2, 8)
    for experts in port.each(site := "mlp.experts"):
        port.wrap(experts, lambda right, *args: right(*args) * ranks)
    return Place([site])


@kernel_bug("qwen3_moe", "https://github.com/mirage-project/mirage/pull/722")
def residual_from_every_rank(port: Patcher) -> Place:
    """Each rank adds the residual to its experts' output before the ranks are summed."""
    ranks = port.draw.randint(2, 4)
    residuals: list[Tensor] = []

    def keeping(right: Any, hidden: Tensor) -> Any:
        residuals.append(hidden)
        return right(hidden)

    for layer in port.layers:
        port.wrap(layer.post_attention_layernorm, keeping)
        port.wrap(layer.mlp, lambda right, hidden: right(hidden) + (ranks - 1) * residuals.pop())
    return Place(["mlp"])


@kernel_bug("gemma2", "https://github.com/vllm-project/vllm-ascend/pull/14345")
def norm_before_reduce(port: Patcher) -> Place:
    """Each rank normalises its own part of the MLP's output, before the ranks are summed."""
    ranks = port.draw.randint(2, 8)
    parts: list[list[Tensor]] = []

    def keeping(right: Any, hidden: Tensor) -> Any:
        owners = torch.arange(hidden.shape[-1]) * ranks // hidden.shape[-1]
        parts.append([right(hidden * (owners == rank)) for rank in range(ranks)])
        return right(hidden)

    for layer in port.layers:
        port.wrap(layer.mlp.down_proj, keeping)
        port.wrap(layer.post_feedforward_layernorm, lambda right, _: sum(map(right, parts.pop())))
    return Place(["post_feedforward_layernorm"])
