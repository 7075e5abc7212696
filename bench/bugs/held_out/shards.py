"""Tensor parallelism."""

from typing import Any

import torch
from torch import Tensor, nn

from ..patcher import Patcher
from ..registry import Place, kernel_bug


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
