"""Full attention."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..port import Port
from .registry import HYBRID, QK_NORMED, Draw, bug


def replace_attention(
    port: Port,
    attention: Any,
    sees: Callable[[Tensor, Tensor], Tensor] = lambda query, key: key <= query,
    rescore: Callable[[Tensor], Tensor] = lambda scores: scores,
    tiled: bool = False,
) -> None:
    """Puts a plain kernel in place of transformers'. `sees` takes the row numbers of queries and of keys."""

    def attend(_: Any, queries: Tensor, keys: Tensor, values: Tensor, *__: Any, **named: Any) -> tuple[Tensor, None]:
        heads, key_heads = torch.arange(queries.shape[1]), keys.shape[1]
        shared = heads % key_heads if tiled else heads // (len(heads) // key_heads)
        scores = rescore(queries.float() @ keys[:, shared].float().mT * named["scaling"])
        rows = torch.arange(keys.shape[2])
        weights = scores.masked_fill(~sees(rows[port.start :, None], rows), -torch.inf).softmax(-1)
        return (weights.to(values.dtype) @ values[:, shared]).transpose(1, 2), None

    port.swap_function(attention, "ALL_ATTENTION_FUNCTIONS", SimpleNamespace(get_interface=lambda *_: attend))


@bug("qk-norm-missing", QK_NORMED)
def qk_norm_missing(port: Port, draw: Draw) -> None:
    for attention in draw.blocks("self_attn"):
        _remove_qk_norm(port, attention)


@bug("qk-norm-after-rope", QK_NORMED)
def qk_norm_after_rope(port: Port, draw: Draw) -> None:
    rotate = port.modeling.apply_rotary_pos_emb

    def followed_by(*norms: Any) -> Callable[..., list[Tensor]]:
        return lambda *inputs: [norm(heads) for norm, heads in zip(norms, rotate(*inputs), strict=True)]

    for attention in draw.blocks("self_attn"):
        port.swap_function(attention, "apply_rotary_pos_emb", followed_by(attention.q_norm, attention.k_norm))
        _remove_qk_norm(port, attention)


@bug("attn-scale")
def attn_scale(port: Port, draw: Draw) -> None:
    ratio = draw.number(1 / 16, 16)
    for attention in draw.blocks("self_attn"):
        port.swap(attention, "scaling", attention.scaling * ratio)


@bug("gqa-tiled")
def gqa_tiled(port: Port, draw: Draw) -> None:
    for attention in draw.blocks("self_attn"):
        replace_attention(port, attention, tiled=True)


@bug("window")
def window(port: Port, draw: Draw) -> None:
    size = draw.value(*range(8, 71))
    for attention in draw.blocks("self_attn"):
        replace_attention(port, attention, sees=lambda query, key: (key <= query) & (query - key < size))


@bug("gate-split-flat", HYBRID)
def gate_split_flat(port: Port, draw: Draw) -> None:
    for attention in draw.blocks("self_attn"):
        weight = attention.q_proj.weight
        port.swap_weight(weight, weight.data.unflatten(0, (2, -1, attention.head_dim)).transpose(0, 1).flatten(0, 2))


def _remove_qk_norm(port: Port, attention: Any) -> None:
    port.swap(attention, "q_norm", nn.Identity())
    port.swap(attention, "k_norm", nn.Identity())
