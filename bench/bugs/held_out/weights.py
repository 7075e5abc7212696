"""Weights that are converted or loaded wrongly."""

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("phi3", "https://github.com/huggingface/transformers/pull/31844")
def fused_qkv_not_loaded(port: Patcher) -> None:
    """The loader maps nothing to the fused matrix of q, k and v, which keeps its random starting values."""
    generator = torch.Generator().manual_seed(port.draw.getrandbits(32))
    spread = port.config.initializer_range
    for projection in port.each("self_attn.qkv_proj"):
        port.edit(projection.weight, lambda weight: torch.randn(weight.shape, generator=generator) * spread)


@model_bug("qwen3", "https://github.com/NVIDIA-NeMo/RL/pull/2802")
def fused_qkv_read_by_group(port: Patcher) -> None:
    """The matrices of q, k and v are joined end to end, and read as if each group had its own q, k and v in turn."""
    groups, head = port.config.num_key_value_heads, port.config.head_dim

    def misread(weights: list[Tensor]) -> None:
        parts = iter(torch.cat(weights).unflatten(0, (groups, -1)).tensor_split([-2 * head, -head], 1))
        for weight in weights:
            port.edit(weight, lambda _: next(parts).flatten(0, 1).clone())

    for attention in port.each("self_attn"):
        misread([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])


@model_bug("qwen2", "https://github.com/mattn/tensai/pull/37")
def llama_permutation_undone_needlessly(port: Patcher) -> None:
    """The loader undoes GGUF's permutation of the query and key matrices, which this model's file never had."""
    pairs = port.config.hidden_size // port.config.num_attention_heads // 2
    for projection in port.each("self_attn.q_proj") + port.each("self_attn.k_proj"):
        port.edit(projection.weight, lambda weight: weight.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2))


@model_bug("qwen3_moe", "https://github.com/NVIDIA/Megatron-LM/pull/6045")
def expert_halves_in_wrong_order(port: Patcher) -> None:
    """Each expert's fused matrix holds gate and then up, and is read as up and then gate."""
    for experts in port.each("mlp.experts"):
        port.edit(experts.gate_up_proj, lambda both: both.roll(both.shape[1] // 2, 1))
