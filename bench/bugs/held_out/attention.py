"""Scores, masks, heads, and the recurrences that stand in for attention."""

import math
from typing import Any

import torch
from torch import Tensor

from bench import GRANITE

from ..patcher import Patcher
from ..registry import model_bug
from ..reported.common import wrap_attention_kernel


@model_bug("gemma4", "https://github.com/zzhhjjj/gemma-triton-flash-attn/issues/6")
def unscaled_scores_scaled(port: Patcher) -> None:
    """Scores are divided by the root of the head's width, where the model leaves them unscaled."""
    _usual_scale(port)


@model_bug(GRANITE, "https://github.com/huggingface/transformers/pull/44397")
def score_scale_not_passed(port: Patcher) -> None:
    """The attention isn't passed the config's scale and falls back on its default; the report's model was GPT-2."""
    _usual_scale(port)


@model_bug("deepseek_v2", "https://github.com/NVIDIA/Megatron-LM/issues/1501")
def latent_scores_scaled_by_model_width(port: Patcher) -> None:
    """The scores' scale takes a head to be the model's width over the number of heads, though it is wider."""
    for attention in port.each("self_attn"):
        port.set(attention, "scaling", (port.config.hidden_size / port.config.num_attention_heads) ** -0.5)


@model_bug("mistral", "https://github.com/unslothai/unsloth/pull/8253")
def window_never_passed(port: Patcher) -> None:
    """The sliding window never reaches the attention, so each row sees all the rows before it."""
    port.set(port.config, "sliding_window", None)


@model_bug("qwen2", "https://github.com/huggingface/transformers/issues/38002")
def disabled_window_applied(port: Patcher) -> None:
    """Every layer is given a sliding window, though `use_sliding_window` is false."""
    window = port.draw.randint(10, 45)

    def windowed(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **others: Any) -> Any:
        keys = torch.arange(key.shape[2])
        distances = keys[-query.shape[2] :, None] - keys
        unseen = (distances < 0) | (distances >= window)
        mask = query.new_zeros(1, 1, *unseen.shape).masked_fill(unseen, -torch.inf)
        return right(module, query, key, value, mask, **others)

    wrap_attention_kernel(port, windowed)


@model_bug("bloom", "https://github.com/meta-pytorch/attention-gym/pull/86")
def alibi_sign_flipped(port: Patcher) -> None:
    """ALiBi's bias has the wrong sign, so it favours the farthest keys."""
    for attention in port.each("self_attention"):
        port.wrap(attention, lambda right, *args, alibi, **others: right(*args, alibi=-alibi, **others))


@model_bug("qwen3_5_text", "https://github.com/QuixiAI/SlimServe/pull/12")
def delta_key_heads_mispaired(port: Patcher) -> None:
    """The delta rule and the file disagree on whether value heads are grouped or tiled over the key heads."""
    groups = port.config.linear_num_value_heads // port.config.linear_num_key_heads

    def tiled(right: Any, query: Tensor, key: Tensor, *args: Any, **others: Any) -> Any:
        return right(query.tile(groups, 1), key.tile(groups, 1), *args, **others)

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        port.wrap(port.code, tiled, name)


@model_bug("mamba2", "https://github.com/huggingface/transformers/pull/37533")
def scan_groups_tiled(port: Patcher) -> None:
    """The prefill's scan repeats the groups of B and C as a whole list, so some heads get another group's."""
    repeats = port.config.num_heads // port.config.n_groups

    def tiled(right: Any, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **others: Any) -> Any:
        return right(x, dt, a, b.tile(repeats, 1), c.tile(repeats, 1), **others)

    port.wrap(port.code, tiled, "mamba2_chunk_scan")


@model_bug("nemotron_h", "https://github.com/ml-explore/mlx-lm/pull/1026")
def step_clamped_from_below(port: Patcher) -> None:
    """Mamba's step is never let below `time_step_min`, which is meant only for drawing the starting weights."""
    least = math.log(math.expm1(port.config.time_step_min))  # before the softplus

    def clamp(mixer: Any) -> None:
        def clamped(right: Any, hidden: Tensor) -> Tensor:
            rest, steps = right(hidden).tensor_split([-len(mixer.dt_bias)], -1)
            return torch.cat([rest, steps.maximum((least - mixer.dt_bias).type_as(steps))], -1)

        port.wrap(mixer.in_proj, clamped)

    for mixer in port.each("mixer"):
        if hasattr(mixer, "dt_bias"):
            clamp(mixer)


def _usual_scale(port: Patcher) -> None:
    for attention in port.each("self_attn"):
        port.set(attention, "scaling", attention.head_dim**-0.5)
