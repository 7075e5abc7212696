"""The cases on disk, and the truth about each, which the tools never see."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .registry import Bug, Place, all_bugs

STATED = {"bf16": "bf16", "q4": "q4", "q4-searched": "q4"}  # what the tools are told about each precision of a port
PRECISIONS = tuple(STATED)
PARTS = ("held-out", "reported")
DECODE_STEPS = 3


@dataclass(frozen=True)
class Truth:
    first_tap: str | None  # None for a healthy port
    rows: list[int]  # those of the first tap that are wrong in f32
    error: float  # the median of their relative errors
    place: Place | None
    other_input: list[str]  # the MODEL and INPUT flags of the prompt on which a name is tested


@dataclass(frozen=True)
class Case:
    """One port of one model, at every precision."""

    root: Path
    model: str
    bug: Bug | None

    @property
    def name(self) -> str:
        return f"{self.model.rpartition('/')[2]}/{self.bug.name if self.bug else 'healthy'}"

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def reference(self) -> Path:
        return self.folder.with_name("reference")

    @property
    def part(self) -> str:
        """The healthy ports go with the bugs that the search was developed on."""
        return "held-out" if self.bug and self.bug.held_out else "reported"

    @property
    def precisions(self) -> tuple[str, ...]:
        """To save time, the bugs that the search was developed on are scored with one quantiser."""
        return ("bf16", "q4") if self.bug and not self.bug.held_out else PRECISIONS

    @property
    def is_made(self) -> bool:
        return (self.folder / "truth.json").exists()

    def matches(self, globs: Iterable[str]) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs for name in (self.name, self.folder.name))

    def other_dump(self, with_bug: bool) -> Path:
        """An f32 run on the other prompt."""
        return self.folder / ("other-buggy" if with_bug else "other-healthy")

    def truth(self) -> Truth:
        saved = self.load("truth")
        return Truth(**saved | {"place": saved["place"] and Place(**saved["place"])})

    def save(self, name: str, record: Any) -> None:
        (self.folder / f"{name}.json").write_text(json.dumps(asdict(record)) + "\n")

    def load(self, name: str) -> Any:
        file = self.folder / f"{name}.json"
        return json.loads(file.read_text()) if file.exists() else None


def all_cases(root: Path) -> list[Case]:
    """For each model, a healthy port and then its bugs. The real models come last, since they are slow."""
    bugs = all_bugs()
    models = sorted({bug.model for bug in bugs}, key=lambda model: ("/" in model, model))
    return [Case(root, model, bug) for model in models for bug in [None, *(it for it in bugs if it.model == model)]]
