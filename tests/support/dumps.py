"""Reads and judges dumps with NumPy alone, so that a mistake in `compare` can't hide one in `probe`."""

import json
from pathlib import Path

import numpy as np

TYPES = {".f32": "<f4", ".i32": "<i4", ".i64": "<i8"}


class Dump:
    """A dump that `reference` or `probe` wrote: `dump["layer.0.out"]` is an array of the manifest's shape."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.files = {file.stem: file for file in self.folder.iterdir() if file.suffix in TYPES}
        self.taps = {name for name in self.files if "topk." not in name and not name.endswith(".margin")}

    def __getitem__(self, tap):
        return np.fromfile(self.files[tap], TYPES[self.files[tap].suffix]).reshape(self.manifest["shapes"][tap])


def row_errors(expected, actual):
    """Each row's distance from the expected one, relative to that one's length."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_match(expected, actual, *, pooled=1e-5):
    """Both dumps have the same taps: ids, positions and pixels exactly, `pooled` within 1e-5, the rest 1e-4."""
    expected, actual = Dump(expected), Dump(actual)
    assert actual.manifest["shapes"] == expected.manifest["shapes"], actual.folder
    for tap in sorted(expected.taps, key=list(expected.manifest["shapes"]).index):
        wanted, found = expected[tap], actual[tap]
        if wanted.dtype.kind == "i" or tap == "pixels":
            np.testing.assert_array_equal(found, wanted, err_msg=f"{actual.folder}: {tap}")
        else:
            worst = row_errors(wanted, found).max(initial=0)
            assert worst <= (pooled if tap == "pooled" else 1e-4), f"{actual.folder}: {tap}"
