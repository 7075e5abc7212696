"""Asks `probe --explain` about a case, telling it only the precision, and tests the names that it gives."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import dumps, programs
from .cases import DECODE_STEPS, STATED, Case


@dataclass
class Answer:
    failure: str | None = None  # why there is no report, or why its causes could not be run
    verdict: str | None = None
    tap: str | None = None
    causes: list[dict[str, Any]] = field(default_factory=list)
    step: dict[str, Any] | None = None
    wrong_experts: list[int] = field(default_factory=list)
    reproduced: float = 0.0  # the share of the bug's error that the causes make on the other prompt


def explain_flags(case: Case, precision: str) -> list[str]:
    return ["--explain", str(case.reference), str(case.folder / precision), "--precision", STATED[precision]]


def score(case: Case, precision: str, folder: Path) -> None:
    """Keeps the answer with the case. `folder` holds `probe`."""
    answer = Answer()
    try:
        report = json.loads(programs.probe(folder, *explain_flags(case, precision), "--json"))
        experts = (report.get("experts") or {}).get("wrong", [])
        answer = Answer(None, report["verdict"], report["tap"], report.get("causes", []), report.get("step"), experts)
        if case.bug:
            answer.reproduced = _reproduced(case, answer.causes, folder)
    except programs.Failure as failure:
        answer.failure = str(failure)
    case.save(precision, answer)


def _reproduced(case: Case, causes: list[dict[str, Any]], folder: Path) -> float:
    commands = [cause["reproduce"] for cause in causes if cause["reproduce"]]
    if not commands:
        return 0.0
    if len({command[0] for command in commands}) > 1:
        raise programs.Failure("no one program makes all of these mistakes")
    faults = [flag for command in commands for flag in command[1:]]
    with tempfile.TemporaryDirectory(dir=case.folder) as dump:
        output = [f"--decode={DECODE_STEPS}", "--taps=ids,final_norm", f"--dump={dump}"]
        flags = [*case.truth().other_input, *faults, *output]
        if commands[0][0] == "reference":
            programs.reference(*flags, "--floor=none")
        else:
            programs.probe(folder, *flags)
        return dumps.reproduced_share(case.other_dump(with_bug=False), case.other_dump(with_bug=True), Path(dump))
