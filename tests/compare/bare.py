"""Ports for the tests: a reference's taps, changed with NumPy and saved as a stranger's engine would."""

import shutil

import numpy as np
from support import Dump, compare

SUFFIXES = {"float32": "f32", "float16": "f16", "float64": "f64", "int32": "i32", "int64": "i64"}
EXIT_CODES = {"match": 0, "noise": 0, "diverged": 1, "inconclusive": 3}


def taps_of(folder, *, decode=False):
    dump = Dump(folder)
    return {tap: dump[tap] for tap in dump.manifest["shapes"] if tap in dump.taps and (decode or "decode" not in tap)}


def save(folder, taps):
    """Headerless files and no manifest."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for tap, values in taps.items():
        values.tofile(folder / f"{tap}.{SUFFIXES[values.dtype.name]}")
    return folder


def only(taps, *names):
    return {name: taps[name] for name in names}


def text_taps_from(taps, first):
    """The residual stream's taps from `first` on, in the order that data flows."""
    layers = sorted(
        (tap for tap in taps if tap.startswith("layer.") and tap.endswith(".out")), key=lambda tap: int(tap[6:-4])
    )
    order = ["embed", *layers, "final_norm"]
    return order[order.index(first) :]


def noisy(values, size, seed=0):
    """Moves each row by `size` (one number, or one for each row) of its length, in a random direction."""
    noise = np.random.default_rng(seed).standard_normal(values.shape)
    noise *= np.linalg.norm(values, axis=-1, keepdims=True) / np.linalg.norm(noise, axis=-1, keepdims=True)
    return (values + noise * np.reshape(size, (-1, 1))).astype(np.float32)


def broken_from(taps, first, size):
    """The residual stream alone, wrong by `size` from `first` on."""
    wrong = {tap: noisy(taps[tap], size) for tap in text_taps_from(taps, first)}
    return only(taps, "ids", "positions", *text_taps_from(taps, "embed")) | wrong


def bf16_bits(values):
    import torch

    return torch.tensor(values).bfloat16().view(torch.uint16).numpy()


def verdict(reference, ours, *flags):
    """compare's JSON, once its exit code is seen to go with it."""
    result = compare(reference, ours, "--json", *flags, expect=None)
    assert result.code != 2, result.stderr
    assert result.code == EXIT_CODES[result.json["verdict"]]
    return result.json


def refusal(*arguments, **options):
    """The one line of a wrong call."""
    result = compare(*arguments, expect=2, **options)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    return result.stderr


def place(report):
    return report["verdict"], report["tap"], report["first_row"], report["pattern"]


def tap_entry(report, tap):
    return next(entry for entry in report["taps"] if entry["tap"] == tap)
