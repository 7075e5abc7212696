"""What the engine's files may call a weight. A name is only the first guess, so none has to be known."""

import re
from collections import defaultdict
from functools import cache

import gguf

_LAYER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_ENDING = re.compile(r"\.(weight|bias)$")
_WRAPPERS = ("model", "language_model", "text_model", "vision_model")
_GGUF_TOWER = ("v.", "mm.", "resampler.")


def without_layer(name: str) -> tuple[str, int | None]:
    """The name with `{N}` in place of its first number, and that number."""
    number = _LAYER.search(name)
    return _LAYER.sub("{N}", name, count=1), int(number[0]) if number else None


def unwrapped(name: str) -> str:
    """The name without the wrappers that transformers and other libraries add and drop as they load a checkpoint."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def gguf_names(name: str, is_text: bool) -> list[str]:
    """The names that llama.cpp has for a weight, in any of its architectures."""
    pattern, layer = without_layer(unwrapped(name).replace("dt_bias", "dt_proj.bias"))
    stem = _ENDING.sub("", pattern)
    parts = stem.split(".")
    for end in (".".join(parts[first:]) for first in range(len(parts))):
        found = [known for known in _gguf_table().get(end, []) if known.startswith(_GGUF_TOWER) != is_text]
        if found and ("{N}" in end) == (layer is not None):
            return [known.replace("{N}", str(layer)) + pattern.removeprefix(stem) for known in found]
    return []


@cache
def _gguf_table() -> dict[str, list[str]]:
    table = defaultdict(list)
    mappings = [gguf.TensorNameMap.mappings_cfg, gguf.TensorNameMap.block_mappings_cfg]
    for tensor, sources in (item for mapping in mappings for item in mapping.items()):
        for source in sources if tensor in gguf.TENSOR_NAMES else ():
            table[unwrapped(source.replace("{bid}", "{N}"))].append(gguf.TENSOR_NAMES[tensor].replace("{bid}", "{N}"))
    return table
