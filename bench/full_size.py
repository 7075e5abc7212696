"""Runs reference and probe on a random checkpoint of a published size, and reports their time, memory and agreement."""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import ROOT

from .timing import measured

RELEASE = ROOT / "target" / "release"
PHOTO = ROOT / "fixtures" / "pictures" / "photo.jpg"  # 480x640


def measure(name: str, command: Sequence[str | Path]) -> None:
    used = measured(*command)
    memory = f"peak {used.resident / 1e9:.1f} GB resident, {used.heap / 1e9:.1f} GB heap"
    print(f"{name:<10} {used.seconds:6.1f} s, {memory}")


def published_size(family: str) -> Path:
    """The random checkpoint, which is built the first time that it is asked for."""
    model = ROOT / "scratch" / family / "model"
    if not model.exists():
        partial = model.with_name("partial")  # so that an interrupted build is not taken for a whole one
        shutil.rmtree(partial, ignore_errors=True)
        subprocess.run(
            [sys.executable, "-m", "fixtures.make", family, partial, "--size", "published"], cwd=ROOT, check=True
        )
        partial.rename(model)
    return model


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev full-size", description=__doc__)
    parser.add_argument("family", nargs="?", choices=["minicpmv4_7", "minicpmv2_6"], default="minicpmv4_7")
    model = published_size(parser.parse_args().family)
    folder = model.parent

    request: list[str | Path] = [model, "--image", PHOTO, "--decode", "2", "--taps", "layers,layer.*"]
    measure(
        "reference", [Path(sys.executable).parent / "reference", *request, "--floor", "none", "--dump", folder / "ref"]
    )
    measure("probe", [RELEASE / "probe", *request, "--dump", folder / "ours"])
    compared = subprocess.run([RELEASE / "compare", folder / "ref", folder / "ours", "--json"], stdout=subprocess.PIPE)
    report = json.loads(compared.stdout)
    errors = {tap["tap"]: tap.get("max") or 0 for tap in report["taps"] if "argmax" not in tap["tap"]}
    worst = max(errors, key=errors.__getitem__)
    print(f"{report['verdict']} on {len(report['taps'])} taps; the worst row is off by {errors[worst]:.1e}, in {worst}")
    return 0 if report["verdict"] == "match" else 1


if __name__ == "__main__":
    sys.exit(main())
