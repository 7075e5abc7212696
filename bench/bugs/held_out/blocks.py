"""Embeddings, MLPs, routers and experts."""

import torch
from torch import nn

from bench import GPT2, GRANITE

from ..patcher import Patcher
from ..registry import model_bug


@model_bug(GRANITE, "https://github.com/ggml-org/llama.cpp/pull/24357")
def embedding_multiplier_skipped(port: Patcher) -> None:
    """The embeddings enter the first layer without `embedding_multiplier`."""
    port.set(port.decoder, "embedding_multiplier", 1.0)


@model_bug("gemma4", "https://github.com/paiml/aprender/pull/2096")
def silu_for_gelu(port: Patcher) -> None:
    """The dense MLP runs Llama's fused SwiGLU, so its gate gets SiLU in place of GELU."""
    for mlp in port.each("mlp"):
        port.set(mlp, "act_fn", nn.SiLU())


@model_bug(GPT2, "https://github.com/nntile/nntile/pull/370")
def mlp_biases_dropped(port: Patcher) -> None:
    """The MLP's two matrices are built without their biases."""
    for matrix in port.each("mlp.c_fc") + port.each("mlp.c_proj"):
        port.edit(matrix.bias, torch.zeros_like)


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
