"""python -m bench.healthy: makes the runs that are not there yet, and counts the false alarms on them."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from tqdm import tqdm

from bench import ROOT

from ..accuracy.score import ask
from .plan import ENGINES, MODELS, PROMPTS, Run

_TOOLS = ("compare", "served", "explain")


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench healthy", description="Exits 1 on a false alarm.")
    add = parser.add_argument
    add("--seed", type=int, default=1, help="of the prompts")
    add("--model", nargs="+", choices=MODELS, default=list(MODELS))
    add("--prompt", nargs="+", choices=PROMPTS, default=PROMPTS)
    add("--engine", nargs="+", choices=ENGINES, default=list(ENGINES))
    add("--tool", nargs="*", choices=_TOOLS, default=_TOOLS, help="served is compare on the top-k files alone")
    add("--programs", type=Path, metavar="DIR", default=ROOT / "target" / "release", help="holds probe and compare")
    add("--jobs", type=int, default=os.cpu_count(), help="how many runs to judge at once")
    options = parser.parse_args()
    folder = ROOT / "scratch" / "healthy" / f"seed-{options.seed}"
    runs = [Run(folder, *each) for each in product(options.model, options.prompt, options.engine)]
    runs = [run for run in runs if run.is_judged_by("compare")]
    if not all(run.served.exists() and run.reference.exists() for run in runs):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        from .make import make  # torch takes seconds to import, and scoring needs none of it

        make(runs, options.seed)

    alarms = 0
    for tool in options.tool:
        commands = [_command(tool, options.programs, run) for run in runs if run.is_judged_by(tool)]
        codes = []
        with ThreadPoolExecutor(options.jobs) as pool:
            for answer in tqdm(pool.map(ask, commands), desc=tool, total=len(commands), disable=None):
                codes.append(answer.code)
                if answer.code != 0:
                    print(f"{answer.command}: {answer}", flush=True)
        passed, undecided = codes.count(0), codes.count(3)
        failed = len(codes) - passed - undecided
        print(f"{tool}: of {len(codes)} runs {passed} pass, {undecided} are inconclusive and {failed} fail", flush=True)
        alarms += failed
    return int(alarms > 0)


def _command(tool: str, programs: Path, run: Run) -> list[str]:
    program = [str(programs / "probe"), "--explain"] if tool == "explain" else [str(programs / "compare")]
    return [*program, str(run.reference), str(run.served if tool == "served" else run.ours)]


if __name__ == "__main__":
    sys.exit(main())
