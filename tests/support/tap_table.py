"""dump/taps.json, read with none of our code, for the tests of each writer and reader."""

import json

import numpy as np

from .files import ROOT

TABLE = json.loads((ROOT / "dump/taps.json").read_text())
ROWS = 4
_VALUES = {
    "id": np.arange(ROWS, dtype="<i4"),
    "ids": np.arange(ROWS * 8, dtype="<i4").reshape(ROWS, 8),
    "planes": np.arange(3 * ROWS, dtype="<i4").reshape(3, ROWS),
    "float": np.linspace(1, 2, ROWS, dtype="<f4"),
    "floats": np.linspace(1, 2, ROWS * 8, dtype="<f4").reshape(ROWS, 8),
}


def every_file():
    """Values of the right kind for each tap and side file, and for its decode twin."""
    files = {}
    for entry in TABLE["taps"] + TABLE["side_files"]:
        for prefix in [""] if entry.get("rows") == "picture" else ["", "decode."]:
            files[prefix + entry["name"].format(N=12)] = _VALUES[entry["values"]]
    return files


def no_taps():
    """The decode twins that the table doesn't give."""
    return [f"decode.{entry['name'].format(N=12)}" for entry in TABLE["taps"] if entry["rows"] == "picture"]


def assert_holds(folder, files):
    stored = {file.stem: file.read_bytes() for file in folder.iterdir() if file.name != "manifest.json"}
    assert stored == {name: values.tobytes() for name, values in files.items()}
