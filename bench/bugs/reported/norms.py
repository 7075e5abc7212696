"""Norms of the residual stream, and gated norms."""

from typing import Any

from torch import Tensor, nn

from bench import GPT2

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("mamba2", "https://github.com/fla-org/flash-linear-attention/issues/63")
def norm_before_gate(port: Patcher) -> None:
    """The gated norm normalises first and gates afterwards."""
    for norm in port.each("mixer.norm"):
        port.wrap(norm, lambda right, hidden, gate: right(hidden) * nn.functional.silu(gate))


@model_bug(GPT2, "https://github.com/gao-hongnan/omniverse/issues/72")
def norm_after_residual(port: Patcher) -> None:
    """Each norm is applied to the sum of a block's input and output, not to its input."""

    def post_norm(right: Any, hidden: Tensor, cache: Any, mask: Tensor | None, *_: Any, **others: Any) -> Any:
        layer = right.__self__
        hidden = layer.ln_1(hidden + layer.attn(hidden, cache=cache, attention_mask=mask, **others)[0])
        return layer.ln_2(hidden + layer.mlp(hidden))

    for layer in port.layers:
        port.wrap(layer, post_norm)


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
