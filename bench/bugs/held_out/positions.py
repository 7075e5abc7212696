"""Ropes, position ids and position tables."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bench import GPT2

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("gemma3", "https://github.com/NVIDIA/TensorRT-Model-Connect/pull/1304")
def global_base_in_sliding_layers(port: Patcher) -> None:
    """The sliding layers rotate with the global layers' base, not with their own."""
    base = port.config.rope_parameters["full_attention"]["rope_theta"]
    table = port.decoder.rotary_emb.sliding_attention_inv_freq
    port.edit(table, lambda _: base ** -(torch.arange(len(table)) / len(table)))


@model_bug("smollm3", "https://github.com/onnxruntime/mobius/pull/233")
def rope_layers_inverted(port: Patcher) -> None:
    """A 1 in `no_rope_layers` is read as no rope, so only the layers that should have none are rotated."""
    for attention in port.each("self_attn"):
        port.set(attention, "use_rope", not attention.use_rope)


@model_bug("qwen3_5_text", "https://github.com/pie-project/pie/issues/602")
def partial_rope_spread_over_head(port: Patcher) -> None:
    """The partial rope takes its frequencies and the distance within a pair from the head's width, not its own."""
    table, head = port.decoder.rotary_emb.inv_freq, port.config.head_dim
    is_turned = torch.arange(head) % (head // 2) < len(table)
    turned_first = torch.cat([torch.arange(head)[is_turned], torch.arange(head)[~is_turned]])

    def spread(right: Any, query: Tensor, key: Tensor, *angles: Tensor) -> Any:
        return right(query[..., turned_first], key[..., turned_first], *angles)

    port.edit(table, lambda frequencies: frequencies ** (2 * len(table) / head))
    port.wrap(port.code, spread, "apply_rotary_pos_emb")


@model_bug("hunyuan_v1_dense", "https://github.com/lablup/mlxcel/issues/1324")
def rope_positions_doubled(port: Patcher) -> None:
    """The rope's scale of positions falls back on 2 where it should be 1; the report's model was InternLM3."""
    port.edit(port.decoder.rotary_emb.inv_freq, lambda frequencies: frequencies * 2)


@model_bug("llama", "https://github.com/NVIDIA-NeMo/Automodel/pull/2549")
def rope_frequencies_in_bf16(port: Patcher) -> None:
    """A cast of the whole model also rounds the rope's frequencies to bf16."""
    port.edit(port.decoder.rotary_emb.inv_freq, lambda frequencies: frequencies.bfloat16().clone())


@model_bug("ministral3", "https://github.com/GaijinEntertainment/daScript/pull/3479")
def yarn_beta_not_read(port: Patcher) -> None:
    """YaRN's `beta_fast` is a constant of the port's, larger than the config's, so the ramp starts too early."""
    rope = port.config.rope_parameters
    port.set(port.config, "rope_parameters", rope | {"beta_fast": rope["beta_fast"] * port.draw.uniform(4, 12)})
    port.edit(port.decoder.rotary_emb.inv_freq, lambda _: ROPE_INIT_FUNCTIONS["yarn"](port.config)[0])


@model_bug("olmo3", "https://github.com/sgl-project/sglang/pull/26187")
def yarn_settings_not_found(port: Patcher) -> None:
    """YaRN's settings are looked for under an old key, so the rope is a plain one; the report's model was LFM2."""
    rope = port.decoder.rotary_emb
    port.wrap(rope, lambda right, hidden, positions, _: right(hidden, positions, "sliding_attention"))


@model_bug(GPT2, "https://github.com/PrimeIntellect-ai/prime-rl/pull/1545")
def positions_counted_from_one(port: Patcher) -> None:
    """Positions are counted from 1, so each token gets the next one's row of the position table."""
    port.wrap(port.decoder.wpe, lambda right, positions: right(positions + 1))
