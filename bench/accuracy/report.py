"""The table, and the list of misses."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..pages import aligned
from .cases import MODELS, PRECISIONS, Case, CaseSet, Injected
from .measures import MEASURES, NAMED, SECTIONS, Measure
from .score import Scored


def goals_met(results: Sequence[Scored]) -> bool:
    return all(measure.is_met(measure.tally(results, low), low) for measure in MEASURES for low in PRECISIONS)


def misses(results: Sequence[Scored]) -> dict[str, list[tuple[Measure, Scored]]]:
    """By the port's folder, every measure that it fails."""
    found = defaultdict(list)
    for measure in MEASURES:
        for precision in PRECISIONS:
            for result in measure.tally(results, precision).missed:
                found[result.case.ours].append((measure, result))
    return dict(sorted(found.items()))


def miss_lines(results: Sequence[Scored]) -> Iterator[str]:
    for ours, failed in misses(results).items():
        result = failed[0][1]
        yield f"{ours}: {_truth(result.case)}"
        for tool, answer in result.answers.items():
            if labels := [measure.label for measure, _ in failed if measure.tool == tool]:
                found = "".join(f" [{_details(c['value'], c['layers'])}]" for c in answer.causes)
                yield f"  {tool}: {answer}{found}   (misses: {'; '.join(labels)})"
                yield f"    {answer.command}"


def census_lines(made: CaseSet, cases: Sequence[Case]) -> Iterator[str]:
    counts = Counter((case.kind, case.source) for case in cases if case.view == "default")
    ports = ", ".join(f"{count} {kind} from {source}" for (kind, source), count in sorted(counts.items()))
    yield f"Seed {made.seed}. Ports: {ports}. {len(cases) - counts.total()} more cases have other taps of these."
    for model, names in made.inapplicable.items():
        yield f"Left out on {model}, since they change nothing in f32: {', '.join(names)}."


def table_lines(results: Sequence[Scored]) -> Iterator[str]:
    for title, measures in SECTIONS.items():
        rows = [[measure.label, *(_cell(measure, results, low) for low in PRECISIONS)] for measure in measures]
        yield ""
        yield from _table(title, [row for row in rows if any(row[1:])])


def model_lines(results: Sequence[Scored]) -> Iterator[str]:
    def row(model: str) -> list[str]:
        own = [result for result in results if result.case.model == model]
        return [f"`{model}`", *(_cell(replace(NAMED, goals={}), own, low) for low in PRECISIONS)]

    yield from _table("The right cause, by model", list(map(row, MODELS)))


def _table(title: str, rows: list[list[str]]) -> Iterator[str]:
    return aligned([[title, *PRECISIONS], *rows])


def _cell(measure: Measure, results: Sequence[Scored], precision: str) -> str:
    tally = measure.tally(results, precision)
    if tally.total == 0:
        return ""
    missed = "" if measure.is_met(tally, precision) else " MISSED"
    if measure.counts_misses:
        return f"{len(tally.missed)} of {tally.total}{missed}"
    goal = f", goal {measure.goals[precision]}%" if precision in measure.goals else ""
    return f"{tally.passed / tally.total:.1%} ({tally.passed}/{tally.total}{goal}){missed}"


def _truth(case: Case) -> str:
    bugs = " and ".join(map(_bug, case.injected)) or "healthy"
    return f"{bugs}, chunk {case.chunk}" + (f", first wrong at {case.first_tap}" if case.first_tap else "")


def _bug(bug: Injected) -> str:
    return f"{bug.id}{f' ({bug.form})' if bug.form else ''} [{_details(bug.value, bug.layers)}]"


def _details(value: object, layers: list[int] | None) -> str:
    shown = "" if value is None else f"={value:.4g}" if isinstance(value, float) else f"={value}"
    if not layers:
        return shown
    is_run = len(layers) > 2 and layers == list(range(layers[0], layers[-1] + 1))
    return f"{shown}@{f'{layers[0]}-{layers[-1]}' if is_run else ','.join(map(str, layers))}"
