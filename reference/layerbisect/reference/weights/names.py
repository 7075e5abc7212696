"""What llama.cpp's files call a checkpoint's tensors."""

import re
from functools import cache
from pathlib import Path

_LAYER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def without_layer(name: str) -> tuple[str, int | None]:
    """The name with `{N}` in place of its first number, and that number."""
    number = _LAYER.search(name)
    return _LAYER.sub("{N}", name, count=1), int(number[0]) if number else None


def gguf_names(name: str, deepstack_layers: list[int]) -> list[str]:
    """The names that a file may use; none if the table lacks the tensor."""
    pattern, layer = without_layer(name)
    stem = re.sub(r"\.(weight|bias)$", "", pattern)
    if "deepstack" in stem and layer is not None and layer < len(deepstack_layers):
        layer = deepstack_layers[layer]
    targets = next((targets for end, *targets in _table() if f".{stem}".endswith(f".{end}")), [])
    return [target.replace("{N}", str(layer)) + pattern.removeprefix(stem) for target in targets]


def is_text(name: str) -> bool:
    return any(not target.startswith(("v.", "mm.")) for target in gguf_names(name, []))


def unwrapped(name: str) -> str:
    """The name without the wrappers that transformers adds and drops as it loads a checkpoint."""
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model", "vision_model"))


@cache
def _table() -> list[list[str]]:
    lines = Path(__file__).with_name("gguf_names.txt").read_text().splitlines()
    return [line.split() for line in lines if line and not line.startswith("#")]
