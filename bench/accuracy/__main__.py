"""python -m bench.accuracy [make|score]: makes the cases unless they are there, then scores them."""

import argparse
import os
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from . import report
from .cases import INDEX, KINDS, MODELS, PRECISIONS, VIEWS, Case, CaseSet
from .score import TOOLS, score

if TYPE_CHECKING:
    from .plan import Recipe

ROOT = Path(__file__).resolve().parents[2]
_MISSES = "misses.txt"


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    folder = (options.cases or ROOT / "scratch" / "accuracy" / f"seed-{options.seed}").resolve()
    if options.phase == "make" or (options.phase is None and not (folder / INDEX).exists()):
        _make(options, folder)
    if options.phase == "make":
        return 0
    if not (folder / INDEX).exists():
        parser.error(f"{folder} holds no cases; run `make` first")
    return _score(options, folder)


def _make(options: argparse.Namespace, folder: Path) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # one for each time that a model is loaded
    from .make import make  # torch takes seconds to import, and scoring needs none of it

    (folder / INDEX).unlink(missing_ok=True)
    for model in MODELS:
        shutil.rmtree(folder / model, ignore_errors=True)
    probe = options.programs / "probe"
    made = make(folder, options.seed, probe, options.model, options.precision, lambda it: _is_wanted(options, it))
    print(*report.census_lines(made, made.cases), f"The cases are in {folder}.", sep="\n", file=sys.stderr)


def _score(options: argparse.Namespace, folder: Path) -> int:
    made = CaseSet.load(folder)
    record = folder / _MISSES
    missed_before = set(record.read_text().splitlines()) if record.exists() else set()
    cases = [
        case
        for case in made.cases
        if case.model in options.model and case.precision in options.precision and case.view in options.view
        if _is_wanted(options, case) and (case.ours in missed_before or not options.failed)
    ]
    if not cases:
        print("error: no case is left after the filters", file=sys.stderr)
        return 2
    results = score(folder, cases, options.programs, options.tool)
    cleared = {case.ours for case in cases} if set(options.tool) == set(TOOLS) else set()
    record.write_text("".join(f"{ours}\n" for ours in sorted(missed_before - cleared | set(report.misses(results)))))
    print(*report.miss_lines(results), "", *report.census_lines(made, cases), *report.table_lines(results), sep="\n")
    return 0 if report.goals_met(results) else 1


def _is_wanted(options: argparse.Namespace, port: "Recipe | Case") -> bool:
    return port.kind in options.kind and any(fnmatchcase(port.name, glob) for glob in options.fault)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev bench accuracy", description="Exits 1 when a goal is missed.")
    add = parser.add_argument
    add("phase", nargs="?", choices=["make", "score"], help="only make the cases anew, or only score them")
    add("--seed", type=int, default=1, help="of the weights, prompts, pictures and fault values")
    add("--cases", type=Path, metavar="DIR", help="where the cases are kept (default: scratch/accuracy/seed-N)")
    add("--programs", type=Path, metavar="DIR", default=ROOT / "target" / "release", help="holds probe and compare")
    add("--model", nargs="+", choices=MODELS, default=MODELS)
    add("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--kind", nargs="+", choices=KINDS, default=KINDS)
    add("--fault", nargs="+", metavar="GLOB", default=["*"], help="the ports' names, such as 'rope-*'")
    add("--view", nargs="+", choices=VIEWS, default=VIEWS, help="score only the ports that dump these taps")
    add("--tool", nargs="+", choices=TOOLS, default=TOOLS, help="score only this tool")
    add("--failed", action="store_true", help="score only the cases that missed when they were last scored")
    return parser


if __name__ == "__main__":
    sys.exit(main())
