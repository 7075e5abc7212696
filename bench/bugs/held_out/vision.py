"""Held-out mistakes in towers, in projectors, and in how their rows reach the text model."""

from typing import Any

import torch
from torch import Tensor, nn

from ..patcher import Patcher, is_decode
from ..registry import model_bug


@model_bug("llava", "https://github.com/ggml-org/llama.cpp/issues/25817")
def tower_one_layer_short(port: Patcher) -> None:
    """The converter and the graph each leave out the tower's last layer, so the projector reads one layer too early."""
    port.set(port.model.config, "vision_feature_layer", port.model.config.vision_feature_layer - 1)


@model_bug("llava", "https://github.com/Blaizzy/mlx-vlm/pull/133")
def image_rows_after_text(port: Patcher) -> None:
    """The picture's rows are joined on after all of the text's, not put where their placeholders are."""
    orders: list[Tensor] = []

    def noted(right: Any, *args: Any, **others: Any) -> Any:
        is_image = right(*args, **others)
        orders.append(is_image[0, :, 0].int().argsort(stable=True))
        return is_image

    def appended(right: Any, inputs_embeds: Tensor, **others: Any) -> Any:
        return right(inputs_embeds=inputs_embeds[:, orders.pop()] if orders else inputs_embeds, **others)

    port.wrap(port.model.model, noted, "get_placeholder_mask")
    port.wrap(port.decoder, appended)


@model_bug("gemma3", "https://github.com/vllm-project/vllm-omni/pull/6702")
def patch_kernel_viewed_by_colour(port: Patcher) -> None:
    """SigLIP's patch kernel is stored pixel by pixel, and the loader views it as if it lay colour by colour."""
    kernel = port.model.model.vision_tower.embeddings.patch_embedding.weight
    port.edit(kernel, lambda right: right.permute(0, 2, 3, 1).contiguous().view(right.shape))


@model_bug("gemma4", "https://github.com/m87-labs/kestrel/pull/163")
def patches_not_centred(port: Patcher) -> None:
    """The patch embedding takes pixels from 0 to 1 as they come, without stretching them to run from -1 to 1."""
    matrix = port.model.model.vision_tower.patch_embedder.input_proj
    port.wrap(matrix, lambda right, centred: right(centred / 2 + 0.5))


@model_bug("gemma4", "https://github.com/quic/efficient-transformers/pull/1163")
def image_mask_not_asked_for(port: Patcher) -> None:
    """A picture's rows see each other both ways, though this checkpoint's config keeps them causal."""
    port.set(port.config, "use_bidirectional_attention", "vision")


@model_bug("qwen2_vl", "https://github.com/huggingface/transformers/pull/39043")
def tower_score_scale_inverted(port: Patcher) -> None:
    """The tower's scores are multiplied by the root of the head's width, where they should be divided by it."""
    for layer in port.tower:
        port.set(layer.attn, "scaling", 1 / layer.attn.scaling)


@model_bug("qwen2_vl", "https://github.com/ggml-org/llama.cpp/issues/13394")
def image_takes_one_position(port: Patcher) -> None:
    """The text goes on one position after a picture's start, not as many as the picture's longer side has rows."""

    def crowded(right: Any, *args: Any, **others: Any) -> tuple[Tensor, Tensor]:
        positions, offsets = right(*args, **others)
        times = positions[0]
        skipped = (times.diff(prepend=times[:, :1]) - 1).clamp(min=0).cumsum(-1)
        return positions - skipped, offsets - skipped[:, -1:]

    port.wrap(port.model.model, crowded, "get_rope_index")


@model_bug("qwen2_5_vl", "https://github.com/vllm-project/vllm/pull/15200")
def tower_never_windowed(port: Patcher) -> None:
    """The tower's mask is built once, from the whole picture's length, and the windowed layers get it too."""
    port.set(port.model.model.visual, "fullatt_block_indexes", list(range(len(port.tower))))


