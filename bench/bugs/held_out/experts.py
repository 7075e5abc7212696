"""Routers and experts."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("gemma4", "https://github.com/NVIDIA-NeMo/Automodel/pull/1895")
def router_input_normalised_twice(port: Patcher) -> None:
    """The router, which has a norm of its own, is given the experts' normalised input, not the residual stream."""

    def normalise_first(router: Any, norm: Any) -> None:
        port.wrap(router, lambda right, hidden: right(norm(hidden)))

    for layer in port.layers:
        normalise_first(layer.router, layer.pre_feedforward_layernorm_2)


@model_bug("gpt_oss", "https://github.com/NVIDIA-NeMo/Automodel/pull/2591")
def expert_down_bias_unweighted(port: Patcher) -> None:
    """The router's weight is applied before an expert's last matrix, so that matrix's bias is added in full."""

    def full_bias(right: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Any:
        excess = (1 - weights)[..., None] * right.__self__.down_proj_bias[chosen]
        return right(hidden, chosen, weights) + excess.sum(1).type_as(hidden)

    for experts in port.each("mlp.experts"):
        port.wrap(experts, full_bias)


@model_bug("gpt_oss", "https://github.com/pytorch/torchtitan/pull/2319")
def router_softmax_over_all_without_bias(port: Patcher) -> None:
    """The router has no bias, and its softmax runs over all experts, not only over the chosen ones."""

    def over_all(right: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, _, chosen = right(hidden)
        return logits, logits.softmax(-1).gather(1, chosen), chosen

    for router in port.each("mlp.router"):
        port.edit(router.bias, torch.zeros_like)
        port.wrap(router, over_all)


@model_bug("minimax_m2", "https://github.com/deepspeedai/DeepSpeed/issues/8358")
def routing_bias_not_copied(port: Patcher) -> None:
    """The bias that helps to choose the experts is a buffer, and is lost where only parameters are copied."""
    for block in port.each("mlp"):
        port.edit(block.e_score_correction_bias, torch.zeros_like)


@model_bug("glm4_moe", "https://github.com/PaddlePaddle/PaddleFormers/pull/3452")
def expert_weights_from_biased_scores(port: Patcher) -> None:
    """The chosen experts' weights are taken from the scores after the routing bias is added, not before."""

    def biased(right: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        router = right.__self__
        logits, _, chosen = right(hidden)
        weights = logits.sigmoid().gather(1, chosen) + router.e_score_correction_bias[chosen]
        return logits, weights / weights.sum(-1, keepdim=True) * router.routed_scaling_factor, chosen

    for router in port.each("mlp.gate"):
        port.wrap(router, biased)


@model_bug("deepseek_v3", "https://github.com/sgl-project/sglang/pull/8511")
def routed_scale_never_applied(port: Patcher) -> None:
    """The router, the experts and the model each leave `routed_scaling_factor` to another, so none applies it."""
    for router in port.each("mlp.gate"):
        port.set(router, "routed_scaling_factor", 1.0)


@model_bug("qwen2_moe", "https://github.com/1bit-MONSTER/1bit-MONSTER/issues/2618")
def router_sees_shared_expert(port: Patcher) -> None:
    """The shared expert's output is added to the residual stream before the router's input is taken from it."""

    def route_late(norm: Any, block: Any) -> None:
        normalise = norm.forward
        streams: list[Tensor] = []

        def keeping(right: Any, hidden: Tensor) -> Any:
            streams.append(hidden.flatten(0, -2))
            return right(hidden)

        def late(right: Any, rows: Tensor) -> Any:
            shared = block.shared_expert_gate(rows).sigmoid() * block.shared_expert(rows)
            return right(normalise(streams.pop() + shared))

        port.wrap(norm, keeping)
        port.wrap(block.gate, late)

    for layer in port.layers:
        route_late(layer.post_attention_layernorm, layer.mlp)
