"""The engine's weight files: GGUF, or safetensors under the checkpoint's names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import InputError, blame, notice
from .names import gguf_names, is_text, unwrapped

# The projectors whose tensors gguf_names.txt lists.
_PROJECTORS = ("idefics3", "qwen3vl_merger", "minicpmv4_6")
_ADVICE = "--weights wants a whole GGUF or safetensors file"


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    kind: str | None  # such as Q4_0; None for safetensors, which don't say how they were quantised
    read: Callable[[], Tensor]


class Pack:
    def __init__(self, paths: list[Path], deepstack_layers: list[int]) -> None:
        self.architecture = ""  # llama.cpp's name for the text model
        self.entries: dict[str, Entry] = {}
        self._deepstack_layers = deepstack_layers
        formats = {_is_gguf(path) for path in paths}
        if len(formats) > 1:
            raise InputError("--weights: give either GGUF or safetensors files, not both")
        self.is_gguf = formats.pop()
        for path in paths:
            with blame(f"{path}: can't be read", _ADVICE):
                for entry in self._gguf_entries(path) if self.is_gguf else _safetensors_entries(path):
                    if self.entries.setdefault(self._key(entry.name), entry) is not entry:
                        raise InputError(f"{path}: holds {entry.name}, and so does another file of --weights")
        texts = (
            not name.startswith(("v.", "mm.")) if self.is_gguf else is_text(entry.name)
            for name, entry in self.entries.items()
        )
        self._sides = set(texts)
        self.unread = set(self.entries)

    def covers(self, name: str) -> bool:
        """Whether the files hold any of the side, text model or tower, that this checkpoint tensor is on."""
        return is_text(name) in self._sides and bool(self.names_of(name))

    def names_of(self, name: str) -> list[str]:
        return gguf_names(name, self._deepstack_layers) if self.is_gguf else [name]

    def take(self, name: str, shape: tuple[int, ...]) -> Entry | None:
        """The entry for a checkpoint tensor."""
        found = [self.entries[key] for key in map(self._key, self.names_of(name)) if key in self.entries]
        entry = min(found, key=lambda entry: entry.shape != shape, default=None)
        if entry is None:
            return None
        self.unread.discard(self._key(entry.name))
        if second := self.entries.get(f"{entry.name}.1"):  # a convolution over two frames is stored frame by frame
            self.unread.discard(second.name)
            frames = (entry, second) if second.shape == entry.shape else (entry,)
            return Entry(entry.name, shape, entry.kind, lambda: torch.stack([frame.read() for frame in frames], 2))
        return entry

    def _key(self, name: str) -> str:
        return name if self.is_gguf else unwrapped(name)

    def _gguf_entries(self, path: Path) -> Iterator[Entry]:
        reader = gguf.GGUFReader(path)
        architecture, projector = (_text(reader, key) for key in ("general.architecture", "clip.projector_type"))
        if architecture == "clip" and projector not in _PROJECTORS:
            notice(f"{path}: the projector `{projector}` is not known, so the tower keeps the checkpoint's weights")
            return
        if architecture != "clip":
            self.architecture = self.architecture or architecture  # of a split file, only the first part has one
        for tensor in reader.tensors:
            if not tensor.name.startswith("rope_"):  # made from the config
                shape = tuple(map(int, reversed(tensor.shape)))
                yield Entry(tensor.name, shape, tensor.tensor_type.name, partial(_dequantise, path, tensor, shape))


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        raise InputError(f"{path}: is not a file; {_ADVICE}")
    with blame(str(path)), path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _text(reader: Any, key: str) -> str:
    return str(reader.fields[key].contents()) if key in reader.fields else ""


def _dequantise(path: Path, tensor: Any, shape: tuple[int, ...]) -> Tensor:
    with blame(f"{path}: {tensor.name} can't be dequantised"):
        return torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)).reshape(shape)


def _safetensors_entries(path: Path) -> Iterator[Entry]:
    file = safe_open(path, "pt")
    for name in file.keys():  # noqa: SIM118 (not a dict)
        yield Entry(name, tuple(file.get_slice(name).get_shape()), None, partial(_read_floats, path, file, name))


def _read_floats(path: Path, file: Any, name: str) -> Tensor:
    if (stored := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
        raise InputError(f"{path}: {name} is stored as {stored}; --weights wants dequantised values")
    values: Tensor = file.get_tensor(name).float()
    return values
