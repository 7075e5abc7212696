"""Ropes, position ids and position tables."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bench import GPT2, GRANITE

from ..patcher import Patcher
from ..registry import model_bug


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


@model_bug("olmo3", "https://github.com/huggingface/transformers/pull/45945")
def yarn_in_sliding_layers(port: Patcher) -> None:
    """Every layer gets the scaled rope, which is meant for those with full attention alone."""
    port.wrap(port.decoder.rotary_emb, lambda right, hidden, positions, _: right(hidden, positions, "full_attention"))


@model_bug("phi3", "https://github.com/lablup/mlxcel/issues/1358")
def long_factors_always(port: Patcher) -> None:
    """LongRoPE's frequencies come from `long_factor` even where the prompt is short."""
    rope = port.config.rope_parameters
    ratios = torch.tensor(rope["short_factor"]) / torch.tensor(rope["long_factor"])
    for table in (port.decoder.rotary_emb.inv_freq, port.decoder.rotary_emb.original_inv_freq):
        port.edit(table, lambda frequencies: frequencies * ratios)


@model_bug("phi", "https://github.com/vllm-project/vllm/pull/9503")
def rope_base_not_read(port: Patcher) -> None:
    """The rope's base is a constant of the port's, not the config's `rope_theta`."""
    ratio, table = port.draw.uniform(2, 60), port.decoder.rotary_emb.inv_freq
    port.edit(table, lambda frequencies: frequencies * ratio ** (torch.arange(len(table)) / len(table)))


@model_bug("hunyuan_vl", "https://github.com/vllm-project/vllm/pull/29425")
def image_heights_zeroed(port: Patcher) -> None:
    """The positions of image rows have their height set to 0, where their time should be."""

    def level(right: Any, *args: Any, **others: Any) -> Tensor:
        widths, heights = right(*args, **others)
        return torch.stack([widths, torch.zeros_like(heights)])

    port.wrap(port.model.model, level, "get_vision_position_ids")


@model_bug(GRANITE, "https://github.com/ggml-org/llama.cpp/pull/7481")
def rope_pairs_neighbours(port: Patcher) -> None:
    """The rope pairs neighbouring channels, though q and k are laid out for pairs half a head apart."""

    def neighbours(right: Any, query: Tensor, key: Tensor, *angles: Tensor) -> Any:
        return right(*(torch.cat([heads[..., ::2], heads[..., 1::2]], -1) for heads in (query, key)), *angles)

    port.wrap(port.code, neighbours, "apply_rotary_pos_emb")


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


@model_bug("gpt_oss", "https://github.com/vllm-project/vllm/pull/28244")
def yarn_range_rounded(port: Patcher) -> None:
    """The ends of YaRN's ramp are rounded to whole channels, though the config sets `truncate` to false."""
    port.set(port.config, "rope_parameters", port.config.rope_parameters | {"truncate": True})
    port.edit(port.decoder.rotary_emb.inv_freq, lambda _: ROPE_INIT_FUNCTIONS["yarn"](port.config)[0])


@model_bug("ministral3", "https://github.com/paiml/aprender/pull/2161")
def yarn_on_ntk_base(port: Patcher) -> None:
    """YaRN starts from frequencies whose base has been raised as in NTK scaling, not from the model's own."""
    table, factor = port.decoder.rotary_emb.inv_freq, port.config.rope_parameters["factor"]
    port.edit(table, lambda frequencies: frequencies / factor ** torch.linspace(0, 1, len(table)))


@model_bug("deepseek_v3", "https://github.com/apache/tvm/pull/18576")
def yarn_factor_inside_power(port: Patcher) -> None:
    """YaRN's interpolated frequencies multiply the base by the factor, where they should be divided by it."""
    rope, table = port.config.rope_parameters, port.decoder.rotary_emb.inv_freq
    exponents = -torch.arange(len(table)) / len(table)
    plain, stretched = rope["rope_theta"] ** exponents, (rope["rope_theta"] * rope["factor"]) ** exponents
    ramp = (1 - table / plain) / (1 - 1 / rope["factor"])
    port.edit(table, lambda _: torch.lerp(plain, stretched, ramp))


@model_bug("phi3", "https://github.com/pytorch/executorch/pull/19235")
def longrope_as_plain_rope(port: Patcher) -> None:
    """LongRoPE is run as a plain rope, without its scale of the cosines and sines or its short factors."""
    rope, factors = port.decoder.rotary_emb, torch.tensor(port.config.rope_parameters["short_factor"])
    port.set(rope, "attention_scaling", 1.0)
    for table in (rope.inv_freq, rope.original_inv_freq):
        port.edit(table, lambda frequencies: frequencies * factors)


@model_bug("phi", "https://github.com/huggingface/text-generation-inference/pull/1442")
def rope_width_from_head_count(port: Patcher) -> None:
    """The slice of each head that the rope turns is as wide as the number of heads, not as the rotary width."""
    width = port.config.num_attention_heads
    port.edit(port.decoder.rotary_emb.inv_freq, lambda frequencies: frequencies[: width // 2].clone())
    for attention in port.each("self_attn"):
        port.set(attention, "rotary_ndims", width)


@model_bug("qwen2", "https://github.com/lablup/mlxcel/issues/1688")
def rope_counts_heads(port: Patcher) -> None:
    """The rope runs before heads and rows are transposed, so it takes a head's index for the position."""
    heads = torch.arange(port.config.num_attention_heads)

    def by_head(right: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            right(each, each, cos[:, : each.shape[1]], sin[:, : each.shape[1]], unsqueeze_dim=2)[0]
            for each in (query, key)
        )

    port.wrap(port.decoder.rotary_emb, lambda right, hidden, position_ids: right(hidden, position_ids[:, :1] + heads))
    port.wrap(port.code, by_head, "apply_rotary_pos_emb")


def _plain_frequencies(port: Patcher) -> None:
    """Those of the first rope: over the whole head, and unscaled."""
    base, width = port.config.rope_parameters["rope_theta"], port.config.head_dim
    port.edit(port.decoder.rotary_emb.inv_freq, lambda _: base ** -(torch.arange(0, width, 2) / width))
