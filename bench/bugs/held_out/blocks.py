"""Routers and the residual stream."""

from typing import Any

from torch import Tensor

from ..patcher import Patcher
from ..registry import GPT2, model_bug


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
