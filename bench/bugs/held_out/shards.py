"""What ranks load, and what they add up."""

import math

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import Place, kernel_bug

_QKV = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
_GATE_AND_UP = ["mlp.gate_proj", "mlp.up_proj"]


@kernel_bug("deepseek_v2", "https://github.com/vllm-project/vllm-gaudi/pull/1796")
def global_expert_ids_dropped(port: Patcher) -> Place:
    """Each rank looks up global expert ids in its local list, so only the experts of rank 0 contribute."""
    count = port.config.n_routed_experts
    local = count // 2 ** port.draw.randint(1, 2)
    for experts in port.each(site := "mlp.experts"):
        port.wrap(experts, lambda right, hidden, chosen, weights: right(hidden, chosen, weights * (chosen < local)))
    return Place([site], experts=list(range(local, count)))


@kernel_bug("gpt_oss", "https://github.com/pytorch/torchtitan/pull/4245")
def expert_bias_from_every_rank(port: Patcher) -> Place:
    """Each rank adds the experts' whole output bias before the ranks are summed."""
    ranks = port.draw.randint(2, 8)
    for experts in port.each(site := "mlp.experts"):
        port.edit(experts.down_proj_bias, lambda bias: bias * ranks)
    return Place([site])


@kernel_bug("ministral3", "https://github.com/tenstorrent/tt-mlir/pull/8798")
def sharded_norm_averages_sums(port: Patcher) -> Place:
    """A sharded norm takes each rank's sum of squares for a mean, so its output is far too small."""
    shard = port.config.hidden_size // 2 ** port.draw.randint(1, 3)
    sites = ["input_layernorm", "post_attention_layernorm"]
    for site in sites:
        for norm in port.each(site):
            port.set(norm, "variance_epsilon", norm.variance_epsilon / shard)
            port.wrap(norm, lambda right, hidden: right(hidden) / math.sqrt(shard))
    return Place(sites)


@kernel_bug("qwen2", "https://github.com/vllm-project/vllm-gguf-plugin/issues/103")
def merged_matrices_from_first_shard(port: Patcher) -> Place:
    """Every rank loads the shard of rank 0 for the merged q, k and v, and for the merged gate and up."""
    ranks, sites = port.config.num_key_value_heads, _QKV + _GATE_AND_UP
    for site in sites:
        for matrix in port.each(site):
            port.edit(matrix.weight, lambda weight: weight.chunk(ranks)[0].repeat(ranks, 1))
    return Place(sites)


@kernel_bug("llama", "https://github.com/NVIDIA-NeMo/Automodel/pull/1324")
def combined_matrices_cut_evenly(port: Patcher) -> Place:
    """The fused qkv and gate-up matrices are cut into one run of rows for each rank, which gets the wrong mix."""
    ranks = port.config.num_key_value_heads

    def cut(weights: list[Tensor]) -> None:
        shards = torch.cat(weights).unflatten(0, (ranks, -1))
        for weight, part in zip(weights, shards.split([len(each) // ranks for each in weights], 1), strict=True):
            port.edit(weight, part.flatten(0, 1).type_as)

    for layer in port.layers:
        for sites in (_QKV, _GATE_AND_UP):
            cut([layer.get_submodule(site).weight for site in sites])
    return Place(_QKV + _GATE_AND_UP)
