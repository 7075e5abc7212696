"""Bare dumps, read and judged with NumPy alone, so that the truth owes nothing to `compare`."""

import json
import re
from pathlib import Path

import numpy as np

_TOLERANCE = 1e-4  # relative, per row
_TYPES = {".f32": "<f4", ".i32": "<i4"}
_STEPS = ["ids", "pixels", "vision.embed", "vision.layer", "pooled", "deepstack", "embed", "positions", "layer"]
_STEPS += ["final_norm", "logits", "argmax"]
ARGMAX_VIEW = ("ids", "positions", "pooled", "argmax")


def in_view(tap: str, view: str) -> bool:
    """Whether a port that dumps `view` dumps this tap."""
    if view == "argmax":
        return tap in ARGMAX_VIEW
    if tap.endswith((".attn", ".mlp")):
        return view == "blocks"
    if view == "some-layers" and (layer := re.search(r"layer\.(\d+)", tap)):
        return int(layer[1]) % 3 == 2
    return view != "no-tower" or not tap.startswith(("pixels", "vision."))


def read(file: Path) -> np.ndarray:
    return np.fromfile(file, _TYPES[file.suffix])


def write(folder: Path, tap: str, values: np.ndarray) -> None:
    suffix = ".f32" if values.dtype.kind == "f" else ".i32"
    values.astype(_TYPES[suffix]).tofile(folder / f"{tap}{suffix}")


def strip(folder: Path) -> None:
    """Leaves only the taps of a dump that `probe` wrote."""
    for file in folder.iterdir():
        if file.suffix not in _TYPES or "topk." in file.name:
            file.unlink()


def link_view(source: Path, folder: Path, view: str) -> None:
    folder.mkdir()
    for file in source.iterdir():
        if in_view(file.stem, view):
            (folder / file.name).hardlink_to(file)


def wrong_taps(reference: Path, ours: Path) -> list[str]:
    """The taps of an f32 run that differ from the reference's, in the order that data flows."""
    shapes = json.loads((reference / "manifest.json").read_text())["shapes"]
    files = sorted(ours.iterdir(), key=lambda file: _place(file.stem))
    steps = _steps_fed_alike(reference, ours)

    def is_wrong(file: Path) -> bool:
        sides, shape = [read(reference / file.name), read(file)], shapes[file.stem]
        if file.stem.startswith("decode."):
            axis = -1 if file.stem == "decode.positions" else 0
            sides = [side.reshape(shape).take(range(steps), axis) for side in sides]
        return _differs(sides[0], sides[1], shape[-1])

    return [file.stem for file in files if is_wrong(file)]


def _steps_fed_alike(reference: Path, ours: Path) -> int:
    """A port that chooses its own tokens goes another way after a wrong choice, which is an effect and no cause."""
    expected, found = (read(folder / "decode.ids.i32") for folder in (reference, ours))
    return int((expected == found).cumprod().sum())


def _place(tap: str) -> tuple[bool, int, int, str]:
    step, index, part = re.findall(r"^(?:decode\.)?(.+?)(?:\.(\d+)(.*))?$", tap)[0]
    return tap.startswith("decode."), _STEPS.index(step), int(index or 0), part  # attn, mlp, out: also alphabetical


def _differs(expected: np.ndarray, found: np.ndarray, width: int) -> bool:
    if expected.size != found.size or expected.dtype.kind == "i":
        return not np.array_equal(expected, found)
    expected, found = (values.astype(np.float64).reshape(-1, width) for values in (expected, found))
    return not (np.linalg.norm(found - expected, axis=1) <= _TOLERANCE * np.linalg.norm(expected, axis=1)).all()
