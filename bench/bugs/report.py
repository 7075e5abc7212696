"""The table, the list of misses, and the page of the docs."""

import shlex
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from ..pages import aligned
from .cases import DECODE_STEPS, PRECISIONS, STATED
from .measures import LEAST_REPRODUCED, MEASURES, Measure, Result
from .score import explain_flags

_OPENING = """# Bugs from public reports

`./dev bench bugs` writes this page. Each of its {bugs} bugs was reported against an inference engine or a port, and is
re-created here by patching transformers {version}, with no code shared with the faults that `--explain` tries. A model
picked the reports and wrote the patches from their descriptions; no engine is run. Where a report's own model or value
is out of reach, the bug is put in the nearest family, and its constants, layers and experts are drawn from a seed. A
hub id below is a published checkpoint, and every other model is a tiny random one. Held-out bugs were written apart
from the search, and [only their first scores are blind](accuracy.md#a-bug-that-it-has-never-seen).

Each port runs a prompt of 50 to 90 tokens, with a picture if it takes one, and {steps} decode steps: in torch's bf16
kernels, and with 4-bit weights. `q4` rounds as Q4_1 does, which `--explain` [recognises](explain.md#precision).
The held-out bugs also run as `q4-searched`, which fits each block's range as the K-quants do, and is not recognised. A
port dumps its inputs, each layer's output, `final_norm` and `argmax`, and `probe --explain` is told only the
precision. A crash or a timeout is a miss.

- The **first tap** is the first in which the same port, run in f32, has a row off by more than 1e-4.
- A bug is **named** if the causes' `reproduce` flags, run in f32 on another prompt, make {share:.0%} of its squared
  error at `final_norm`. Causes that fail this test are a **wrong name**.
- A bug of a kernel, a cache or a shard is **pinned** if it is named, or if the report has its module and its rows. A
  module inside the true one or directly around it will do, and so will half of the wrong experts with no healthy one.
  The rows match if half of those that are reported or wrong are both.
- A **false alarm** is a healthy port that is said to diverge, or gets no verdict.

## Results
"""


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
    held_out = [each for each in results if each.case.bug and each.case.bug.held_out]
    others = [each for each in results if each.case.bug and not each.case.bug.held_out]
    groups = {"all": results} | ({"not held out": others, "held out": held_out} if held_out else {})
    rows = [["", "precision", *groups, "goal"]]
    for measure in MEASURES:
        for precision in (low for low in PRECISIONS if measure.count(results, low)[1]):
            cells = [_cell(measure, group, precision) for group in groups.values()]
            goal = f"{measure.goals[STATED[precision]]}%" if measure.goals else "0"
            rows.append(
                [measure.label, precision, *cells, goal + ", missed" * (not measure.is_met(results, precision))]
            )
    return aligned(rows)


def page(results: Sequence[Result]) -> str:
    """`results` has every case at each of its precisions."""
    bugs = {each.case.name: bug for each in results if (bug := each.case.bug)}
    facts = {"bugs": len(bugs), "version": version("transformers"), "steps": DECODE_STEPS, "share": LEAST_REPRODUCED}
    lines = [_OPENING.format(**facts), *table_lines(results), "", "## The bugs", ""]
    lines += ["The size is the median error of the wrong rows in the first wrong tap, in f32.", ""]
    lines += [f"| bug | model | kind | size | {' | '.join(PRECISIONS)} |", "|---" * (4 + len(PRECISIONS)) + "|"]
    for name, bug in bugs.items():
        own = [each for each in results if each.case.name == name]
        kind = bug.kind + ", held out" * bug.held_out
        cells = [f"[{bug.name}]({bug.link}): {bug.summary}", f"`{bug.model}`", kind, f"{own[0].truth.error:.2%}"]
        outcomes = {each.precision: _outcome(each) for each in own}
        lines.append(f"| {' | '.join([*cells, *(outcomes.get(low, '') for low in PRECISIONS)])} |")
    return "\n".join(lines) + "\n"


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
