"""Tensor and expert parallelism, and scales that a loader puts in the wrong place."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import Place, kernel_bug


@kernel_bug("glm4_moe", "https://github.com/sgl-project/sglang/issues/31475")
def shared_expert_from_every_rank(port: Patcher) -> Place:
    """Each rank has the whole shared expert, and adds its output before the ranks are summed."""
    ranks = port.draw.randint(2, 8)
    for expert in port.each(site := "mlp.shared_experts"):
        port.wrap(expert, lambda right, hidden: right(hidden) * ranks)
    return Place([site])


@kernel_bug("bloom", "https://github.com/flashinfer-ai/flashinfer/issues/1606")
def alibi_slopes_per_rank(port: Patcher) -> Place:
    """Each rank's kernel works out ALiBi's slopes as if its own heads were all that the model has."""
    ranks = 2 ** port.draw.randint(1, 2)

    def local(right: Any, *args: Any, alibi: Tensor, **others: Any) -> Any:
        own = port.code.build_alibi_tensor(torch.ones(1, alibi.shape[-1]), port.config.n_head // ranks, alibi.dtype)
        return right(*args, alibi=own.repeat(ranks, 1, 1), **others)

    for attention in port.each(site := "self_attention"):
        port.wrap(attention, local)
    return Place([site], first_row=1)  # row 0 has one key, so its score doesn't matter


@kernel_bug("qwen3_moe", "https://github.com/sgl-project/sglang/pull/27588")
def up_half_takes_gate_scale(port: Patcher) -> Place:
    """Each expert's fused gate and up matrix keeps only the gate's scale, though some experts have another for up."""
    count = port.config.num_experts
    unequal = sorted(port.draw.sample(range(count), port.draw.randint(2, count - 2)))

    def rescaled(stack: Tensor) -> Tensor:
        ratios = torch.ones(count, 1, 1)
        for expert in unequal:
            ratios[expert] = port.draw.uniform(1.2, 2.2) ** port.draw.choice([-1, 1])
        gate, up = stack.chunk(2, 1)
        return torch.cat([gate, up * ratios], 1)

    for experts in port.each(site := "mlp.experts"):
        port.edit(experts.gate_up_proj, rescaled)
    return Place([site], experts=unequal)
