"""Norms that are missing, moved or given other constants."""

from typing import Any

from torch import nn

from bench import GPT2

from ..patcher import Patcher
from ..registry import model_bug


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
