"""Where in a module tree each tap is taken. Imports nothing from torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._arrays import as_f32, is_array, is_float
from ._hooks import Arguments
from ._layers import NORM_NAMES, blocks, first_child, own_text_layers, side_by_side, text_layers, tower_layers, tower_of
from ._mlx import Node
from ._names import numbered, resolve
from ._routers import Router, tapped_router

_TABLE_NAMES = ("embed_tokens", "tok_embeddings", "wte", "word_embeddings", "embed_in")
# vLLM and SGLang never call their lm_head, but hand it to a logits_processor, which also gathers the ranks' shares.
_GATHERING_HEAD = "logits_processor"
_HEAD_NAMES = (_GATHERING_HEAD, "lm_head", "embed_out", "output")
_LOGITS_FIELDS = ("logits", "next_token_logits")


@dataclass(frozen=True)
class TapPoint:
    module: Any
    is_input: bool = False
    method: str = ""  # whose input it is, if not that of the module's call

    def take(self, tap: str, arguments: Arguments, output: Any) -> tuple[Any, Any]:
        """The tap's rows in one call, and the residual that was added to make them. Either may be None."""
        # SGLang's layers return only the MLP's part, and the batch keeps the rest.
        stream = getattr(arguments.get("forward_batch"), "residual_stream", None)
        if stream is not None and tap.startswith("layer.") and tap.endswith(".out") and not self.is_input:
            return stream.snapshot(output), None
        candidates = list(arguments.values()) if self.is_input else _parts(output)
        tensors = list(filter(is_array, candidates))
        if tap != "argmax":
            is_whole = tap in ("ids", "positions") or tap.endswith(".experts")
            tensors = [each for each in tensors if is_float(each) != is_whole]
        if not tensors:
            return None, None
        hidden = _whole(tensors[0])
        if tap.startswith(("embed", "layer.")):
            hidden = side_by_side(hidden)
        if self.is_input:
            residual = arguments.get("residual")
        else:  # a norm returns such a pair too, but its first half is all of its output
            residual = tensors[1] if tap.endswith(".out") and len(tensors) == len(candidates) == 2 else None
        if residual is None or residual.shape != hidden.shape:
            return hidden, None
        residual = _whole(residual)
        return as_f32(hidden) + as_f32(residual), residual


@dataclass
class Points:
    taps: dict[str, TapPoint]
    layers: dict[int, Any]  # the text layers that this process holds
    is_distributed: bool
    is_mlx: bool
    has_whole_head: bool = True  # with several ranks, a plain head may hold only its share of the vocabulary
    not_found: list[str] = field(default_factory=list)

    def entry(self) -> Any:
        """The layer at whose input a call begins, or None."""
        if "embed" in self.taps:
            return self.taps["embed"].module if self.taps["embed"].is_input else None
        return self.layers[min(self.layers)] if self.layers and self.is_distributed else None

    def routers(self) -> dict[int, Router]:
        return {index: router for index, layer in self.layers.items() if (router := tapped_router(layer))}


def find_points(model: Any, names: Mapping[str, str], is_distributed: bool) -> Points:
    modules = dict(model.named_modules(remove_duplicate=False))
    sources = resolve(names, [path + end for path in modules for end in ("", ":input")], "module")
    named = {
        tap: TapPoint(modules[path.removesuffix(":input")], path.endswith(":input")) for tap, path in sources.items()
    }
    outputs = {tap: point.module for tap, point in named.items() if not point.is_input}
    found = own_text_layers(model) if is_distributed else dict(enumerate(text_layers(model)))
    layers = numbered(outputs, "layer.{N}.out") or found
    tower = numbered(outputs, "vision.layer.{N}.out") or dict(enumerate(tower_layers(model)))
    if not (layers or tower or named):
        raise ValueError('capture found no list of layers; name them, as in names={"stack.{N}": "layer.{N}.out"}')

    points = Points(_tower_points(model, tower), layers, is_distributed, isinstance(model, Node))
    if 0 in layers:
        points.taps["embed"] = TapPoint(layers[0], is_input=True)
    for index, layer in layers.items():
        parts = blocks(layer) | {"out": layer}
        points.taps |= {f"layer.{index}.{part}": TapPoint(block) for part, block in parts.items()}
        points.not_found += [f"layer.{index}.{part}" for part in ("attn", "mlp") if part not in parts]
    if layers and (_is_last_stage(model, layers) if is_distributed else 0 in layers):
        _add_ending(points, model, holder_of(model, layers[min(layers)]))
    points.taps |= named
    points.has_whole_head |= "logits" in named
    return points


