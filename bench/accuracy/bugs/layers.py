"""Norms, the MLP, linear attention and the head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ..port import Port
from .registry import HYBRID, UNTIED, Draw, bug


@bug("norm-offset-missing", HYBRID)
def norm_offset_missing(port: Port, draw: Draw) -> None:
    _offset_norms(port, draw, -1)


@bug("norm-offset-twice", HYBRID)
def norm_offset_twice(port: Port, draw: Draw) -> None:
    _offset_norms(port, draw, 1)


@bug("norm-eps")
def norm_eps(port: Port, draw: Draw) -> None:
    eps = draw.number(1e-7, 1e-1, healthy=port.text.config.rms_norm_eps)
    for norm in _norms(port, draw):
        port.swap(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", eps)


@bug("activation")
def activation(port: Port, draw: Draw) -> None:
    name = draw.value("gelu", "gelu_tanh", "quick_gelu", "relu")
    for mlp in draw.blocks("mlp"):
        port.swap(mlp, "act_fn", ACT2FN["gelu_pytorch_tanh" if name == "gelu_tanh" else name])


@bug("gate-up-swapped")
def gate_up_swapped(port: Port, draw: Draw) -> None:
    for mlp in draw.blocks("mlp"):
        gate, up = mlp.gate_proj, mlp.up_proj
        port.swap(mlp, "gate_proj", up)
        port.swap(mlp, "up_proj", gate)


@bug("delta-decay-exp-twice", HYBRID)
def delta_decay_exp_twice(port: Port, draw: Draw) -> None:
    sign = 1 if draw.form("stored as exp", "stored as -exp") == "stored as exp" else -1
    for delta in draw.blocks("linear_attn"):
        port.swap_weight(delta.A_log, sign * delta.A_log.data.float().exp())


@bug("delta-heads-tiled", HYBRID)
def delta_heads_tiled(port: Port, draw: Draw) -> None:
    def tiled(rule: Any) -> Callable[..., Any]:
        def run(queries: Tensor, keys: Tensor, values: Tensor, **named: Any) -> Any:
            shared = torch.arange(values.shape[2]) % keys.shape[2]
            return rule(queries[:, :, shared], keys[:, :, shared], values, **named)

        return run

    for delta in draw.blocks("linear_attn"):
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            port.swap_function(delta, name, tiled(getattr(port.modeling, name)))


@bug("delta-l2-mean", HYBRID)
def delta_l2_mean(port: Port, draw: Draw) -> None:
    for delta in draw.blocks("linear_attn"):
        port.swap_function(delta, "l2norm", lambda heads, dim, eps: torch.rms_norm(heads, [heads.shape[dim]], eps=eps))


@bug("f16-overflow")
def f16_overflow(port: Port, draw: Draw) -> None:
    """None of the models comes near 65504, so one MLP's largest outputs are treated as if they had passed it."""

    def overflow(rows: Tensor) -> Tensor:
        return torch.where(rows.abs() > 0.9 * rows.abs().max(), rows * torch.inf, rows)

    port.after(draw.one_layer().mlp, overflow)


@bug("head-tied", UNTIED)
def head_tied(port: Port, _: Draw) -> None:
    port.swap_weight(port.model.lm_head.weight, port.text.embed_tokens.weight.data)


@bug("final-norm-missing")
def final_norm_missing(port: Port, _: Draw) -> None:
    port.swap(port.text, "norm", nn.Identity())


def _norms(port: Port, draw: Draw) -> list[Any]:
    """A mistake in every layer is one in the shared norm code, so the final norm has it too."""
    layers = draw.layers()
    norms = [part for layer in layers for part in layer.modules() if "RMSNorm" in type(part).__name__]
    return [*norms, port.text.norm] if len(layers) == len(port.layers) else norms


def _offset_norms(port: Port, draw: Draw, offset: int) -> None:
    for norm in _norms(port, draw):
        if type(norm) is type(port.text.norm):  # the gated norm of linear attention has no offset
            port.swap_weight(norm.weight, norm.weight.data.float() + offset)
