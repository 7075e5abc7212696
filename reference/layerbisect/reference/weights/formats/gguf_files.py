"""llama.cpp's files."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from ...arithmetic import Kernel
from ...errors import blame
from ...grids import BLOCK, Grid
from ..conversion import KNOWN_ARCHITECTURES
from ..entry import FLOATS, Entry, Files, Type
from . import ADVICE, refuse_twice

_PART = re.compile(r"-[0-9]{5}(-of-[0-9]{5}\.gguf)$")
_NO_WEIGHTS = ("rope_", "v.tok_embd_sep")  # made from the config, and copied from the embedding table
# The projectors whose tensors the converter only renames. It numbers deepstack mergers by their place in the tower.
_KNOWN_PROJECTORS = ("idefics3", "qwen3vl_merger", "minicpmv4_6", "minicpmv4_7")


def read(paths: list[Path]) -> Files:
    readers = []
    for path in paths + _other_parts(paths):
        with blame(f"{path}: can't be read", ADVICE):
            reader = gguf.GGUFReader(path)
            readers.append((path, reader, _text(reader, "general.architecture"), _text(reader, "clip.projector_type")))
    # Of a split file, only the first part has one.
    architecture = next((name for _, _, name, _ in readers if name not in ("", "clip")), "")
    entries, seen = [], set[str]()
    for path, reader, own, projector in readers:
        is_known = projector in _KNOWN_PROJECTORS if own == "clip" else architecture in KNOWN_ARCHITECTURES
        for tensor in reader.tensors:
            refuse_twice(tensor.name, path, seen)
            if not tensor.name.startswith(_NO_WEIGHTS):
                entries.append(_entry(path, tensor, is_known and "deepstack" not in tensor.name))
    return Files(entries, architecture)


def _other_parts(paths: list[Path]) -> list[Path]:
    """Those parts of split files that lie beside the given ones."""
    others = {
        other.resolve(): other
        for path in paths
        if _PART.search(path.name)
        for other in sorted(path.parent.iterdir())
        if _PART.sub(r"\1", other.name) == _PART.sub(r"\1", path.name) and other.is_file()
    }
    return [other for real, other in others.items() if real not in map(Path.resolve, paths)]


def _entry(path: Path, tensor: Any, is_layout_known: bool) -> Entry:
    shape, name = tuple(map(int, reversed(tensor.shape))), tensor.tensor_type.name
    values = partial(_dequantise, path, tensor, shape)
    if name in FLOATS:
        return Entry(tensor.name, shape, FLOATS[name], values, None, is_layout_known)
    # The kernel rounds its input to 8 bits, in blocks as long as the type's own.
    kernel = Kernel(Grid(127, block=max(BLOCK, gguf.GGML_QUANT_SIZES[tensor.tensor_type][0])))
    bits = int(re.findall("[0-9]", f"{name}8")[0])
    return Entry(tensor.name, shape, Type(name, bits=bits, block=BLOCK), values, kernel, is_layout_known)


def _text(reader: Any, key: str) -> str:
    return str(reader.fields[key].contents()) if key in reader.fields else ""


def _dequantise(path: Path, tensor: Any, shape: tuple[int, ...]) -> Tensor:
    with blame(f"{path}: {tensor.name} can't be dequantised"):
        return torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)).reshape(shape)
