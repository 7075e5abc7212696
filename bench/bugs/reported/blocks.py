"""MLPs, routers, gated norms and the residual stream."""

from typing import Any

import torch
from torch import Tensor, nn

from ..patcher import Patcher
from ..registry import GPT2, GRANITE, model_bug


@model_bug("gemma2", "https://github.com/vllm-project/vllm/issues/3411")
def exact_gelu(port: Patcher) -> None:
    """The MLP uses the exact GELU, where the model was trained with the tanh form."""
    for mlp in port.each("mlp"):
        port.set(mlp, "act_fn", nn.GELU())


@model_bug("lfm2", "https://github.com/nntrainer/nntrainer/pull/4194")
def gate_and_up_swapped(port: Patcher) -> None:
    """The gate and up matrices are read from the file in the wrong order."""
    for mlp in port.each("feed_forward"):
        gate, up = mlp.w1, mlp.w3
        port.set(mlp, "w1", up)
        port.set(mlp, "w3", gate)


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


@model_bug("mamba2", "https://github.com/fla-org/flash-linear-attention/issues/63")
def norm_before_gate(port: Patcher) -> None:
    """The gated norm normalises first and gates afterwards."""
    for norm in port.each("mixer.norm"):
        port.wrap(norm, lambda right, hidden, gate: right(hidden) * nn.functional.silu(gate))


@model_bug(GRANITE, "https://github.com/OpenNMT/CTranslate2/pull/1882")
def residual_multiplier_ignored(port: Patcher) -> None:
    """Each block's output is added in full, as in Llama."""
    for layer in port.layers:
        port.set(layer, "residual_multiplier", 1.0)


@model_bug(GPT2, "https://github.com/mlverse/minhub/pull/1")
def parallel_residual(port: Patcher) -> None:
    """The MLP reads the layer's input, not the sum after attention."""
    inputs: list[Tensor] = []

    def keeping(right: Any, hidden: Tensor) -> Any:
        inputs.append(hidden)
        return right(hidden)

    for layer in port.layers:
        port.wrap(layer.ln_1, keeping)
        port.wrap(layer.ln_2, lambda right, _: right(inputs.pop()))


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


@model_bug(GPT2, "https://github.com/gao-hongnan/omniverse/issues/72")
def norm_after_residual(port: Patcher) -> None:
    """Each norm is applied to the sum of a block's input and output, not to its input."""

    def post_norm(right: Any, hidden: Tensor, cache: Any, mask: Tensor | None, *_: Any, **others: Any) -> Any:
        layer = right.__self__
        hidden = layer.ln_1(hidden + layer.attn(hidden, cache=cache, attention_mask=mask, **others)[0])
        return layer.ln_2(hidden + layer.mlp(hidden))

    for layer in port.layers:
        port.wrap(layer, post_norm)
