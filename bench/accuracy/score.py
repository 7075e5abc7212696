"""Runs `compare` and `probe --explain` on the cases, telling them nothing but the precision."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .cases import Case

TOOLS = ("compare", "explain")
_SECONDS = 600


@dataclass(frozen=True)
class Answer:
    command: str
    code: int
    error: str | None = None  # set where the tool gave no report
    verdict: str | None = None
    tap: str | None = None
    causes: list[dict[str, Any]] = field(default_factory=list)  # the main one first

    def __str__(self) -> str:
        names = "".join(f", {cause['id']}" for cause in self.causes)
        return self.error or f"{self.verdict}{f' at {self.tap}' if self.tap else ''}{names}"


@dataclass(frozen=True)
class Scored:
    case: Case
    answers: dict[str, Answer]  # by tool


def score(
    folder: Path, cases: Sequence[Case], programs: Path, tools: Sequence[str] = TOOLS, jobs: int | None = None
) -> list[Scored]:
    """Each answer is kept beside its case, so that a table can be made of several partial runs."""

    def ask_all(case: Case) -> Scored:
        answers = {tool: ask(_command(tool, programs, folder, case)) for tool in tools}
        for tool, answer in answers.items():
            _kept(folder, case, tool).write_text(json.dumps(asdict(answer)))
        return Scored(case, answers)

    with ThreadPoolExecutor(jobs or os.cpu_count()) as pool:
        return list(tqdm(pool.map(ask_all, cases), total=len(cases), unit="case", disable=None))


def last_scored(folder: Path, case: Case) -> Scored:
    files = {tool: file for tool in TOOLS if (file := _kept(folder, case, tool)).exists()}
    return Scored(case, {tool: Answer(**json.loads(file.read_text())) for tool, file in files.items()})


def _kept(folder: Path, case: Case, tool: str) -> Path:
    return folder / f"{case.ours}.{tool}.json"


def _command(tool: str, programs: Path, folder: Path, case: Case) -> list[str]:
    program = [str(programs / "compare")] if tool == "compare" else [str(programs / "probe"), "--explain"]
    return [*program, str(folder / case.reference), str(folder / case.ours), "--precision", case.precision]


def ask(command: list[str]) -> Answer:
    typed = shlex.join([Path(command[0]).name, *command[1:]])  # the program's folder may be a temporary one
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    try:
        done = subprocess.run([*command, "--json"], capture_output=True, text=True, env=one_thread, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return Answer(typed, 2, f"no answer in {_SECONDS} s")
    if done.returncode not in (0, 1, 3) or not done.stdout:
        return Answer(typed, done.returncode, f"exit {done.returncode}: {' '.join(done.stderr.split())[-300:]}")
    report = json.loads(done.stdout)
    main = [report["cause"]] if report.get("cause") else []
    causes = main + [cause for cause in report.get("causes") or [] if cause not in main]
    return Answer(typed, done.returncode, None, report["verdict"], report["tap"], causes)
