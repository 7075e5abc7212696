"""Ports for the gate's tests: a golden's own taps, with chosen rows flipped by NumPy."""

import json
import shutil

import numpy as np
from support import ROOT, Dump

GOLDENS = ROOT / "fixtures" / "goldens"
GOLDEN = GOLDENS / "minicpmv4_7"
# What a prompt, a token or a file's name may hold, and what would break out of each format.
MARKUP = (
    "<image></script><!--<img src=x onerror=alert(1)>]]>&amp;|`*a*_b_[c](d)@you #1 http://e.example \x1b[31m\u202e\x00"
)


def margins(golden=GOLDEN):
    logits = Dump(golden)["topk.logits"]
    return logits[:, 0] - logits[:, 1]


def clearest_rows(count, golden=GOLDEN):
    return sorted(np.argsort(-margins(golden))[:count].tolist())


def port(folder, flipped=(), *, golden=GOLDEN, **replaced):
    """A dump with no manifest that takes the second-best token at the rows `flipped`. A tap set to None is left out."""
    dump = Dump(golden)
    taps = {tap: dump[tap] for tap in ("ids", "positions", "argmax")}
    taps["argmax"][list(flipped)] = dump["topk.ids"][list(flipped), 1]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for tap, values in (taps | replaced).items():
        if values is not None:
            values.tofile(folder / f"{tap}.{'f32' if values.dtype == np.float32 else 'i32'}")
    return folder


def with_markup(golden, folder, text=MARKUP):
    """A copy of a dump whose prompt, model and every token is `text`."""
    shutil.copytree(golden, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest |= {"model": text, "tokens": dict.fromkeys(manifest["tokens"], text)}
    manifest["request"]["prompt"] = text
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def large_pair(folder, layers=64, rows=8192):
    """Two dumps whose errors and flips are random, so that nothing in their report repeats or packs well."""
    from PIL import Image

    random, width, pictures = np.random.default_rng(0), 4, 4
    ref, ours = folder / "ref", folder / "ours"
    ref.mkdir()
    ours.mkdir()
    best = random.integers(0, 250_000, (rows, 8), dtype=np.int32)
    shared = {"ids.i32": random.integers(0, 250_000, rows, dtype=np.int32)}
    shared["positions.i32"] = np.tile(np.arange(rows, dtype=np.int32), 3)
    spans = [
        {"picture": k, "start": 100 + 1500 * k, "rows": 32, "columns": 32, "region": [0, 0, 1, 1]} for k in range(4)
    ]
    for name, values in shared.items():
        values.tofile(ref / name)
        values.tofile(ours / name)
    best.tofile(ref / "topk.ids.i32")
    np.sort(random.normal(10, 2, (rows, 8)).astype(np.float32))[:, ::-1].tofile(ref / "topk.logits.f32")
    best[:, 0].tofile(ref / "argmax.i32")
    best[:, 1].tofile(ours / "argmax.i32")
    for tap in (f"layer.{layer}.{part}" for layer in range(layers) for part in ("attn", "mlp", "out")):
        values = random.standard_normal((rows, width), np.float32)
        values.tofile(ref / f"{tap}.f32")
        (values * (1 + 10 ** random.uniform(-2, 0, (rows, 1)))).astype(np.float32).tofile(ours / f"{tap}.f32")
    for index in range(pictures):
        Image.fromarray(random.integers(0, 256, (480, 480, 3), dtype=np.uint8)).save(ref / f"picture.{index}.png")
    tokens = {int(token): f"<|token_{token}|>" for token in (*shared["ids.i32"], *best[:, :2].flat)}
    request = {"prompt": "word " * 20_000, "pictures": [f"picture.{index}.png" for index in range(pictures)]}
    manifest = {"version": 1, "tokens": tokens, "request": request, "image_spans": spans}
    (ref / "manifest.json").write_text(json.dumps(manifest))
    return ref, ours
