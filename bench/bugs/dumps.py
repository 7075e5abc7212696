"""Measures f32 dumps with NumPy alone, so that the truth owes nothing to `compare`."""

import json
from pathlib import Path

import numpy as np

from bench.accuracy.taps import read, write

_TOLERANCE = 1e-4  # relative, per row


def make_bare(folder: Path) -> None:
    """Leaves what a hand-written dumper would: no manifest, and ids in 32 bits."""
    (folder / "manifest.json").unlink()
    for file in list(folder.glob("*.i64")):
        write(folder, file.stem, np.fromfile(file, "<i8"))
        file.unlink()


def ids(folder: Path, tap: str = "ids") -> list[int]:
    return [int(token) for token in read(folder / f"{tap}.i32")]


def wrong_rows(reference: Path, ours: Path, tap: str) -> tuple[list[int], float]:
    """With the median of their relative errors. Ids and positions have neither."""
    if not (ours / f"{tap}.f32").exists():
        return [], 0.0
    width = json.loads((reference / "manifest.json").read_text())["shapes"][tap][-1]
    expected, found = (read(folder / f"{tap}.f32").reshape(-1, width) for folder in (reference, ours))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-20)
    rows = np.flatnonzero(~(errors <= _TOLERANCE))
    return rows.tolist(), float(np.median(errors[rows]))


def reproduced_share(healthy: Path, buggy: Path, imitation: Path) -> float:
    """How much of the bug's squared error at `final_norm` the imitation makes too.

    The imitation chooses its own tokens. Once it has chosen another than the bug did, its rows can't be compared.
    """
    if ids(imitation) != ids(buggy):
        return 0.0
    fed_alike = np.equal(ids(imitation, "decode.ids"), ids(buggy, "decode.ids")).cumprod().sum()
    right, wrong, imitated = (_final_rows(folder, int(fed_alike)) for folder in (healthy, buggy, imitation))
    error, left = np.square(wrong - right).sum(), np.square(wrong - imitated).sum()
    return float(1 - left / error) if left < error else 0.0


def _final_rows(folder: Path, steps: int) -> np.ndarray:
    prompt = read(folder / "final_norm.f32").reshape(len(ids(folder)), -1)
    decode = read(folder / "decode.final_norm.f32").reshape(-1, prompt.shape[1])
    return np.concatenate([prompt, decode[:steps]], dtype=np.float64)
