"""Routers and experts."""

from typing import Any

import torch
from torch import Tensor, nn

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


@model_bug("gpt_oss", "https://github.com/sgl-project/sglang/pull/39032")
def swiglu_constants_ignored(port: Patcher) -> None:
    """The experts run the usual SwiGLU, without the model's factor inside the sigmoid or the 1 that it adds to up."""
    for experts in port.each("mlp.experts"):
        port.set(experts, "_apply_gate", lambda both: nn.functional.silu(both[..., ::2]) * both[..., 1::2])


@model_bug("mixtral", "https://github.com/edwardcapriolo/deliverance/pull/88")
def expert_outputs_unweighted(port: Patcher) -> None:
    """The router's scores only choose the experts, whose outputs are then added in full."""
    for experts in port.each("mlp.experts"):
        port.wrap(experts, lambda right, hidden, chosen, weights: right(hidden, chosen, torch.ones_like(weights)))


@model_bug("glm4_moe", "https://github.com/leonickson1/Swiftlet/pull/6")
def expert_weights_not_renormalised(port: Patcher) -> None:
    """`norm_topk_prob` falls back on false, so the chosen experts' weights don't add up to 1."""
    for router in port.each("mlp.gate"):
        port.set(router, "norm_topk_prob", False)


@model_bug("deepseek_v3", "https://github.com/ml-explore/mlx-examples/pull/882")
def expert_groups_ignored(port: Patcher) -> None:
    """The router chooses among all experts, not only among those of the best groups."""
    for router in port.each("mlp.gate"):
        port.set(router, "topk_group", router.num_group)


@model_bug("deepseek_v3", "https://github.com/sgl-project/sglang/pull/28237")
def shared_expert_divided_by_routed_scale(port: Patcher) -> None:
    """The shared expert is divided by `routed_scaling_factor`, to cancel a product that this path never takes."""
    for expert in port.each("mlp.shared_experts"):
        port.wrap(expert, lambda right, hidden: right(hidden) / port.config.routed_scaling_factor)


@model_bug("qwen2_moe", "https://github.com/sgl-project/sglang/pull/40754")
def shared_expert_not_loaded(port: Patcher) -> None:
    """The loader finds no place for the shared expert's weights, so it gives zeros."""
    for matrix in port.each("mlp.shared_expert.down_proj"):
        port.edit(matrix.weight, torch.zeros_like)
