"""Norms that are missing, moved, or of another kind."""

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


@model_bug("gemma2", "https://github.com/paiml/aprender/pull/2100")
def output_norms_skipped(port: Patcher) -> None:
    """The outputs of the attention and the MLP are added without their own norms, as in the first Gemma."""
    for norm in port.each("post_attention_layernorm") + port.each("post_feedforward_layernorm"):
        port.set(norm, "forward", lambda hidden: hidden)


@model_bug("gemma3", "https://github.com/linkedin/Liger-Kernel/issues/74")
def norm_offset_missing(port: Patcher) -> None:
    """Llama's norm is used, which multiplies by the weight and not by 1 plus the weight."""
    for norm in port.decoder.modules():
        if type(norm) is type(port.decoder.norm):
            port.edit(norm.weight, lambda weight: weight - 1)


@model_bug("qwen3_5_text", "https://github.com/kekzl/imp/pull/1289")
def final_norm_offset_missing(port: Patcher) -> None:
    """The loader adds 1 to the weights of the layers' norms, and not to those of the final norm."""
    port.edit(port.decoder.norm.weight, lambda weight: weight - 1)


@model_bug(GPT2, "https://github.com/paiml/aprender/pull/1606")
def norm_epsilon_not_read(port: Patcher) -> None:
    """The norms' epsilon is a constant of the port's, about ten times the config's."""
    epsilon = port.config.layer_norm_epsilon * port.draw.uniform(6, 16)
    for norm in [*port.each("ln_1"), *port.each("ln_2"), port.decoder.ln_f]:
        port.set(norm, "eps", epsilon)


@model_bug("olmo3", "https://github.com/EleutherAI/gpt-neox/pull/1408")
def output_norms_on_inputs(port: Patcher) -> None:
    """The norms of the attention's and the MLP's outputs are applied to their inputs, as in Llama."""

    def move(layer: Any, block: Any, name: str) -> None:
        norm = getattr(layer, name)
        port.wrap(block, lambda right, hidden_states, **others: right(norm(hidden_states), **others))
        port.set(layer, name, nn.Identity())

    for layer in port.layers:
        move(layer, layer.self_attn, "post_attention_layernorm")
        move(layer, layer.mlp, "post_feedforward_layernorm")
