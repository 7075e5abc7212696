"""Finds the parts of a PyTorch module tree that taps sit on, by their structure. Imports nothing from torch."""

import re
from typing import Any

_STACK_NAMES = ("layers", "blocks", "h", "layer", "resblocks")
_VISION = re.compile(r"vision|visual|vpm|vit\b|image", re.IGNORECASE)
_NEITHER = re.compile(r"audio|speech|apm|tts|mtp|perceiver|resampler|connector|projector|qformer", re.IGNORECASE)
_MIXER_NAMES = ("mixer", "mamba", "conv", "temporal_block")  # state space and convolution blocks, in its place
_ATTENTION_NAMES = ("self_attn", "linear_attn", "attn", "attention", "self_attention", *_MIXER_NAMES)
_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "mlp_block")


def text_layers(model: Any) -> list[Any]:
    """The text model's layers in order; empty if there is no list of layers outside the vision and audio parts."""
    return _largest([stack for path, stack in _stacks(model) if not _VISION.search(path)])


def tower_layers(model: Any) -> list[Any]:
    """The vision tower's layers in order; empty if there is no tower."""
    return _largest([stack for path, stack in _stacks(model) if _VISION.search(path)])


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
    return (hidden[0] if len(hidden) == 1 else hidden[:, 0].transpose(0, 1)).flatten(1)


def _stacks(model: Any) -> list[tuple[str, Any]]:
    return [
        (path, module)
        for path, module in model.named_modules()
        if path.rpartition(".")[2] in _STACK_NAMES and hasattr(module, "__len__") and not _NEITHER.search(path)
    ]


def _largest(stacks: list[Any]) -> list[Any]:
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[]))


def first_child(module: Any, names: tuple[str, ...]) -> Any:
    children = dict(module.named_children())
    return next((children[name] for name in names if name in children), None)
