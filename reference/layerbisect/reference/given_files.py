"""Finds the taps that `--inputs-from` needs among a dump's files."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from .._folder import FORMAT_VERSION, MANIFEST, TYPES, UNFINISHED
from .._taps import recognise
from .errors import InputError, blame
from .files import read_json, regular_file

_WANTED = ("ids", "decode.ids", "positions", "pooled")
_MAX_INTEGERS = 1 << 24
_MAX_ENTRIES = 100_000
_MAX_FLOATS = 1 << 29


def read_taps(path: Path) -> dict[str, np.ndarray]:
    """`path` is a folder, or one archive."""
    _check_folder(path)
    taps: dict[str, np.ndarray] = {}
    for file in sorted(path.iterdir()) if path.is_dir() else [regular_file(path)]:
        with blame(f"{file}: can't be read"):
            for tap, values in _read_file(file):
                if taps.setdefault(tap, values) is not values:
                    raise InputError(f"{file}: is a second file for {tap}; remove one of them")
    return taps


def _check_folder(path: Path) -> None:
    if (path / UNFINISHED).exists():
        raise InputError(f"{path}: is an unfinished dump; wait for its writer, or dump it again")
    if not path.exists():
        raise InputError(f"{path}: there is no such dump")
    if (path / MANIFEST).exists():
        manifest = read_json(path / MANIFEST)
        if not isinstance(manifest, dict) or manifest.get("version") != FORMAT_VERSION:
            raise InputError(f"{path / MANIFEST}: is not the manifest of a dump in format version {FORMAT_VERSION}")


def _tap(name: str) -> str | None:
    tap = recognise(name)
    return tap if tap and (tap in _WANTED or tap.startswith("deepstack")) else None


def _read_file(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    suffix, tap = file.suffix[1:].lower(), _tap(file.stem)
    if file.match("llamacpp-*-tokens.bin"):  # of `llama-debug --save-logits`
        suffix, tap = "i32", "ids"
    if file.name.startswith(".") or file.is_dir():
        return
    if suffix in ("npz", "safetensors", "pt", "pth"):
        yield from _read_archive(regular_file(file), suffix, tap)
    elif tap and suffix == "npy":
        values = np.load(regular_file(file), mmap_mode="r")
        _check_size(file, tap, values.size)
        yield tap, _as_numbers(values)
    elif tap and suffix in TYPES:
        yield tap, _read_bare(regular_file(file), suffix, tap)


def _read_bare(file: Path, suffix: str, tap: str) -> np.ndarray:
    count, rest = divmod(file.stat().st_size, np.dtype(TYPES[suffix]).itemsize)
    if rest:
        raise InputError(f"{file}: its size is not a whole number of {suffix} values")
    _check_size(file, tap, count)
    values = np.fromfile(file, TYPES[suffix])
    return _from_bf16(values) if suffix == "bf16" else values


def _as_numbers(values: np.ndarray) -> np.ndarray:
    """NumPy reads ml_dtypes' bfloat16 as two bytes of nothing."""
    return _from_bf16(values.view("<u2")) if values.dtype.kind == "V" and values.itemsize == 2 else values


def _from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _read_archive(file: Path, suffix: str, own_tap: str | None) -> Iterator[tuple[str, np.ndarray]]:
    """An archive holds taps under their names, or a single tensor under the file's own name."""
    archive: Any = np.load(file) if suffix == "npz" else _torch_archive(file, suffix)
    for name in archive:
        tap = own_tap if own_tap and len(archive) == 1 else _tap(str(name))
        if tap and suffix == "npz":
            _check_size(file, tap, archive.zip.getinfo(f"{name}.npy").file_size // 4)
            yield tap, _as_numbers(archive[name])
        elif tap and hasattr(archive[name], "detach"):
            tensor = archive[name].detach()
            _check_size(file, tap, tensor.numel())  # a view can claim far more than the file holds
            yield tap, (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _torch_archive(file: Path, suffix: str) -> dict[Any, Any]:
    import torch
    from safetensors.torch import load_file

    archive = load_file(file) if suffix == "safetensors" else torch.load(file, "cpu", weights_only=True)
    return dict(islice(_leaves(archive), _MAX_ENTRIES))


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """What is in nested dicts and lists, under the keys that lead to them, joined with dots."""
    if not isinstance(value, dict | list | tuple):
        yield name.removeprefix("."), value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(inner, f"{name}.{key}")


def _check_size(file: Path, tap: str, count: int) -> None:
    limit = _MAX_FLOATS if tap.startswith(("pooled", "deepstack")) else _MAX_INTEGERS
    if count > limit:
        raise InputError(f"{file}: {tap} has {count:,} values, past the limit of {limit:,}")
