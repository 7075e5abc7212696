"""A set of cases on disk: the dumps, and `cases.json` with the truth that the tools never see."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

MODELS = ("minicpmv4_7", "qwen3_vl", "smolvlm", "smolvlm-picture")
PRECISIONS = ("f32", "bf16", "q8", "q4")
KINDS = ("healthy", "fault", "outside", "pair")
VIEWS = ("default", "argmax", "blocks", "some-layers", "no-tower")
INDEX = "cases.json"

Value = float | str | None


@dataclass(frozen=True)
class Injected:
    id: str
    value: Value = None
    layers: list[int] | None = None  # None where the bug is not one of text layers
    form: str | None = None  # which of several ways to make the mistake


@dataclass(frozen=True)
class Case:
    model: str
    name: str
    kind: str  # "outside" is a bug that the catalogue lacks; "pair" is two faults at once
    source: str  # "transformers" or "probe"
    precision: str
    view: str  # which taps the port dumped
    chunk: int
    reference: str  # folders, relative to the set's
    ours: str
    injected: list[Injected]
    first_tap: str | None  # of those that the port dumped, the first that its f32 run gets wrong


@dataclass
class CaseSet:
    seed: int
    cases: list[Case] = field(default_factory=list)
    inapplicable: dict[str, list[str]] = field(default_factory=dict)  # by model: bugs that change nothing in f32

    def save(self, folder: Path) -> None:
        (folder / INDEX).write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / INDEX).read_text())
        return cls(saved["seed"], list(map(_case, saved["cases"])), saved["inapplicable"])


def _case(saved: dict[str, Any]) -> Case:
    fields: dict[str, Any] = saved | {"injected": [Injected(**bug) for bug in saved["injected"]]}
    return Case(**fields)
