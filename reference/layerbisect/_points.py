"""Where in a PyTorch module tree each tap is taken. Imports nothing from torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._layers import blocks, first_child, side_by_side, text_layers, tower_layers, tower_of
from ._names import resolve
from ._routers import Router, tapped_router

_NORM_NAMES = ("norm", "final_norm", "final_layernorm", "final_layer_norm", "ln_f", "norm_f", "embedding_norm")
_TABLE_NAMES = ("embed_tokens", "tok_embeddings", "wte", "word_embeddings", "embed_in")
# vLLM never calls its lm_head, but hands it to a logits_processor, which also gathers the ranks' shares.
_GATHERING_HEAD = "logits_processor"
_HEAD_NAMES = (_GATHERING_HEAD, "lm_head", "embed_out", "output")


@dataclass(frozen=True)
class Point:
    module: Any
    is_input: bool = False

    def rows(self, tap: str, values: Any) -> Any:
        """The tap's tensor among the module's arguments by name, or in its output. None if there is none."""
        candidates = values.values() if isinstance(values, Mapping) else values
        candidates = list(candidates) if isinstance(values, Mapping | tuple | list) else [values]
        tensors = [each for each in candidates if hasattr(each, "is_floating_point")]
        if tap != "argmax":
            is_whole = tap in ("ids", "positions") or tap.endswith(".experts")
            tensors = [each for each in tensors if each.is_floating_point() != is_whole]
        if not tensors:
            return None
        hidden = _whole(tensors[0])
        if tap.startswith(("embed", "layer.")):
            hidden = side_by_side(hidden)
        if self.is_input:
            residual = values.get("residual")
        else:  # a norm returns such a pair too, but its first half is all of its output
            residual = tensors[1] if tap.endswith(".out") and len(tensors) == len(candidates) == 2 else None
        if residual is not None and residual.shape == hidden.shape:
            return hidden.float() + _whole(residual).float()
        return hidden


def find_points(model: Any, names: Mapping[str, str], is_distributed: bool) -> dict[str, Point]:
    modules = dict(model.named_modules(remove_duplicate=False))
    sources = resolve(names, [path + end for path in modules for end in ("", ":input")], "module")
    named = {tap: Point(modules[path.removesuffix(":input")], path.endswith(":input")) for tap, path in sources.items()}
    outputs = {tap: point.module for tap, point in named.items() if not point.is_input}
    layers = _numbered(outputs, "layer.{}.out") or dict(enumerate(text_layers(model)))
    tower = _numbered(outputs, "vision.layer.{}.out") or dict(enumerate(tower_layers(model)))
    if not (layers or tower or named):
        raise ValueError('capture found no list of layers; name them, as in names={"stack.{N}": "layer.{N}.out"}')

    points = {f"vision.layer.{index}.out": Point(layer) for index, layer in tower.items()}
    if 0 in tower:
        points["vision.embed"] = Point(tower[0], is_input=True)
        if (whole := tower_of(model, tower[0])) is not None:
            points["pixels"] = Point(whole, is_input=True)
    for index, layer in layers.items():
        points |= {f"layer.{index}.{part}": Point(block) for part, block in (blocks(layer) | {"out": layer}).items()}
    if 0 in layers:
        points["embed"] = Point(layers[0], is_input=True)
        points |= _ending(model, holder_of(model, layers[0]), is_distributed)
    return points | named


def find_routers(points: Mapping[str, Point]) -> dict[int, Router]:
    """The router of each text layer among `points` that has one."""
    layers = _numbered({tap: point.module for tap, point in points.items() if not point.is_input}, "layer.{}.out")
    return {index: router for index, layer in layers.items() if (router := tapped_router(layer))}


def holder_of(model: Any, layer: Any) -> Any:
    """The innermost module around `layer` that is more than a list."""
    return next((module for module in _around(model, layer) if not hasattr(module, "__len__")), model)


def token_embedding(model: Any) -> Any:
    return next((module for path, module in model.named_modules() if path.rpartition(".")[2] in _TABLE_NAMES), None)


def _ending(model: Any, decoder: Any, is_distributed: bool) -> dict[str, Point]:
    # With several ranks, a plain head may hold only its share of the vocabulary.
    head_names = (_GATHERING_HEAD,) if is_distributed else _HEAD_NAMES
    heads = (first_child(module, head_names) for module in [decoder, *_around(model, decoder)])
    # In a few transformers models `lm_head` is only a transform before the head.
    own_head = None if is_distributed else getattr(model, "get_output_embeddings", lambda: None)()
    found = {
        "final_norm": first_child(decoder, _NORM_NAMES),
        "logits": own_head
        if hasattr(own_head, "out_features")
        else next((head for head in heads if head is not None), None),
    }
    return {tap: Point(module) for tap, module in found.items() if module is not None}


def _around(model: Any, inner: Any) -> list[Any]:
    """The modules that hold `inner`, from the inside out."""
    path = next(path for path, module in model.named_modules() if module is inner)
    parts = path.split(".") if path else []
    return [model.get_submodule(".".join(parts[:depth])) for depth in reversed(range(len(parts)))]


def _numbered(modules: dict[str, Any], tap: str) -> dict[int, Any]:
    start, end = tap.split("{}")
    matching = (name for name in modules if name.startswith(start) and name.endswith(end))
    return {int(name.removeprefix(start).removesuffix(end)): modules[name] for name in matching}


def _whole(tensor: Any) -> Any:
    """Gathers a DTensor's shards, and waits for a collective that is still running."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.wait() if hasattr(tensor, "wait") else tensor
