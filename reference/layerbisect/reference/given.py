"""Reads the inputs of the text layers from somebody's dump, for `--inputs-from`."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._folder import FORMAT_VERSION, MANIFEST, TYPES, UNFINISHED
from .errors import InputError, blame, notice, read_json

_WANTED = re.compile(r"ids|positions|pooled|deepstack(\.[0-9]+)?|decode\.ids")
_MAX_ARCHIVED_BYTES = 2 << 30


@dataclass(frozen=True)
class Given:
    """The taps that `--inputs-from` found. Their shapes are settled later, when the model's width is known."""

    path: Path
    taps: dict[str, np.ndarray]

    def ids(self, tap: str, vocabulary: int) -> list[int]:
        ids = self.taps.get(tap, np.zeros(0)).reshape(-1)
        wrong = ids[(ids < 0) | (ids >= vocabulary) | (ids != ids.round())]
        if wrong.size:
            raise InputError(f"{self.path}: {tap} holds {wrong[0]}, not one of this model's {vocabulary} token ids")
        return [int(token) for token in ids]

    def positions(self, rows: int) -> np.ndarray:
        """3 x rows, from one, three or four planes that are stored by plane or by row."""
        values = self.taps.get("positions", np.arange(rows)).astype(np.int64).squeeze()
        count = next((count for count in (3, 4, 1) if values.size == count * rows), None)
        if count is None:
            raise InputError(f"{self.path}: positions has {values.size} values, not 1, 3 or 4 for each of {rows} ids")
        layouts = [values.reshape(count, rows), values.reshape(rows, count).T]
        if values.ndim == 2 and count != rows:
            layouts = [layouts[values.shape[0] != count]]
        return max(map(_three_planes, layouts), key=_rows_like_text)

    def image_rows(self, tap: str, rows: int, width: int) -> np.ndarray | None:
        values = self.taps.get(tap)
        if values is None or values.size == 0:
            return None
        if values.size % width or values.size < rows * width or (values.ndim > 1 and values.shape[-1] != width):
            wanted = f"{rows} image rows of width {width}"
            raise InputError(f"{self.path}: {tap} has {values.size} values, but its ids and this model want {wanted}")
        if values.size > rows * width:
            notice(f"{tap} has {values.size // width} rows for {rows} placeholders; taking the rest as padding")
        values = values.reshape(-1, width)[:rows].astype(np.float32)
        if not np.isfinite(values).all():
            raise InputError(f"{self.path}: {tap} holds NaN or Inf, so the port's fault lies before the text layers")
        return values

    def deepstack(self, sets: int, rows: int, width: int) -> list[np.ndarray]:
        """One array for each of the model's sets, or none at all. A set that the dump lacks adds nothing."""
        joined = self.image_rows("deepstack", sets * rows, width)
        if joined is not None:
            return list(joined.reshape(sets, rows, width))
        found = [self.image_rows(f"deepstack.{index}", rows, width) for index in range(sets)]
        if missing := [f"deepstack.{index}" for index, values in enumerate(found) if values is None]:
            notice(f"{self.path} has no {', '.join(missing)}; nothing is added in their place")
        if len(missing) == sets:
            return []
        return [np.zeros((rows, width), np.float32) if values is None else values for values in found]


def read_given(path: Path) -> Given:
    if (path / UNFINISHED).exists():
        raise InputError(f"{path}: is an unfinished dump; wait for its writer, or dump it again")
    if not path.exists():
        raise InputError(f"{path}: there is no such dump")
    if (path / MANIFEST).exists():
        manifest = read_json(path / MANIFEST)
        if not isinstance(manifest, dict) or manifest.get("version") != FORMAT_VERSION:
            raise InputError(f"{path / MANIFEST}: is not the manifest of a dump in format version {FORMAT_VERSION}")
    taps: dict[str, np.ndarray] = {}
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        with blame(f"{file}: can't be read"):
            found = _read_file(file) if file.is_file() else {}
        if twice := taps.keys() & found.keys():
            raise InputError(f"{file}: is a second file for {min(twice)}; remove one of them")
        taps |= found
    if taps.get("ids", np.zeros(0)).size == 0:
        raise InputError(f"{path}: has no ids, which --inputs-from needs; dump them as ids.i32")
    return Given(path, taps)


def _tap(name: str) -> str | None:
    name = re.sub(r"[_-]0*(?=[0-9])|[_-]", ".", name.lower())
    return name if _WANTED.fullmatch(name) else None


def _read_file(file: Path) -> dict[str, np.ndarray]:
    suffix, tap = file.suffix[1:].lower(), _tap(file.stem)
    if suffix in ("npz", "safetensors", "pt", "pth"):
        return _read_archive(file, suffix, tap)
    if tap is None or suffix not in (*TYPES, "npy"):
        return {}
    if suffix == "npy":
        return {tap: np.load(file, mmap_mode="r")}
    if file.stat().st_size % np.dtype(TYPES[suffix]).itemsize:
        raise InputError(f"{file}: its size is not a whole number of {suffix} values")
    values = np.fromfile(file, TYPES[suffix])
    return {tap: (values.astype(np.uint32) << 16).view(np.float32) if suffix == "bf16" else values}


def _read_archive(file: Path, suffix: str, own_tap: str | None) -> dict[str, np.ndarray]:
    """An archive holds taps under their names, or a single tensor under the file's own name."""
    if suffix == "npz":
        archive = np.load(file)
        if any(entry.file_size > _MAX_ARCHIVED_BYTES for entry in archive.zip.infolist()):
            raise InputError(f"{file}: unpacks to more than {_MAX_ARCHIVED_BYTES >> 30} GB a tap; unzip it first")
    else:
        import torch
        from safetensors.torch import load_file

        archive = load_file(file) if suffix == "safetensors" else torch.load(file, "cpu", weights_only=True)
        archive = archive if isinstance(archive, dict) else {"": archive}
    taps = {own_tap if own_tap and len(archive) == 1 else _tap(str(name)): name for name in archive}
    found = {tap: archive[name] for tap, name in taps.items() if tap}
    return found if suffix == "npz" else {tap: tensor.detach().double().numpy() for tap, tensor in found.items()}


def _three_planes(planes: np.ndarray) -> np.ndarray:
    # Of four planes, transformers fills the first with row numbers, and llama.cpp leaves the last at zero.
    planes = planes[1:] if len(planes) == 4 and planes[3].any() else planes[:3]
    return np.broadcast_to(planes, (3, planes.shape[1])).copy()


def _rows_like_text(planes: np.ndarray) -> int:
    """Text counts up by one on all planes at once, which it does not when the layout is misread."""
    return int((np.diff(planes) == 1).all(axis=0).sum())
