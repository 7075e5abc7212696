"""Streams taps into a dump."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from ._arrays import is_array, to_numpy, type_name
from ._folder import FORMAT, FORMAT_VERSION, MANIFEST, TYPES, DumpError, Folder
from ._positions import PLANE_COUNTS, three_planes
from ._precisions import ADVICE, precision_of
from ._taps import has_one_value_a_row, is_side_file, is_tap, site
from ._version import __version__

_SUFFIXES = {"float32": "f32", "float16": "f16", "float64": "f64", "int32": "i32"}


class Writer:
    """Writes one dump into `folder`, replacing the dump that was there.

        with layerbisect.Writer("ours", precision="bf16") as dump:
            dump.append("ids", ids)
            dump.append("layer.0.out", hidden_states)

    `precision` tells `compare` how much rounding to allow: f32, f16, bf16, q8, int8, fp8 or q4, in any usual spelling.
    In a run of several `ranks`, each gives the same folder and its own `rank`, and `compare` joins their parts.
    If the block ends with an exception, the dump stays marked as unfinished and `compare` refuses it.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, precision: str | None = None, rank: int = 0, ranks: int = 1
    ) -> None:
        if not 0 <= rank < ranks:
            raise ValueError(f"rank is {rank} and ranks is {ranks}; ranks count from 0")
        if precision is not None and precision_of(str(precision)) is None:
            raise ValueError(f"precision is {precision!r}; {ADVICE}")
        precision = precision and precision_of(str(precision))
        #: Further keys for manifest.json, which is written on closing.
        self.manifest: dict[str, Any] = {"versions": {"layerbisect": __version__}, "precision": precision}
        self._shapes: dict[str, list[int]] = {}
        self._suffixes: dict[str, str] = {}
        self._planes: dict[str, list[np.ndarray]] = {}
        self._before_closing: list[Callable[[], None]] = []  # for those who hold rows back
        self._closed = False
        self._rank, self._ranks = rank, ranks
        self._rows_by_call: dict[str, list[int]] = {}  # the rows of each `append`, by which the ranks' rows are joined
        self._folder = Folder.of_rank(Path(folder), rank)

    def append(self, tap: str, rows: Any) -> None:
        """Adds rows to a tap: an array of NumPy or MLX, a torch tensor on any device, or a list.

        The values are copied at once and keep their type. Leading axes count as rows, so a batch axis of one does no
        harm. `positions` takes 3 x rows, or a single plane, and `layer.N.experts` takes rows x k ids.
        """
        if self._closed:
            raise DumpError(f"{self._folder.path}: the dump is closed, so {tap} can't be added")
        if not (is_tap(tap) or is_side_file(tap)):
            raise ValueError(f"{tap!r} is not the name of a tap, such as ids, embed, layer.0.out or decode.argmax")
        values, suffix = _to_array(rows)
        if site(tap) == "positions":  # stored plane by plane, so it can only be written when all rows are known
            planes = _three_planes(values)
            self._planes.setdefault(tap, []).append(planes)
        elif has_one_value_a_row(tap):
            self._write(tap, values.reshape(-1), suffix)
        elif tap == "pixels":
            self._write(tap, values, suffix)
        else:
            self._write(tap, values.reshape(-1, values.shape[-1]), suffix)

    def close(self) -> None:
        """Writes the manifest and marks the dump as finished."""
        if self._closed:
            return
        try:
            for flush in self._before_closing:
                flush()
            for tap, parts in self._planes.items():
                self._write(tap, np.concatenate(parts, axis=1), "i32")
                self._rows_by_call[tap] = [part.shape[1] for part in parts]
            if self._ranks > 1:
                self.manifest["rank"] = {"index": self._rank, "count": self._ranks, "calls": self._rows_by_call}
            manifest = {"format": FORMAT, "version": FORMAT_VERSION} | self.manifest | {"shapes": self._shapes}
            lines = (f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in manifest.items())
            self._folder.write(MANIFEST, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
            self._folder.finish()
        finally:
            self._closed = True
            self._folder.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        if kind is None:
            self.close()
        else:
            self._closed = True
            self._folder.release()

    def _write(self, tap: str, values: np.ndarray, suffix: str) -> None:
        rows, *row_shape = values.shape
        known = tap in self._shapes
        if known and (self._suffixes[tap], self._shapes[tap][1:]) != (suffix, row_shape):
            earlier = f"{self._suffixes[tap]} rows of shape {self._shapes[tap][1:]}"
            raise ValueError(f"{tap} holds {earlier}, so {suffix} rows of shape {row_shape} can't be added")
        self._folder.write(f"{tap}.{suffix}", np.ascontiguousarray(values, TYPES[suffix]), append=known)
        self._suffixes[tap] = suffix
        self._shapes.setdefault(tap, [0, *row_shape])[0] += rows
        self._rows_by_call.setdefault(tap, []).append(rows)


def _to_array(values: Any) -> tuple[np.ndarray, str]:
    """The values, and the suffix of the type to store them as."""
    values = values if is_array(values) else np.asarray(values)
    name, array = type_name(values), np.atleast_1d(to_numpy(values))
    if name == "bfloat16":
        return array.view(np.uint32) >> 16, "bf16"
    if array.dtype.kind in "cOSUMm":
        raise ValueError(f"a tap holds real numbers, not {array.dtype.name}")
    return array, _SUFFIXES.get(name, "i64" if array.dtype.kind in "iu" else "f32")


def _three_planes(positions: np.ndarray) -> np.ndarray:
    planes = positions.reshape(-1, positions.shape[-1])
    if len(planes) not in PLANE_COUNTS:
        raise ValueError(f"positions have shape {positions.shape}; give 3 x rows, or one plane")
    return three_planes(planes).astype(np.int32)
