"""Finds the parts of a module tree that taps sit on, by their structure. Imports nothing from torch."""

import math
import re
from typing import Any

_STACK_NAMES = ("layers", "blocks", "h", "layer", "resblocks")
NORM_NAMES = ("norm", "final_norm", "final_layernorm", "final_layer_norm", "ln_f", "norm_f", "embedding_norm")
_VISION = re.compile(r"vision|visual|vpm|vit\b|image", re.IGNORECASE)
_NEITHER = re.compile(r"audio|speech|apm|tts|mtp|perceiver|resampler|connector|projector|qformer", re.IGNORECASE)
_MIXER_NAMES = ("mixer", "mamba", "conv", "temporal_block")  # state space and convolution blocks, in its place
_ATTENTION_NAMES = ("self_attn", "linear_attn", "attn", "attention", "self_attention", *_MIXER_NAMES)
_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "mlp_block")


def text_layers(model: Any) -> list[Any]:
    """The text model's layers in order; empty if there is no list of layers outside the vision and audio parts."""
    return list(_largest_stack(model, in_tower=False))


def own_text_layers(model: Any) -> dict[int, Any]:
    """The text layers that one stage of a pipeline holds, by their numbers in the whole model.

    A stage leaves the others out of its list, or keeps stand-ins without weights in their places.
    """
    stack = _largest_stack(model, in_tower=False)
    layers = {int(name): layer for name, layer in (stack.named_children() if stack else []) if _size(layer) > 0}
    stated = [_stated_number(layer) for layer in layers.values()]
    if None in stated or len(set(stated)) < len(stated) or len(layers) < len(stack):
        return layers
    return {number: layer for number, layer in zip(stated, layers.values(), strict=True) if number is not None}


def tower_layers(model: Any) -> list[Any]:
    """The vision tower's layers in order; empty if there is no tower."""
    return list(_largest_stack(model, in_tower=True))


def tower_of(model: Any, layer: Any) -> Any:
    """The outermost module of the vision part around a tower's layer, which is given the pixels; or None."""
    around = (
        module for path, module in model.named_modules() if _VISION.search(path) and not hasattr(module, "__len__")
    )
    return next((module for module in around if any(inner is layer for inner in list(module.modules())[1:])), None)


def blocks(layer: Any) -> dict[str, Any]:
    """The modules whose outputs a layer adds to its residual, under `attn` and `mlp`, as far as they can be found."""
    found = {"attn": first_child(layer, _ATTENTION_NAMES), "mlp": first_child(layer, _MLP_NAMES)}
    if hasattr(layer, "post_feedforward_layernorm"):  # Gemma and OLMo normalise each block's output before the add
        found = {"attn": first_child(layer, ("post_attention_layernorm",)), "mlp": layer.post_feedforward_layernorm}
    return {part: module for part, module in found.items() if module is not None}


def side_by_side(hidden: Any) -> Any:
    """Joins residual streams into rows. They come as 1 x rows x streams x hidden, or streams x 1 x rows x hidden."""
    if hidden.ndim != 4 or 1 not in hidden.shape[:2]:
        return hidden
    return (hidden[0] if len(hidden) == 1 else hidden[:, 0].swapaxes(0, 1)).flatten(1)


def is_text_stack(path: str) -> bool:
    """Whether a list of this path would hold the text model's layers."""
    return _is_stack(path) and not _VISION.search(path)


def _is_stack(path: str) -> bool:
    return path.rpartition(".")[2] in _STACK_NAMES and not _NEITHER.search(path)


def _largest_stack(model: Any, in_tower: bool) -> Any:
    lists = ((path, module) for path, module in model.named_modules() if hasattr(module, "__len__"))
    stacks = [module for path, module in lists if _is_stack(path) and is_text_stack(path) != in_tower]
    return max(stacks, key=_size, default=[])


def _size(module: Any) -> int:
    return sum(math.prod(weight.shape) for weight in module.parameters())


def _stated_number(layer: Any) -> int | None:
    numbers = (getattr(part, name, None) for part in layer.modules() for name in ("layer_idx", "layer_id"))
    return next((number for number in numbers if isinstance(number, int)), None)


def first_child(module: Any, names: tuple[str, ...]) -> Any:
    children = dict(module.named_children())
    return next((children[name] for name in names if name in children), None)
