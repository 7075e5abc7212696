"""The inputs of the text layers as somebody's dump gives them, for `--inputs-from`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .errors import InputError, notice
from .given_files import read_taps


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
        """3 x rows, from one, three or four planes that are stored by plane or by row, and may be padded."""
        values = self.taps.get("positions", np.arange(rows)).astype(np.int64).squeeze()
        possible = [count for count in (3, 4, 1) if values.size % count == 0 and values.size >= count * rows]
        counts = [count for count in possible if values.size == count * rows] or possible
        layouts = [planes for count in counts for planes in (values.reshape(count, -1), values.reshape(-1, count).T)]
        if values.ndim == 2:
            layouts = [planes for planes in (values, values.T) if len(planes) in counts]
        layouts = [planes[:, :rows] for planes in layouts if len(planes) > 1 or _is_padding(planes[0, rows:])]
        if not layouts:
            raise InputError(f"{self.path}: positions has {values.size} values, not 1, 3 or 4 for each of {rows} ids")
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
    taps = read_taps(path)
    if taps.get("ids", np.zeros(0)).size == 0:
        raise InputError(f"{path}: has no ids, which --inputs-from needs; dump them as ids.i32")
    return Given(path, taps)


def _three_planes(planes: np.ndarray) -> np.ndarray:
    # Of four planes, transformers fills the first with row numbers, and llama.cpp leaves the last at zero.
    planes = planes[1:] if len(planes) == 4 and planes[3].any() else planes[:3]
    return np.broadcast_to(planes, (3, planes.shape[1])).copy()


def _is_padding(values: np.ndarray) -> bool:
    """Any number of values could be one padded plane, so the rest has to look like padding: one value, or a count."""
    return any((np.diff(values) == step).all() for step in (0, 1))


def _rows_like_text(planes: np.ndarray) -> int:
    """Text counts up by one on all planes at once, which it does not when the layout is misread."""
    return int((np.diff(planes) == 1).all(axis=0).sum())
