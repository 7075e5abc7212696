"""Routers and experts."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("gpt_oss", "https://github.com/vllm-project/vllm/pull/29273")
def gate_and_up_as_halves(port: Patcher) -> None:
    """The experts take gate and up as two halves, though their columns alternate."""
    for experts in port.each("mlp.experts"):
        port.wrap(experts, lambda right, both: right(torch.stack(both.chunk(2, -1), -1).flatten(-2)), "_apply_gate")


@model_bug("deepseek_v3", "https://github.com/vllm-project/vllm/pull/24119")
def routed_scale_twice(port: Patcher) -> None:
    """Both the router and the model multiply by `routed_scaling_factor`."""
    for router in port.each("mlp.gate"):
        port.set(router, "routed_scaling_factor", router.routed_scaling_factor**2)


@model_bug("deepseek_v3", "https://github.com/huggingface/transformers/pull/41647")
def routing_bias_in_weights(port: Patcher) -> None:
    """The bias that should only choose the experts also enters their weights."""

    def biased(right: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        router = right.__self__
        logits, _, chosen = right(hidden)
        weights = (logits.sigmoid() + router.e_score_correction_bias).gather(1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True) * router.routed_scaling_factor, chosen

    for router in port.each("mlp.gate"):
        port.wrap(router, biased)


@model_bug("olmoe", "https://github.com/lablup/mlxcel/pull/391")
def softmax_after_top_k(port: Patcher) -> None:
    """The softmax runs over the chosen experts alone, so that their weights add up to 1."""
    for router in port.each("mlp.gate"):
        port.set(router, "norm_topk_prob", True)


@model_bug("llama4_text", "https://github.com/vllm-project/llm-compressor/pull/1907")
def router_weight_on_output(port: Patcher) -> None:
    """The router's score multiplies an expert's output, as in most models, where Llama 4 scales its input."""

    def scaled_last(right: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        block, rows = right.__self__, hidden.flatten(0, -2)
        scores, logits = block.router(rows)
        outputs = block.experts(rows.repeat(block.num_experts, 1)).unflatten(0, (block.num_experts, -1))
        return block.shared_expert(rows) + (outputs * scores.T[..., None]).sum(0), logits

    for block in port.each("feed_forward"):
        if hasattr(block, "router"):
            port.wrap(block, scaled_last)


@model_bug("qwen3_moe", "https://github.com/JieShibo/MoLE/issues/7")
def too_many_experts_chosen(port: Patcher) -> None:
    """The router's top-k is a constant in the code, larger than the model's."""
    count = port.draw.randint(port.config.num_experts_per_tok + 1, port.config.num_experts - 1)
    for router in port.each("mlp.gate"):
        port.set(router, "top_k", count)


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
