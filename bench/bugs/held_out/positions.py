"""Ropes and position ids."""

import math
from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("smollm3", "https://github.com/pytorch/executorch/issues/22043")
def rope_in_every_layer(port: Patcher) -> None:
    """The layers that should have no rope are rotated like the others."""
    for attention in port.each("self_attn"):
        port.set(attention, "use_rope", True)


@model_bug("gemma4", "https://github.com/aws-neuron/neuronx-distributed-inference/pull/106")
def proportional_rope_as_partial(port: Patcher) -> None:
    """The global layers' proportional rope is built as a partial one, over a run of channels at the head's start."""
    rope = port.config.rope_parameters["full_attention"]
    head = 2 * len(port.decoder.rotary_emb.full_attention_inv_freq)
    width = int(head * rope["partial_rotary_factor"])
    frequencies = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)

    def narrow_table(right: Any, hidden: Tensor, positions: Tensor, layer_type: str) -> Any:
        if layer_type != "full_attention":
            return right(hidden, positions, layer_type)
        angles = (positions[..., None] * frequencies).tile(2)
        return angles.cos().type_as(hidden), angles.sin().type_as(hidden)

    def partial(right: Any, x: Tensor, cos: Tensor, sin: Tensor, **others: Any) -> Tensor:  # the tower passes `x=`
        turned = cos.shape[-1]
        return torch.cat([right(x[..., :turned], cos, sin, **others), x[..., turned:]], -1)

    port.wrap(port.decoder.rotary_emb, narrow_table)
    port.wrap(port.code, partial, "apply_rotary_pos_emb")


@model_bug("ministral3", "https://github.com/sgl-project/sglang/pull/22711")
def yarn_mscale_not_cancelled(port: Patcher) -> None:
    """YaRN scales the cosines and sines by its usual factor, which the config's `mscale_all_dim` should cancel."""
    port.set(port.decoder.rotary_emb, "attention_scaling", 1 + 0.1 * math.log(port.config.rope_parameters["factor"]))


@model_bug("qwen3_vl", "https://github.com/ml-explore/mlx-lm/pull/1768")
def image_positions_in_a_line(port: Patcher) -> None:
    """Image rows are counted one after another, like text, and get no time, height and width."""

    def counted(right: Any, *args: Any, **others: Any) -> tuple[Tensor, Tensor]:
        positions, offsets = right(*args, **others)
        return torch.arange(positions.shape[-1]).expand_as(positions), torch.zeros_like(offsets)

    port.wrap(port.model.model, counted, "get_rope_index")


@model_bug("qwen2_vl", "https://github.com/Blaizzy/mlx-vlm/pull/1621")
def mrope_offset_not_saved(port: Patcher) -> None:
    """The prefill doesn't save how many fewer positions than rows a picture takes, so decode steps lie too far on."""

    def forgetful(right: Any, *args: Any, **others: Any) -> tuple[Tensor, Tensor]:
        positions, offsets = right(*args, **others)
        return positions, torch.zeros_like(offsets)

    port.wrap(port.model.model, forgetful, "get_rope_index")
