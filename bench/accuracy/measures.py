"""What counts as right, and the goal for each line of the table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from bench import ROOT

from .cases import KINDS, PRECISIONS, VIEWS, Case, Injected
from .score import Answer, Scored

_FAULTS_PAGE = ROOT / "docs" / "faults.md"

Test = Callable[[Case, Answer], bool | None]  # None where the case has nothing to test


@dataclass(frozen=True)
class Tally:
    passed: int
    missed: list[Scored]

    @property
    def total(self) -> int:
        return self.passed + len(self.missed)


@dataclass(frozen=True)
class Measure:
    label: str
    tool: str
    passes: Test
    kinds: tuple[str, ...] = ("fault",)
    views: tuple[str, ...] = ("default",)
    goals: dict[str, int] = field(default_factory=dict)  # by precision, the percentage that must pass
    counts_misses: bool = False  # how the table shows it

    def tally(self, results: Sequence[Scored], precision: str) -> Tally:
        outcomes = [
            (result, self.passes(result.case, result.answers[self.tool]))
            for result in results
            if self.tool in result.answers and result.case.precision == precision
            if result.case.kind in self.kinds and result.case.view in self.views
        ]
        return Tally(sum(bool(passed) for _, passed in outcomes), [one for one, passed in outcomes if passed is False])

    def is_met(self, tally: Tally, precision: str) -> bool:
        return 100 * tally.passed >= self.goals.get(precision, 0) * tally.total


def right_tap(case: Case, answer: Answer) -> bool:
    return answer.code == 1 and answer.tap == case.first_tap


def right_cause(case: Case, answer: Answer) -> bool:
    return {bug.id for bug in case.injected} <= {cause["id"] for cause in answer.causes}


def no_wrong_name(case: Case, answer: Answer) -> bool:
    """Only the catalogue's names can be told by their ids. `./dev bench bugs` tests the derived ones."""
    return {cause["id"] for cause in answer.causes} & _catalogue() <= {bug.id for bug in case.injected}


@cache
def _catalogue() -> set[str]:
    return set(re.findall(r"^\| `([a-z0-9-]+)", _FAULTS_PAGE.read_text(), re.MULTILINE))


def no_alarm(_: Case, answer: Answer) -> bool:
    return answer.code != 1 and not answer.causes and answer.error is None


def passed(_: Case, answer: Answer) -> bool:
    return answer.code == 0


def answered(_: Case, answer: Answer) -> bool:
    return answer.error is None


def right_value(case: Case, answer: Answer) -> bool | None:
    bug, cause = _named(case, answer)
    if cause is None or bug.value is None:
        return None
    if isinstance(bug.value, str) or not isinstance(cause["value"], int | float):
        return bool(cause["value"] == bug.value)
    return abs(cause["value"] - bug.value) <= 0.1 * abs(bug.value)


def right_layers(case: Case, answer: Answer) -> bool | None:
    bug, cause = _named(case, answer)
    return None if cause is None or bug.layers is None else bool(cause["layers"] == bug.layers)


def _named(case: Case, answer: Answer) -> tuple[Injected, dict[str, Any] | None]:
    [bug] = case.injected
    return bug, next((cause for cause in answer.causes if cause["id"] == bug.id), None)


def _goals(*percentages: int) -> dict[str, int]:
    return dict(zip(PRECISIONS, percentages, strict=False))


def _never(label: str, tool: str, passes: Test, kinds: tuple[str, ...]) -> Measure:
    return Measure(label, tool, passes, kinds, VIEWS, _goals(100, 100, 100, 100), counts_misses=True)


def _in_view(view: str, label: str) -> list[Measure]:
    return [
        Measure(f"{label}: compare's first tap", "compare", right_tap, views=(view,)),
        Measure(f"{label}: explain's first tap", "explain", right_tap, views=(view,)),
        Measure(f"{label}: right cause", "explain", right_cause, views=(view,)),
    ]


NAMED = Measure("explain names the right cause", "explain", right_cause, goals=_goals(100, 96, 94, 85))
SECTIONS = {
    "Goals": [
        Measure("compare gives the right first tap", "compare", right_tap, goals=_goals(100, 95, 90, 55)),
        Measure("explain gives the right first tap", "explain", right_tap, goals=_goals(100, 97, 95, 85)),
        NAMED,
        _never("false alarms of compare", "compare", no_alarm, ("healthy",)),
        _never("false alarms of explain", "explain", no_alarm, ("healthy",)),
        _never("wrong names", "explain", no_wrong_name, ("fault", "outside", "pair")),
        Measure("right cause from argmax alone", "explain", right_cause, views=("argmax",), goals={"bf16": 75}),
        Measure("outside the catalogue: located", "explain", right_tap, ("outside",), goals=_goals(100, 100)),
        _never("compare fails to run", "compare", answered, KINDS),
        _never("explain fails to run", "explain", answered, KINDS),
    ],
    "Further figures": [
        Measure("healthy: compare exits 0", "compare", passed, ("healthy",)),
        Measure("healthy: explain exits 0", "explain", passed, ("healthy",)),
        Measure("once named: value within 10%", "explain", right_value),
        Measure("once named: right layers", "explain", right_layers),
        Measure("outside the catalogue: compare's first tap", "compare", right_tap, ("outside",)),
        Measure("two faults: both named", "explain", right_cause, ("pair",)),
        *_in_view("blocks", "with .attn and .mlp"),
        *_in_view("some-layers", "every third layer"),
        *_in_view("no-tower", "no tower taps"),
    ],
}
MEASURES = [measure for section in SECTIONS.values() for measure in section]
