"""Norms that are missing, moved, or of another kind."""

from typing import Any

from torch import Tensor, nn

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("qwen3", "https://github.com/meta-pytorch/torchtune/issues/2809")
def qk_norm_after_rope(port: Patcher) -> None:
    """Queries and keys are rotated and then normalised, where the model normalises them first."""
    waiting: list[Any] = []

    def put_off(right: Any, heads: Tensor) -> Tensor:
        waiting.append(right)
        return heads

    for norm in port.each("self_attn.q_norm") + port.each("self_attn.k_norm"):
        port.wrap(norm, put_off)
    port.wrap(port.code, lambda right, *args: [waiting.pop(0)(heads) for heads in right(*args)], "apply_rotary_pos_emb")


@model_bug("deepseek_v2", "https://github.com/AMD-AGI/Primus/pull/94")
def latent_norms_skipped(port: Patcher) -> None:
    """The norms of the compressed queries and of the compressed keys and values are switched off."""
    for norm in port.each("self_attn.q_a_layernorm") + port.each("self_attn.kv_a_layernorm"):
        port.set(norm, "forward", lambda latent: latent)


@model_bug("gemma3", "https://github.com/kekzl/imp/pull/459")
def baked_norm_offset_added_again(port: Patcher) -> None:
    """The layers' norms add 1 to their weights as they run, though the GGUF file holds them with the 1 added."""
    for layer in port.layers:
        for norm in layer.children():
            if type(norm) is type(port.decoder.norm):
                port.edit(norm.weight, lambda weight: weight + 1)


@model_bug("phi", "https://github.com/nntile/nntile/pull/376")
def layer_norms_as_rms(port: Patcher) -> None:
    """The layers' LayerNorms are built as RMSNorms, which keep the mean and have no bias; the report had GPT-NeoX."""

    def rms(right: Any, hidden: Tensor) -> Tensor:
        norm = right.__self__
        return nn.functional.rms_norm(hidden, norm.normalized_shape, norm.weight, norm.eps)

    for norm in port.each("input_layernorm"):
        port.wrap(norm, rms)


@model_bug("llama", "https://github.com/mit-han-lab/omniserve/issues/32")
def rms_norms_subtract_mean(port: Patcher) -> None:
    """The layers' RMSNorms run as LayerNorms without a bias, and so take off each row's mean."""
    for norm in port.each("input_layernorm") + port.each("post_attention_layernorm"):
        port.wrap(norm, lambda right, hidden: right(hidden - hidden.mean(-1, keepdim=True)))
