"""The table, the list of misses, and a section of the docs."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..pages import aligned
from .cases import PARTS, PRECISIONS, STATED
from .measures import MEASURES, Measure, Result
from .score import explain_flags


def goals_met(results: Sequence[Result]) -> bool:
    return all(measure.is_met(results, precision) for measure in MEASURES for precision in PRECISIONS)


def miss_lines(result: Result, programs: Path) -> Iterator[str]:
    missed = [measure.label for measure in MEASURES if measure.misses(result)]
    if not missed:
        return
    truth, answer = result.truth, result.answer
    yield f"{result.case.name} at {result.precision} misses: {'; '.join(missed)}"
    if truth.first_tap:
        sites = f" in {' and '.join(truth.place.sites)}" if truth.place else ""
        yield f"  truth: {len(truth.rows)} rows of {truth.first_tap}{sites}, off by {truth.error:.2%}"
    found = [f"{answer.verdict} at {answer.tap}"] if answer.verdict else []
    found += [shlex.join(cause["reproduce"] or [cause["id"]]) for cause in answer.causes]
    found += [f"reproduces {answer.reproduced:.1%}"] if answer.causes else []
    found += [f"{len(step['rows'])} rows of {step['tap']} in {step['site']}"] if (step := answer.step) else []
    found += [f"experts {answer.wrong_experts}"] if answer.wrong_experts else []
    yield f"  found: {'; '.join(found + ([answer.failure] if answer.failure else []))}"
    yield f"  {shlex.join([str(programs / 'probe'), *explain_flags(result.case, result.precision)])}"


def table_lines(results: Sequence[Result]) -> Iterator[str]:
    groups = {part: own for part in PARTS if (own := [each for each in results if each.case.part == part])}
    groups = ({"all": list(results)} if len(groups) > 1 else {}) | groups
    rows = [["", "precision", *groups, "goal"]]
    for measure in MEASURES:
        for precision in (low for low in PRECISIONS if measure.count(results, low)[1]):
            cells = [_cell(measure, group, precision) for group in groups.values()]
            goal = f"{measure.goals[STATED[precision]]}%" if measure.goals else "0"
            rows.append(
                [measure.label, precision, *cells, goal + ", missed" * (not measure.is_met(results, precision))]
            )
    return aligned(rows)


def section(results: Sequence[Result]) -> list[str]:
    """`results` has every case, at some of the precisions."""
    bugs = {each.case.name: bug for each in results if (bug := each.case.bug)}
    precisions = [low for low in PRECISIONS if any(each.precision == low for each in results)]
    lines = [*table_lines(results), "", f"| bug | model | kind | size | {' | '.join(precisions)} |"]
    lines.append("|---" * (4 + len(precisions)) + "|")
    for name, bug in bugs.items():
        own = [each for each in results if each.case.name == name]
        kind = bug.kind + ", held out" * bug.held_out
        cells = [f"[{bug.name}]({bug.link}): {bug.summary}", f"`{bug.model}`", kind, f"{own[0].truth.error:.2%}"]
        outcomes = {each.precision: _outcome(each) for each in own}
        lines.append(f"| {' | '.join([*cells, *(outcomes.get(low, '') for low in precisions)])} |")
    return lines


def _cell(measure: Measure, results: Sequence[Result], precision: str) -> str:
    held, total = measure.count(results, precision)
    if total == 0:
        return ""
    return f"{held} of {total}" + (f" ({held / total:.1%})" if measure.goals else "")


def _outcome(result: Result) -> str:
    if result.answer.verdict != "diverged":
        return "not seen" if result.answer.verdict else "no answer"
    marks = {
        "named": result.is_named(),
        "pinned": result.is_pinned() and not result.is_named(),
        "wrong name": result.has_wrong_name(),
        "wrong tap": not result.has_first_tap(),
    }
    return ", ".join(mark for mark, holds in marks.items() if holds) or "right tap"
