"""python -m bench.bugs [make|score]: makes the cases that are missing, then scores them, and writes docs/bugs.md."""

import argparse
import multiprocessing
import os
import shutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import groupby
from pathlib import Path

from tqdm import tqdm

from bench import ROOT

from ..pages import write_between_marks
from ..warm import with_warm_worker
from . import report
from .cases import PARTS, PRECISIONS, Case, all_cases
from .measures import Result
from .score import score

_PUBLISHED_SEED = 1


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    known = all_cases(ROOT / "scratch" / "bugs" / f"seed-{options.seed}")
    wanted = [case for case in known if case.matches(options.bug) and case.part in options.part]
    if not wanted:
        parser.error("no case has such a name")
    missing = [case for case in wanted if not case.is_made]
    if options.phase == "make":
        return _make(wanted, known, options)
    if missing and options.phase == "score":
        parser.error(f"{missing[0].name} has not been made; run `make` first")
    if missing and (code := _make(missing, known, options)):
        return code

    results = _score(wanted, options)
    print("", *report.table_lines(results), sep="\n")
    if options.seed == _PUBLISHED_SEED:
        _publish(known)
    return 0 if report.goals_met(results) else 1


def _publish(cases: list[Case]) -> None:
    """Only the precisions at which every case has been scored."""
    whole = tuple(low for low in PRECISIONS if len(_results(cases, (low,))) == len(_runs(cases, (low,))))
    if whole:
        write_between_marks(ROOT / "docs" / "bugs.md", "bugs", report.section(_results(cases, whole)))


def _make(wanted: list[Case], known: list[Case], options: argparse.Namespace) -> int:
    from .make import make  # transformers takes seconds to import, and scoring may need none of it

    code, jobs = 0, {}
    with _processes(options) as pool:
        for model, group in groupby(wanted, lambda case: case.model):
            cases = list(group)
            if len(cases) == sum(case.model == model for case in known):  # no other case depends on its reference
                shutil.rmtree(cases[0].folder.parent, ignore_errors=True)
            jobs[pool.submit(make, cases, options.seed)] = model
        for job in as_completed(jobs):
            try:
                print(*job.result(), sep="\n", flush=True)
            except Exception:  # the other models are still worth making
                print(f"error: the cases of {jobs[job]} were not made\n{traceback.format_exc()}", file=sys.stderr)
                code = 2
    return code


def _processes(options: argparse.Namespace) -> ProcessPoolExecutor:
    """Not threads, since a mistake is made by patching the model's code."""
    return ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))


def _score(cases: list[Case], options: argparse.Namespace) -> list[Result]:
    with with_warm_worker(options.programs) as programs, _processes(options) as pool:
        jobs = {
            pool.submit(score, case, precision, programs): (case, precision)
            for case, precision in _runs(cases, options.precision)
        }
        for job in tqdm(as_completed(jobs), total=len(jobs), unit="case", disable=None):
            job.result()
            if result := Result.load(*jobs[job]):
                for line in report.miss_lines(result, options.programs):
                    tqdm.write(line)
                sys.stdout.flush()
    return _results(cases, options.precision)


def _runs(cases: list[Case], precisions: tuple[str, ...]) -> list[tuple[Case, str]]:
    return [(case, precision) for case in cases for precision in precisions if precision in case.precisions]


def _results(cases: list[Case], precisions: tuple[str, ...]) -> list[Result]:
    return [result for case, precision in _runs(cases, precisions) if (result := Result.load(case, precision))]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev bench bugs", description="Exits 1 when a goal is missed.")
    add = parser.add_argument
    add("phase", nargs="?", choices=["make", "score"], help="only make the cases anew, or only score them")
    add("--bug", nargs="+", metavar="GLOB", default=["*"], help="such as '*rope*', 'gemma3/*' or 'healthy'")
    add("--part", nargs="+", choices=PARTS, default=["held-out"], help="held-out alone by default")
    add("--precision", nargs="+", choices=PRECISIONS, default=["bf16"], help="bf16 alone by default")
    add("--seed", type=int, default=_PUBLISHED_SEED, help="of the weights, prompts, pictures and the bugs' values")
    add("--programs", type=Path, metavar="DIR", default=ROOT / "target" / "release", help="holds probe")
    add("--jobs", type=int, default=os.cpu_count(), help="how many cases to make or score at once")
    return parser


if __name__ == "__main__":
    sys.exit(main())
