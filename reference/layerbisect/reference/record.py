"""Writes the f32 run's taps, and everything else that a reference dump holds."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .._taps import TapSet, site, tap_of
from .._writer import Writer
from .errors import InputError
from .pictures import Picture


class Record(Writer):
    """A writer that keeps the selected taps, as f32 and i32, and can read them back."""

    def __init__(self, folder: Path, taps: TapSet) -> None:
        super().__init__(folder, precision="f32")
        self.taps = taps
        self.token_ids: set[int] = set()  # those whose text the manifest gives

    def take(self, tap: str, values: Tensor) -> None:
        if tap_of(tap) not in self.taps:
            return
        refuse_non_finite(tap, values)
        self.append(tap, values.float() if values.is_floating_point() else values.int())
        if site(tap) in ("ids", "argmax"):
            self.token_ids.update(values.tolist())
        elif site(tap) == "topk.ids":
            self.token_ids.update(values[:, :2].flatten().tolist())

    def __contains__(self, tap: str) -> bool:
        return tap in self._shapes

    def rows(self, tap: str, start: int, count: int) -> np.ndarray:
        """Some rows of a tap that was written."""
        suffix, kind = ("i32", "<i4") if tap.endswith((".experts", ".ids")) else ("f32", "<f4")
        width = self._shapes[tap][1]
        values = np.fromfile(self._folder.path / f"{tap}.{suffix}", kind, count * width, offset=4 * start * width)
        return values.reshape(count, width)

    def keep_pictures(self, pictures: list[Picture]) -> list[str]:
        """Copies the pictures in and gives their names. A dump with no picture tap, such as a golden, gets none."""
        if not any(tap in ("pixels", "pooled") or tap.startswith("vision.") for tap in self._shapes):
            return []
        names = [f"picture.{index}.{picture.extension}" for index, picture in enumerate(pictures)]
        for name, picture in zip(names, pictures, strict=True):
            self._folder.write(name, picture.file_bytes())
        return names

    def token_texts(self, tokenizer: Any) -> dict[int, str]:
        return {token: decode(tokenizer, [token]) for token in sorted(self.token_ids)}


def decode(tokenizer: Any, ids: list[int]) -> str:
    """The text of `ids`, special tokens included. Ids in the padding of the vocabulary have none."""
    return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def refuse_non_finite(tap: str, values: Tensor) -> None:
    if values.is_floating_point() and not values.isfinite().all():
        raise InputError(f"the reference itself gives NaN or Inf in {tap}; the checkpoint's weights may be damaged")
