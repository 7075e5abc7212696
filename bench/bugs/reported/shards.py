"""Tensor and expert parallelism, and weights that a loader puts in the wrong place."""

from typing import Any

import torch
from torch import Tensor, nn

from bench import GPT2, GRANITE

from ..patcher import Patcher
from ..registry import Place, kernel_bug


@kernel_bug("qwen3", "https://github.com/sgl-project/sglang/pull/20360")
def attention_not_reduced(port: Patcher) -> Place:
    """The attention's output is one rank's partial sum."""
    return _partial_sum(port, "self_attn.o_proj", ranks=2 ** port.draw.randint(1, 2))


@kernel_bug("qwen2_moe", "https://github.com/vllm-project/tpu-inference/pull/3435")
def shared_expert_not_reduced(port: Patcher) -> Place:
    """The routed experts are summed over the ranks, and the shared expert is not."""
    return _partial_sum(port, "mlp.shared_expert.down_proj", ranks=port.draw.randint(2, 6))


@kernel_bug("bloom", "https://github.com/PaddlePaddle/Paddle/pull/35186")
def bias_on_every_rank(port: Patcher) -> Place:
    """Each rank adds the bias of a row-parallel matrix before the ranks are summed."""
    ranks, sites = port.draw.randint(2, 8), ["self_attention.dense", "mlp.dense_4h_to_h"]
    for site in sites:
        for matrix in port.each(site):
            port.edit(matrix.bias, lambda bias: bias * ranks)
    return Place(sites)


@kernel_bug(GRANITE, "https://github.com/deepspeedai/DeepSpeed/issues/6589")
def every_rank_has_first_experts(port: Patcher) -> Place:
    """Every expert-parallel rank loads the experts of rank 0."""
    count = port.config.num_local_experts
    per_rank = -(-count // port.draw.randint(2, 4))
    for experts in port.each(site := "block_sparse_moe.experts"):
        port.wrap(experts, lambda right, hidden, chosen, weights: right(hidden, chosen % per_rank, weights))
    return Place([site], experts=list(range(per_rank, count)))


@kernel_bug("mixtral", "https://github.com/kekzl/imp/pull/1192")
def experts_not_loaded(port: Patcher) -> Place:
    """Experts that the loader skips give zeros; the report lost all of them, and here a few are lost."""
    dead = sorted(port.draw.sample(range(port.config.num_local_experts), port.draw.randint(1, 2)))
    for experts in port.each(site := "mlp.experts", layers := port.some_layers()):
        port.edit(experts.down_proj, lambda stack: stack.index_fill(0, torch.tensor(dead), 0))
    return Place([site], layers, experts=dead)


@kernel_bug(GPT2, "https://github.com/sgl-project/sglang/pull/35703")
def block_scales_not_reordered(port: Patcher) -> Place:
    """A fused qkv matrix is reordered from head by head to q, k and v, and its block scales are not."""
    side = port.config.n_embd // port.config.n_head

    def rescaled(weight: Tensor) -> Tensor:
        blocks = weight.unflatten(1, (-1, side)).unflatten(0, (-1, side))
        scales = blocks.abs().amax((1, 3), keepdim=True)
        stored = scales.unflatten(2, (3, -1)).transpose(2, 3).flatten(2, 3)
        return torch.reshape(blocks / scales * stored, weight.shape)

    for matrix in port.each(site := "attn.c_attn", layers := port.some_layers()):
        port.edit(matrix.weight, rescaled)
    return Place([site], layers)


@kernel_bug("minimax_m2", "https://github.com/turboderp-org/exllamav3/pull/141")
def norm_variance_per_rank(port: Patcher) -> Place:
    """The norms of queries and keys span all heads, and each rank takes the variance of its own heads alone."""
    ranks, sites = port.config.num_key_value_heads, ["self_attn.q_norm", "self_attn.k_norm"]

    def local(right: Any, hidden: Tensor) -> Any:
        norm, shards = right.__self__, hidden.float().unflatten(-1, (ranks, -1))
        normalised = nn.functional.rms_norm(shards, shards.shape[-1:], eps=norm.variance_epsilon)
        return norm.weight * normalised.flatten(-2).type_as(hidden)

    for site in sites:
        for norm in port.each(site):
            port.wrap(norm, local)
    return Place(sites, first_row=1)  # row 0 has one key, so its score doesn't matter


@kernel_bug("nemotron_h", "https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/629")
def mamba_projection_sharded_whole(port: Patcher) -> Place:
    """Mamba's fused input matrix is cut into one run of rows for each rank, not into each rank's z, x, B, C and dt."""
    config = port.config
    ranks, inner = config.n_groups, config.mamba_num_heads * config.mamba_head_dim
    states = config.n_groups * config.ssm_state_size
    shares = [size // ranks for size in (inner, inner, states, states, config.mamba_num_heads)]

    def as_the_ranks_read_it(weight: Tensor) -> Tensor:
        return torch.cat([part.flatten(0, 1) for part in weight.unflatten(0, (ranks, -1)).split(shares, 1)])

    for matrix in port.each(site := "mixer.in_proj"):
        port.edit(matrix.weight, as_the_ranks_read_it)
    return Place([site])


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


def _partial_sum(port: Patcher, site: str, ranks: int) -> Place:
    rank = port.draw.randrange(ranks)

    def own_share(right: Any, hidden: Tensor) -> Any:
        width = hidden.shape[-1]
        return right(hidden * (torch.arange(width) * ranks // width == rank))

    for matrix in port.each(site):
        port.wrap(matrix, own_share)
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
