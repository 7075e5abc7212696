"""Ropes and position tables."""

from typing import Any

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import GPT2, model_bug


@model_bug("gemma3", "https://github.com/Blaizzy/mlx-vlm/pull/1709")
def linear_rope_scaling_ignored(port: Patcher) -> None:
    """The global layers rotate without the config's linear scaling."""
    factor = port.config.rope_parameters["full_attention"]["factor"]
    port.edit(port.decoder.rotary_emb.full_attention_inv_freq, lambda frequencies: frequencies * factor)


@model_bug("llama", "https://github.com/lablup/mlxcel/issues/1355")
def llama3_rope_scaling_ignored(port: Patcher) -> None:
    """Llama 3's scaling of the low frequencies is parsed and never used."""
    _plain_frequencies(port)


@model_bug("glm", "https://github.com/ml-explore/mlx-lm/pull/1698")
def partial_rotary_ignored(port: Patcher) -> None:
    """The rope turns the whole head, where the model turns half of it."""
    _plain_frequencies(port)


@model_bug("qwen3_vl_moe", "https://github.com/alibaba/MNN/pull/4133")
def mrope_in_sections(port: Patcher) -> None:
    """Time, height and width each get a run of frequencies, as in Qwen2.5-VL, where they should take turns."""
    rope = port.decoder.rotary_emb

    def in_sections(planes: Tensor) -> Tensor:
        sections = planes.split(rope.mrope_section, -1)
        return torch.cat([section[plane] for plane, section in enumerate(sections)] * 2, -1)

    port.set(rope, "recomposition_frequencies", in_sections)


@model_bug(GPT2, "https://github.com/ml-explore/mlx-lm/pull/93")
def decode_without_position_table(port: Patcher) -> None:
    """The learned positions are added only where a call has more than one token."""

    def prompt_only(right: Any, positions: Tensor) -> Any:
        return right(positions) * (positions.shape[-1] > 1)

    port.wrap(port.decoder.wpe, prompt_only)


def _plain_frequencies(port: Patcher) -> None:
    """Those of the first rope: over the whole head, and unscaled."""
    base, width = port.config.rope_parameters["rope_theta"], port.config.head_dim
    port.edit(port.decoder.rotary_emb.inv_freq, lambda _: base ** -(torch.arange(0, width, 2) / width))
