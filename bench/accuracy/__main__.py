"""python -m bench.accuracy [make|score|report]: makes any missing cases, scores them and writes the tables."""

import argparse
import os
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from bench import ROOT

from ..pages import write_between_marks
from ..warm import with_warm_worker
from . import report
from .cases import INDEX, KINDS, MODELS, PRECISIONS, VIEWS, Case, CaseSet
from .score import TOOLS, last_scored, score

if TYPE_CHECKING:
    from .plan import Recipe

_MISSES = "misses.txt"
_PAGE = ROOT / "docs" / "accuracy.md"
_PUBLISHED_SEED = 6
# The others leave a step unexplained or make the whole model one step, and take most of the time.
_ORDINARY_KINDS, _ORDINARY_VIEWS = ("healthy", "fault", "pair"), ("default",)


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
    code = 0 if options.phase == "report" else _score(options, folder)
    if options.seed == _PUBLISHED_SEED:
        _publish(folder)
    return code


def _publish(folder: Path) -> None:
    """Writes the ordinary run's tables into the docs, once each of its cases has been scored."""
    cases = CaseSet.load(folder).cases
    results = [last_scored(folder, it) for it in cases if it.kind in _ORDINARY_KINDS and it.view in _ORDINARY_VIEWS]
    is_whole = {(it.model, it.precision) for it in cases} >= {(model, "bf16") for model in MODELS}
    if is_whole and all(len(result.answers) == len(TOOLS) for result in results):
        write_between_marks(_PAGE, "accuracy", [*report.table_lines(results), "", *report.model_lines(results)])


def _make(options: argparse.Namespace, folder: Path) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # one for each time that a model is loaded
    from .make import make  # torch takes seconds to import, and scoring needs none of it

    (folder / INDEX).unlink(missing_ok=True)
    for model in MODELS:
        shutil.rmtree(folder / model, ignore_errors=True)
    probe = options.programs / "probe"
    made = make(folder, options.seed, probe, options.model, options.precision, lambda it: _has_name(options, it))
    print(*report.census_lines(made, made.cases), f"The cases are in {folder}.", sep="\n", file=sys.stderr)


def _score(options: argparse.Namespace, folder: Path) -> int:
    made = CaseSet.load(folder)
    record = folder / _MISSES
    missed_before = set(record.read_text().splitlines()) if record.exists() else set()
    cases = [
        case
        for case in made.cases
        if case.model in options.model and case.precision in options.precision and case.view in options.view
        if case.kind in options.kind and _has_name(options, case)
        if (case.ours in missed_before or not options.failed)
    ]
    if not cases:
        print("error: no case is left after the filters", file=sys.stderr)
        return 2
    with with_warm_worker(options.programs) as programs:
        results = score(folder, cases, programs, options.tool)
    cleared = {case.ours for case in cases} if set(options.tool) == set(TOOLS) else set()
    record.write_text("".join(f"{ours}\n" for ours in sorted(missed_before - cleared | set(report.misses(results)))))
    print(*report.miss_lines(results), "", *report.census_lines(made, cases), *report.table_lines(results), sep="\n")
    return 0 if report.goals_met(results) else 1


def _has_name(options: argparse.Namespace, port: "Recipe | Case") -> bool:
    return any(fnmatchcase(port.name, glob) for glob in options.fault)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev bench accuracy", description="Exits 1 when a goal is missed.")
    add = parser.add_argument
    add("phase", nargs="?", choices=["make", "score", "report"], help="do only this part")
    add("--seed", type=int, default=_PUBLISHED_SEED, help="of the weights, prompts, pictures and fault values")
    add("--cases", type=Path, metavar="DIR", help="where the cases are kept (default: scratch/accuracy/seed-N)")
    add("--programs", type=Path, metavar="DIR", default=ROOT / "target" / "release", help="holds probe and compare")
    add("--model", nargs="+", choices=MODELS, default=MODELS)
    add("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--kind", nargs="+", choices=KINDS, default=_ORDINARY_KINDS)
    add("--fault", nargs="+", metavar="GLOB", default=["*"], help="the ports' names, such as 'rope-*'")
    add("--view", nargs="+", choices=VIEWS, default=_ORDINARY_VIEWS, help="score only the ports that dump these taps")
    add("--tool", nargs="+", choices=TOOLS, default=TOOLS, help="score only this tool")
    add("--failed", action="store_true", help="score only the cases that missed when they were last scored")
    return parser


if __name__ == "__main__":
    sys.exit(main())
