"""Scores, masks, and the recurrences that stand in for attention."""

import math
from typing import Any

import torch
from torch import Tensor

from bench import GPT2

from ..patcher import Patcher
from ..registry import model_bug


@model_bug(GPT2, "https://github.com/TransformerLensOrg/TransformerLens/pull/27")
def scores_divided_by_layer_number(port: Patcher) -> None:
    """Each layer divides its scores by its own number; in the report it was the port that lacked this."""
    for number, attention in enumerate(port.each("attn"), 1):
        port.set(attention, "scaling", attention.scaling / number)


@model_bug("gemma2", "https://github.com/ml-explore/mlx-swift-examples/pull/99")
def scores_not_capped(port: Patcher) -> None:
    """The attention's scores go to the softmax without their soft cap."""
    for attention in port.each("self_attn"):
        port.set(attention, "attn_logit_softcapping", None)


@model_bug("gemma2", "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4875")
def window_in_the_other_layers(port: Patcher) -> None:
    """Layers are counted from 1 where the window is given out, so the sliding and the global ones change places."""
    port.set(port.config, "layer_types", port.config.layer_types[1:] + port.config.layer_types[:1])
    for attention, kind in zip(port.each("self_attn"), port.config.layer_types, strict=True):
        port.set(attention, "sliding_window", port.config.sliding_window if kind == "sliding_attention" else None)


@model_bug("qwen3_5_text", "https://github.com/dogkeeper886/ollama37/issues/21")
def delta_rule_as_plain_scan(port: Patcher) -> None:
    """The linear layers run Mamba's scan, which writes each value without taking off what the state holds for it."""

    def scan(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **others: Any) -> Any:
        groups, width = value.shape[2] // key.shape[2], key.shape[-1]
        query, key = (port.code.l2norm(each.float()).repeat_interleave(groups, 2) for each in (query, key))
        state, outputs = 0.0 if others["initial_state"] is None else others["initial_state"], []
        for row in range(value.shape[1]):
            written = key[:, row, :, :, None] * (value * beta[..., None])[:, row, :, None]
            state = state * g[:, row, :, None, None].exp() + written
            outputs.append((state * query[:, row, :, :, None]).sum(-2) * width**-0.5)
        return torch.stack(outputs, 1).type_as(value), state

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        port.set(port.code, name, scan)


@model_bug("nemotron_h", "https://github.com/onnxruntime/mobius/pull/97")
def step_bias_initialised_again(port: Patcher) -> None:
    """Mamba's `dt_bias` is given its random starting values after the checkpoint has been loaded."""
    bounds = math.log(port.config.time_step_min), math.log(port.config.time_step_max)

    def fresh(bias: Tensor) -> Tensor:
        return torch.tensor([port.draw.uniform(*bounds) for _ in bias]).exp().expm1().log()

    for mixer in port.each("mixer"):
        if hasattr(mixer, "dt_bias"):
            port.edit(mixer.dt_bias, fresh)
