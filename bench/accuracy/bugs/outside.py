"""Bugs that the catalogue lacks, so each must be located and get no name from it. Some resemble one of its faults."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..port import Port
from .attention import replace_attention
from .registry import ANY_TOWER, HYBRID, PICTURED, Draw, bug
from .tower import square_projection

outside = partial(bug, in_catalogue=False)


@outside("tower-biases-lost", ANY_TOWER)
def tower_biases_lost(port: Port, draw: Draw) -> None:
    for name, weight in draw.random.choice(port.tower_layers).named_parameters():
        if name.endswith("bias"):
            port.swap_weight(weight, torch.zeros_like(weight.data))


@outside("tower-norm-uncentred", PICTURED)
def tower_norm_uncentred(port: Port, _: Draw) -> None:
    def uncentred(norm: Any, rows: Tensor) -> Tensor:
        scaled: Tensor = torch.rms_norm(rows, norm.normalized_shape, norm.weight, norm.eps) + norm.bias
        return scaled

    for layer in port.tower_layers:
        for norm in layer.modules():
            if isinstance(norm, torch.nn.LayerNorm):
                port.swap(norm, "forward", partial(uncentred, norm))


@outside("merge-by-columns", PICTURED)
def merge_by_columns(port: Port, _: Draw) -> None:
    weight = square_projection(port).weight
    port.swap_weight(weight, weight.data.unflatten(1, (2, 2, -1)).transpose(1, 2).flatten(1))


@outside("last-head-unwritten")
def last_head_unwritten(port: Port, draw: Draw) -> None:
    for attention in draw.blocks("self_attn"):
        _drop_last_inputs(port, attention.o_proj, attention.head_dim)


@outside("mlp-tail-dropped")
def mlp_tail_dropped(port: Port, draw: Draw) -> None:
    down = draw.one_layer().mlp.down_proj
    _drop_last_inputs(port, down, down.in_features // 6)


@outside("norm-weights-mixed-up")
def norm_weights_mixed_up(port: Port, draw: Draw) -> None:
    layer = draw.one_layer()
    port.swap_weight(layer.post_attention_layernorm.weight, layer.input_layernorm.weight.data)


@outside("mask-sees-next-row")
def mask_sees_next_row(port: Port, draw: Draw) -> None:
    for attention in draw.blocks("self_attn"):
        replace_attention(port, attention, sees=lambda query, key: key <= query + 1)


@outside("scores-soft-capped")
def scores_soft_capped(port: Port, draw: Draw) -> None:
    cap = draw.value(3.0, 5.0)
    for attention in draw.blocks("self_attn"):
        replace_attention(port, attention, rescore=lambda scores: cap * torch.tanh(scores / cap))


@outside("conv-kernel-reversed", HYBRID)
def conv_kernel_reversed(port: Port, draw: Draw) -> None:
    for delta in draw.blocks("linear_attn"):
        port.swap_weight(delta.conv1d.weight, delta.conv1d.weight.data.flip(-1))


def _drop_last_inputs(port: Port, linear: Any, count: int) -> None:
    weights = linear.weight.data.clone()
    weights[:, -count:] = 0
    port.swap_weight(linear.weight, weights)
