"""Norms, routers, experts and scans."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("qwen3_5_text", "https://github.com/Blaizzy/mlx-vlm/pull/1556")
def norm_offset_added_twice(port: Patcher) -> None:
    """The loader adds 1 to the norms' weights, though the converter has added it already."""
    for norm in port.decoder.modules():
        if type(norm) is type(port.decoder.norm):
            port.edit(norm.weight, lambda weight: weight + 1)


@model_bug("gemma4", "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4201")
def mlp_norm_from_wrong_tensor(port: Patcher) -> None:
    """The norm before the MLP is loaded from `post_attention_layernorm`, as in Llama, where that is another norm."""
    for layer in port.layers:
        port.set(layer.pre_feedforward_layernorm, "weight", layer.post_attention_layernorm.weight)


@model_bug("nemotron_h", "https://github.com/ggml-org/llama.cpp/pull/15507")
def gated_norm_across_groups(port: Patcher) -> None:
    """Mamba's gated norm spans all groups, not each alone; in the report it was the port that had the groups."""
    for norm in port.each("mixer.norm"):
        port.set(norm, "group_size", len(norm.weight))


@model_bug("deepseek_v3", "https://github.com/vllm-project/vllm/pull/13474")
def expert_groups_ranked_by_best(port: Patcher) -> None:
    """A group of experts is ranked by its best score, as in DeepSeek-V2, not by the sum of its best two."""

    def by_best(right: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        router, logits = right.__self__, right(hidden)[0]
        groups = (logits.sigmoid() + router.e_score_correction_bias).unflatten(-1, (router.num_group, -1))
        best = groups.amax(-1, keepdim=True)
        is_kept = best >= best.topk(router.topk_group, -2).values[:, -1:]
        chosen = (groups * is_kept).flatten(-2).topk(router.top_k).indices
        weights = logits.sigmoid().gather(1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True) * router.routed_scaling_factor, chosen

    for router in port.each("mlp.gate"):
        port.wrap(router, by_best)


@model_bug("lfm2_moe", "https://github.com/ml-explore/mlx-lm/pull/1354")
def router_softmax_not_sigmoid(port: Patcher) -> None:
    """The router scores the experts with a softmax in place of a sigmoid, and keeps their bias in the weights."""

    def softmax(right: Any, hidden: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = right(hidden, bias)[0]
        weights, chosen = (logits.float().softmax(-1) + bias).topk(right.__self__.top_k)
        return logits, (weights / weights.sum(-1, keepdim=True)).type_as(logits), chosen

    for router in port.each("feed_forward.gate"):
        port.wrap(router, softmax)


@model_bug("qwen2_moe", "https://github.com/NousResearch/torchtitan/pull/36")
def shared_expert_ungated(port: Patcher) -> None:
    """The shared expert's gate is loaded and never used, so its output is added in full."""
    for gate in port.each("mlp.shared_expert_gate"):
        port.wrap(gate, lambda right, hidden: torch.full_like(right(hidden), torch.inf))


@model_bug("mamba2", "https://github.com/1bit-MONSTER/1bit-MONSTER/pull/1469")
def decay_exponentiated_twice(port: Patcher) -> None:
    """The file holds Mamba's decay rate, `-exp(A_log)`, and the port reads it as `A_log`."""
    for mixer in port.each("mixer"):
        port.edit(mixer.A_log, lambda logarithm: -logarithm.exp())
