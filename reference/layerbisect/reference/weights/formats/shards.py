"""The tensors of some safetensors files, as they are stored, and the config that says how to read them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from ...arithmetic import Kernel
from ...errors import InputError, blame
from ...files import read_json
from ...grids import Grid
from ..entry import Entry, Type
from . import ADVICE, refuse_twice


class Shards:
    def __init__(self, paths: list[Path]) -> None:
        self.folder = paths[0].parent
        self._files: dict[str, tuple[Path, Any]] = {}
        seen: set[str] = set()
        for path in paths:
            with blame(f"{path}: can't be read", ADVICE):
                file = safe_open(path, "pt")
            for name in file.keys():  # noqa: SIM118 (not a dict)
                refuse_twice(name, path, seen)
                self._files[name] = path, file
        self.unread = dict.fromkeys(self._files)  # a set that keeps its order

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._file(name).get_tensor(name)
        return tensor

    def path(self, name: str) -> Path:
        return self._files[name][0]

    def metadata(self, path: Path) -> dict[str, str]:
        return next((file.metadata() or {} for own, file in self._files.values() if own == path), {})

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file(name).get_slice(name).get_shape())

    def type(self, name: str) -> str:
        return str(self._file(name).get_slice(name).get_dtype())

    def stems(self, ending: str) -> list[str]:
        """What comes before `ending` in the names that no entry has taken yet."""
        return [name.removesuffix(ending) for name in self.unread if name.endswith(ending)]

    def settings(self) -> dict[str, Any]:
        """What the folder's config says about quantisation."""
        config = read_json(path) if (path := self.folder / "config.json").exists() else {}
        places = [config, config.get("text_config") or {}]
        found = [place[key] for place in places for key in ("quantization", "quantization_config") if place.get(key)]
        if not found and (path := self.folder / "quantize_config.json").exists():
            found = [read_json(path)]
        return dict(found[0]) if found else {}

    def entry(
        self,
        name: str,
        parts: list[str],
        shape: tuple[int, ...],
        kind: Type,
        dequantise: Callable[[], Tensor],
        inputs: Grid | None = None,
    ) -> Entry:
        """A quantised matrix that is stored as `parts`, of which only the first must be there."""

        def values() -> Tensor:
            with blame(f"{self.path(parts[0])}: {name} can't be dequantised"):
                return dequantise().float().reshape(shape).contiguous()

        for part in parts:
            self.unread.pop(part, None)
        return Entry(name, shape, kind, values, Kernel(inputs, is_half=True))

    def _file(self, name: str) -> Any:
        if name not in self._files:
            raise InputError(f"{self.folder}: lacks {name}; give --weights the whole folder")
        return self._files[name][1]
