"""Times `compare` on 32 layers x 2,048 x 4,096 (1 GiB a side in f32, cached), beside `cat` and a NumPy loop."""

import argparse
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench import ROOT

from .timing import best_seconds

COMPARE = ROOT / "target" / "release" / "compare"
LAYERS, ROWS, WIDTH = 32, 2048, 4096


def write_dump(folder: Path, rows: int, noise: float, suffix: str = "f32") -> Path:
    random = np.random.default_rng(0)
    base = random.standard_normal((rows, WIDTH), np.float32)
    base += noise * random.standard_normal(base.shape, np.float32)
    folder.mkdir()
    np.arange(rows, dtype=np.int32).tofile(folder / "ids.i32")
    for layer in range(LAYERS):
        values = base * np.float32(1 + layer)
        if suffix == "bf16":
            values = (values.view(np.uint32) + 0x8000 >> 16).astype(np.uint16)
        (values.astype(np.float16) if suffix == "f16" else values).tofile(folder / f"layer.{layer}.out.{suffix}")
    return folder


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], stdout=subprocess.DEVNULL, check=True)


def numpy_loop(reference: Path, ours: Path) -> None:
    for file in reference.glob("layer.*"):
        expected, found = (np.fromfile(side / file.name, np.float32).reshape(-1, WIDTH) for side in (reference, ours))
        np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


def least_heap_mb(reference: Path, ours: Path) -> int | None:
    """The smallest of these caps that it runs under. RLIMIT_DATA counts heap and thread stacks, but no mapped file."""
    for megabytes in (8, 16, 32, 64, 128, 200):

        def cap(limit: int = megabytes << 20) -> None:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

        if subprocess.run([COMPARE, reference, ours], capture_output=True, preexec_fn=cap).returncode == 0:
            return megabytes
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="each time is the best of this many runs")
    repeats = parser.parse_args().repeats

    def timed(reference: Path, ours: Path) -> tuple[float, float]:
        cat = best_seconds(lambda: run("cat", *reference.iterdir(), *ours.iterdir()), repeats)
        return best_seconds(lambda: run(COMPARE, reference, ours), repeats), cat

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        reference = write_dump(folder / "ref", ROWS, 0)
        times = {}
        for suffix in ("f32", "f16", "bf16"):
            times[suffix], cat = timed(reference, write_dump(folder / suffix, ROWS, 0.003, suffix))
            print(f"compare, port in {suffix}: {times[suffix]:.3f} s, {times[suffix] / cat:.2f}x cat ({cat:.3f} s)")
        loop = best_seconds(lambda: numpy_loop(reference, folder / "f32"), 2)
        print(f"a NumPy loop: {loop:.2f} s, {loop / times['f32']:.0f}x compare")
        print(f"heap: under {least_heap_mb(reference, folder / 'f32')} MB")
        tenth, _ = timed(write_dump(folder / "short", ROWS // 10, 0), write_dump(folder / "ours", ROWS // 10, 0.003))
        print(f"ten times the rows: {times['f32'] / tenth:.1f}x the time")


if __name__ == "__main__":
    main()
