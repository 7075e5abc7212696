"""What counts as right, and the goals."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from .cases import STATED, Case, Truth
from .score import Answer

_LEAST_REPRODUCED = 0.95
_LEAST_OVERLAP = 0.5


@dataclass(frozen=True)
class Result:
    case: Case
    precision: str
    truth: Truth
    answer: Answer

    @classmethod
    def load(cls, case: Case, precision: str) -> Self | None:
        saved = case.load(precision)
        return None if saved is None else cls(case, precision, case.truth(), Answer(**saved))

    @property
    def kind(self) -> str:
        return self.case.bug.kind if self.case.bug else "healthy"

    def has_first_tap(self) -> bool:
        return self.answer.verdict == "diverged" and self.answer.tap == self.truth.first_tap

    def is_named(self) -> bool:
        return self.answer.reproduced >= _LEAST_REPRODUCED

    def is_pinned(self) -> bool:
        return self.is_named() or (self._has_module() and self._has_rows())

    def has_wrong_name(self) -> bool:
        """A cause with no flags to test is held against the tool too, unless it pins a kernel."""
        is_testable = any(cause["reproduce"] for cause in self.answer.causes)
        return bool(self.answer.causes) and not (self.is_named() if is_testable else self.is_pinned())

    def is_false_alarm(self) -> bool:
        return self.answer.verdict in (None, "diverged") or bool(self.answer.causes)

    def _has_module(self) -> bool:
        place, answer = self.truth.place, self.answer
        if place is None:
            return False
        sites = [each["site"] for each in [*answer.causes, answer.step] if each and each["site"]]
        has_experts = set(answer.wrong_experts) <= set(place.experts) and _overlap(answer.wrong_experts, place.experts)
        return has_experts or any(_is_close(site, true) for site in sites for true in place.sites)

    def _has_rows(self) -> bool:
        """In a layer that has the bug. A cause gives no rows, so it fits only a bug that spares none."""
        place, step = self.truth.place, self.answer.step
        found = re.fullmatch(r"(decode\.)?layer\.(\d+)\.out", step["tap"] if step else self.answer.tap or "")
        if not (place and found) or bool(found[1]) != place.decode_only:
            return False
        if place.layers and int(found[2]) not in place.layers:
            return False
        return _overlap(step["rows"], self.truth.rows) if step else not (place.first_row or place.experts)


def _is_close(site: str, true: str) -> bool:
    """Whether `site` is the true module, lies inside it, or directly holds it."""
    return f"{site}.".startswith(f"{true}.") or site == true.rpartition(".")[0]


def _overlap(found: Sequence[int], true: Sequence[int]) -> bool:
    both, either = set(found) & set(true), set(found) | set(true)
    return bool(both) and len(both) >= _LEAST_OVERLAP * len(either)


@dataclass(frozen=True)
class Measure:
    label: str
    kinds: tuple[str, ...]
    holds: Callable[[Result], bool]
    goals: dict[str, int] | None = None  # percent, by precision; None for what must never hold

    def misses(self, result: Result) -> bool:
        return result.kind in self.kinds and self.holds(result) == (self.goals is None)

    def count(self, results: Sequence[Result], precision: str) -> tuple[int, int]:
        """For how many it holds, out of how many."""
        counted = [each for each in results if each.kind in self.kinds and each.precision == precision]
        return sum(map(self.holds, counted)), len(counted)

    def is_met(self, results: Sequence[Result], precision: str) -> bool:
        held, total = self.count(results, precision)
        return held == 0 if self.goals is None else 100 * held >= self.goals[STATED[precision]] * total


MEASURES = (
    Measure("right first tap", ("model", "kernel"), Result.has_first_tap, {"bf16": 97, "q4": 85}),
    Measure("model bugs named", ("model",), Result.is_named, {"bf16": 88, "q4": 75}),
    Measure("kernel bugs pinned", ("kernel",), Result.is_pinned, {"bf16": 75, "q4": 50}),
    Measure("wrong names", ("model", "kernel"), Result.has_wrong_name),
    Measure("false alarms", ("healthy",), Result.is_false_alarm),
)
