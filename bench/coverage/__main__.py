"""python -m bench.coverage [MODEL_TYPE ...]: tries each architecture, and writes docs/architectures.md."""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from bench import ROOT
from fixtures.shrink import Architecture, architectures

from . import table
from .trial import Outcome, attempt


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench coverage", description="Exits 1 when a goal is missed.")
    add = parser.add_argument
    add("only", nargs="*", metavar="MODEL_TYPE", help="try only these; the others keep their last result")
    add("--programs", type=Path, metavar="DIR", default=ROOT / "target" / "release", help="holds probe")
    add("--jobs", type=int, default=os.cpu_count(), help="how many to try at once")
    options = parser.parse_args()
    known = architectures()
    if unknown := set(options.only) - {each.model_type for each in known}:
        parser.error(f"transformers has no language or image-text model {', '.join(sorted(unknown))}")
    folder = ROOT / "scratch" / "coverage"
    folder.mkdir(parents=True, exist_ok=True)
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    multiprocessing.set_forkserver_preload(["bench.coverage.trial", "layerbisect.reference.session"])

    wanted = [each for each in known if each.model_type in options.only or not options.only]
    with ThreadPoolExecutor(options.jobs) as pool:
        tried = pool.map(lambda each: _apart(each, folder / each.model_type, options.programs), wanted)
        for outcome in tqdm(tried, total=len(wanted), unit="model", disable=None):
            tqdm.write(f"{outcome.model_type}: {outcome.result} {outcome.reason[:300]}")
            (folder / f"{outcome.model_type}.json").write_text(json.dumps(asdict(outcome)))

    files = [folder / f"{each.model_type}.json" for each in known]
    outcomes = [Outcome(**json.loads(file.read_text())) for file in files if file.exists()]
    print(*table.summary(outcomes), sep="\n")
    if len(outcomes) == len(known):
        (ROOT / "docs" / "architectures.md").write_text(table.page(outcomes))
    return int(any(table.share(outcomes, kind) < goal for kind, goal in table.GOALS.items()))


def _apart(architecture: Architecture, folder: Path, programs: Path) -> Outcome:
    """In a process of its own, since a model's code may crash. The files of one that doesn't pass are kept."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        try:
            outcome = process.submit(attempt, architecture, folder, programs).result()
        except BrokenProcessPool:
            outcome = Outcome(architecture.model_type, architecture.takes_pictures, "failed", "the process crashed")
    if outcome.result != "failed":
        shutil.rmtree(folder, ignore_errors=True)
    return outcome


if __name__ == "__main__":
    sys.exit(main())
