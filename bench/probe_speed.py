"""Times `probe` beside a transformers script that does the same work in f32, and prints a Markdown table."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from bench import SMOLVLM

from .full_size import PHOTO, RELEASE, published_size

PROMPT = " ".join(["The quick brown fox jumps over the lazy dog."] * 10) + " Why"  # 109 rows with the template
PROBE = [RELEASE / "probe", "--json"]
SCRIPT = [sys.executable, "-m", "bench.transformers_script"]
REFERENCE = Path(sys.executable).with_name("reference")

Run = tuple[dict[str, Any], float]


@dataclass(frozen=True)
class Row:
    work: str
    baseline: str
    probe: str
    speed_up: float


def run(*command: object, code: int = 0) -> Run:
    """What the command prints, and the seconds that its whole process takes."""
    start = time.perf_counter()
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != code:
        sys.exit(done.stderr or done.stdout)
    return json.loads(done.stdout), time.perf_counter() - start


@cache
def smolvlm() -> str:
    """A folder, so that neither side waits for the network."""
    return str(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"]))


def whole_process(work: str, flags: list[object], repeats: int) -> Row:
    request = [smolvlm(), *flags]
    pairs = [(run(*SCRIPT, *request), run(*PROBE, *request, "--rows-argmax")) for _ in range(repeats)]
    (expected, _), (ours, _) = pairs[0]
    if ours["rows_argmax"] != expected["rows_argmax"]:
        sys.exit(f"{work}: the two sides chose different tokens, so they did not do the same work")
    return timed_row(f"SmolVLM, {work}, {ours['rows']} rows, whole process", pairs)


def timed_row(work: str, pairs: list[tuple[Run, Run]]) -> Row:
    baseline, probe = (min(seconds for _, seconds in side) for side in zip(*pairs, strict=True))
    return Row(work, f"{baseline:.2f} s", f"{probe:.2f} s", baseline / probe)


def text(repeats: int) -> Row:
    return whole_process("text", ["--prompt", PROMPT], repeats)


def tiles(repeats: int) -> Row:
    return whole_process("a picture of 13 tiles", ["--image", PHOTO, "--prompt", "Describe it."], repeats)


def decode(repeats: int) -> Row:
    request = [smolvlm(), "--prompt", PROMPT, "--decode", 64, "--repeat", repeats]
    baseline, probe = (run(*program, *request)[0]["decode_tok_s"] for program in (SCRIPT, PROBE))
    return Row("SmolVLM, 64 decode steps", f"{baseline:.1f} tokens/s", f"{probe:.1f} tokens/s", probe / baseline)


def prefill(repeats: int) -> Row:
    request = [published_size("minicpmv4_7"), "--repeat", repeats]
    with tempfile.TemporaryDirectory() as folder:
        ids = Path(folder, "ids.i32")
        np.random.default_rng(0).integers(2000, 200_000, 512).astype("<i4").tofile(ids)
        printed = [run(*SCRIPT, *request, "--ids", ids)[0], run(*PROBE, *request, "--inputs-from", folder)[0]]
    baseline, probe = (min(side["prefill_ms"]) / 1000 for side in printed)
    return Row(
        "MiniCPM-V 4.7 at full size, prefill of 512 rows", f"{baseline:.2f} s", f"{probe:.2f} s", baseline / probe
    )


def explain(work: str, fault: str | None, repeats: int) -> Row:
    request = [smolvlm(), "--prompt", PROMPT]
    with tempfile.TemporaryDirectory() as folder:
        ref, ours = Path(folder, "ref"), Path(folder, "ours")
        subprocess.run([REFERENCE, *request, "--dump", ref], check=True, capture_output=True)
        run(*PROBE, *request, "--dtype", "bf16", "--dump", ours, *(["--fault", fault] if fault else []))
        (ours / "manifest.json").unlink()
        command = [*PROBE, "--explain", ref, ours, "--precision", "bf16"]
        pairs = [(run(*SCRIPT, *request), run(*command, code=1 if fault else 0)) for _ in range(repeats)]
    _, (report, _) = pairs[0]
    if [cause["id"] for cause in report["causes"]] != ([fault] if fault else []):
        sys.exit(f"--explain is wrong about {work}, so its time means nothing")
    return timed_row(f"SmolVLM, `--explain` on {work}, beside one run of the script", pairs)


# Each measurement, and the speed-up that is its goal.
WORKS: dict[str, tuple[Callable[[int], Row], float]] = {
    "text": (text, 6),
    "tiles": (tiles, 1.15),
    "decode": (decode, 1.3),
    "prefill": (prefill, 1),
    "explain": (partial(explain, "a bf16 port with a wrong rope base", "rope-theta"), 1),
    "explain-healthy": (partial(explain, "a healthy bf16 port", None), 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench probe_speed", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"some of {', '.join(WORKS)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3, help="each time is the best of this many runs")
    options = parser.parse_args()
    if not set(options.works) <= set(WORKS) or options.repeats < 1:
        parser.error(f"WORK is one of {', '.join(WORKS)}, and --repeats at least 1")
    print("| work | transformers | probe | speed-up | goal |\n|---|---|---|---|---|", flush=True)
    for measure, goal in (WORKS[name] for name in options.works or WORKS):
        row = measure(options.repeats)
        print(f"| {row.work} | {row.baseline} | {row.probe} | {row.speed_up:.2f}x | {goal:g}x |", flush=True)


if __name__ == "__main__":
    main()
