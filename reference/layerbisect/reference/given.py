"""The inputs of the text layers as somebody's dump gives them, for `--inputs-from`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._positions import likeliest_planes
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
        values = self.taps.get("positions")
        if values is None:
            notice(f"{self.path} has no positions, so they count up from 0")
            values = np.arange(rows)
        planes = likeliest_planes(values.astype(np.int64), rows)
        if planes is None:
            raise InputError(f"{self.path}: positions has {values.size} values, not 1, 3 or 4 for each of {rows} ids")
        return planes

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