@model_bug("qwen2_5_vl", "https://github.com/ggml-org/llama.cpp/pull/16825")
def causal_mask_by_rope_time(port: Patcher) -> None:
    """The causal mask compares M-RoPE's times, which a picture's rows share, so each sees those after it."""

    def by_time(right: Any, inputs_embeds: Tensor, position_ids: Tensor, **others: Any) -> Any:
        if not is_decode(inputs_embeds):
            times = position_ids[-3]
            is_later = times[:, None, None, :] > times[:, None, :, None]
            mask = inputs_embeds.new_zeros(is_later.shape).masked_fill(is_later, -torch.inf)
            others["attention_mask"] = {"full_attention": mask}
        return right(inputs_embeds=inputs_embeds, position_ids=position_ids, **others)

    port.wrap(port.decoder, by_time)


@model_bug("qwen3_vl", "https://github.com/lablup/mlxcel/pull/921")
def tower_gelu_exact(port: Patcher) -> None:
    """The tower's MLPs use the exact GELU, as its mergers do, where the config asks for the tanh form."""
    for layer in port.tower:
        port.set(layer.mlp, "act_fn", nn.GELU())


@model_bug("qwen3_vl", "https://github.com/ggml-org/llama.cpp/pull/19936")
def tower_rope_within_halves(port: Patcher) -> None:
    """The tower uses another model's 2D rope, which turns neighbouring channels within each half of a head."""

    def within_halves(right: Any, query: Tensor, key: Tensor, *angles: Tensor) -> Any:
        return right(*(heads.unflatten(-1, (-1, 2)).mT.flatten(-2) for heads in (query, key)), *angles)

    port.wrap(port.code, within_halves, "apply_rotary_pos_emb_vision")


@model_bug("qwen3_vl_moe", "https://github.com/Blaizzy/mlx-vlm/pull/1872")
def deepstack_restarts_each_chunk(port: Patcher) -> None:
    """Each chunk of a prefill takes its deepstack features from the picture's start, not from where it has got to."""
    chunk = port.draw.randint(8, 18)

    def restarted(right: Any, hidden: Tensor, is_image: Tensor, features: Tensor) -> Any:
        counts = [int(part.sum()) for part in is_image.split(chunk, -1)]
        return right(hidden, is_image, torch.cat([features[:count] for count in counts]))

    port.wrap(port.decoder, restarted, "_deepstack_process")


@model_bug("lfm2_vl", "https://github.com/vllm-project/vllm/pull/52932")
def patches_in_block_order(port: Patcher) -> None:
    """The patches arrive one merged block after another, and the position table and the merger read them row by row."""
    side = port.model.config.downsample_factor

    def by_block(right: Any, pixel_values: Tensor, spatial_shapes: Tensor, **others: Any) -> Any:
        packed = pixel_values.clone()
        for patches, (height, width) in zip(packed, spatial_shapes.tolist(), strict=True):
            order = torch.arange(height * width).view(height // side, side, width // side, side).transpose(1, 2)
            patches[: height * width] = patches[order.flatten()]
        return right(pixel_values=packed, spatial_shapes=spatial_shapes, **others)

    port.wrap(port.model.model.vision_tower, by_block)


@model_bug("internvl", "https://github.com/sgl-project/sglang/pull/12367")
def pixel_shuffle_first_version(port: Patcher) -> None:
    """The first version of InternVL's pixel shuffle is used, which leaves each tile's rows and columns swapped."""

    def transposed(right: Any, *args: Any, **others: Any) -> Any:
        return right(*args, **others).transpose(1, 2)

    port.wrap(port.model.model, transposed, "pixel_shuffle")


@model_bug("hunyuan_vl", "https://github.com/vllm-project/vllm-omni/pull/1784")
def image_axes_take_turns(port: Patcher) -> None:
    """Height and width take turns in the rope's channels, not a run each; in the report it was the port with runs."""
    rope = port.decoder.rotary_emb
    *_, width, height, _ = range(len(rope.mrope_section))
    axes = torch.repeat_interleave(2 * torch.tensor(rope.mrope_section))
    channels = torch.arange(len(axes))
    axes = torch.where((axes == width) | (axes == height), height - channels % 2, axes)
    port.set(rope, "recomposition_frequencies", lambda waves: waves.tile(2).movedim(0, -2)[..., axes, channels])