def holder_of(model: Any, layer: Any) -> Any:
    """The innermost module around `layer` that is more than a list."""
    return next((module for module in _around(model, layer) if not hasattr(module, "__len__")), model)


def text_config(model: Any) -> Any:
    config = getattr(model, "config", None)
    return getattr(config, "text_config", config)


def token_embedding(model: Any) -> Any:
    return next((module for path, module in model.named_modules() if path.rpartition(".")[2] in _TABLE_NAMES), None)


def _tower_points(model: Any, tower: dict[int, Any]) -> dict[str, TapPoint]:
    points = {f"vision.layer.{index}.out": TapPoint(layer) for index, layer in tower.items()}
    if 0 not in tower:
        return points
    points["vision.embed"] = TapPoint(tower[0], is_input=True)
    if isinstance(model, Node):  # MLX's towers are given the pixels with their channels last
        if hasattr(model, "get_input_embeddings"):
            points["pixels"] = TapPoint(model, is_input=True, method="get_input_embeddings")
    elif (whole := tower_of(model, tower[0])) is not None:
        normaliser = first_child(whole, ("input_norm",))  # vLLM's may be given bytes
        points["pixels"] = TapPoint(whole, is_input=True) if normaliser is None else TapPoint(normaliser)
    return points


def _is_last_stage(model: Any, layers: dict[int, Any]) -> bool:
    return max(layers) + 1 >= max(getattr(text_config(model), "num_hidden_layers", 0), len(text_layers(model)))


def _add_ending(points: Points, model: Any, decoder: Any) -> None:
    around = [decoder, *_around(model, decoder)]
    head = next((head for module in around if (head := first_child(module, _HEAD_NAMES)) is not None), None)
    # In a few transformers models `lm_head` is only a transform before the head.
    if hasattr(own_head := getattr(model, "get_output_embeddings", lambda: None)(), "out_features"):
        head = own_head
    elif points.is_mlx and (head is not None or decoder is not model):  # a tied head is no module there
        head = first_child(model, ("language_model",)) or model
    is_gathering = any(first_child(module, (_GATHERING_HEAD,)) is not None for module in around)
    points.has_whole_head = is_gathering or not points.is_distributed
    for tap, module in {"final_norm": first_child(decoder, NORM_NAMES), "logits": head}.items():
        if module is None:
            points.not_found.append(tap)
        else:
            points.taps[tap] = TapPoint(module)


def _around(model: Any, inner: Any) -> list[Any]:
    """The modules that hold `inner`, from the inside out."""
    modules = dict(model.named_modules())
    path = next(path for path, module in modules.items() if module is inner)
    parts = path.split(".") if path else []
    return [modules[".".join(parts[:depth])] for depth in reversed(range(len(parts)))]


def _parts(output: Any) -> list[Any]:
    if isinstance(output, Mapping | tuple | list):
        return list(output.values() if isinstance(output, Mapping) else output)
    return [getattr(output, name) for name in _LOGITS_FIELDS if hasattr(output, name)] or [output]


def _whole(tensor: Any) -> Any:
    """Gathers a DTensor's shards, and waits for a collective that is still running."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.wait() if hasattr(tensor, "wait") else tensor
