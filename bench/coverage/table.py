"""The page of the docs that lists every architecture."""

import textwrap
from collections.abc import Sequence
from importlib.metadata import version

from .trial import Outcome

GOALS = {False: 0.95, True: 0.85}  # by whether the models take pictures
_KINDS = {False: "language models", True: "image-text models"}
_LONGEST_REASON = 170

_OPENING = """# Architectures

`./dev bench coverage` writes this page. It shrinks each causal language model and image-text model of transformers
{version} to a tiny random checkpoint, and runs it in bf16 with the two halves of one matrix exchanged in one layer. An
architecture passes if `probe --explain` reproduces the reference in every step of the prompt, and finds that layer
wrong and no other. One that is both kinds counts as an image-text model, and gets a picture.

Random weights show that the replay follows the architecture's code. They can't show a quirk of a published checkpoint;
[Models](models.md) says what has run on real weights.

| | in transformers | shrunk and run | pass | goal | of those, with a cause named |
|---|---|---|---|---|---|"""


def share(outcomes: Sequence[Outcome], takes_pictures: bool) -> float:
    """Of those that transformers can run."""
    results = [
        each.result for each in outcomes if each.takes_pictures == takes_pictures and each.result != "unrunnable"
    ]
    return 1 - results.count("failed") / len(results) if results else 1


def summary(outcomes: Sequence[Outcome]) -> list[str]:
    lines = []
    for takes_pictures, kind in _KINDS.items():
        results = [each.result for each in outcomes if each.takes_pictures == takes_pictures]
        named, runnable = results.count("named"), len(results) - results.count("unrunnable")
        passed = f"{named + results.count('placed')} ({share(outcomes, takes_pictures):.1%})"
        lines.append(f"| {kind} | {len(results)} | {runnable} | {passed} | {GOALS[takes_pictures]:.0%} | {named} |")
    return lines


def page(outcomes: Sequence[Outcome]) -> str:
    parts = ["\n".join([_OPENING.format(version=version("transformers")), *summary(outcomes)])]
    for takes_pictures, kind in _KINDS.items():
        passing = [
            each for each in outcomes if each.takes_pictures == takes_pictures and each.result in ("named", "placed")
        ]
        parts += [
            f"## The {kind} that pass",
            textwrap.fill(", ".join(f"`{each.model_type}`" for each in passing), 120, break_on_hyphens=False),
        ]
    parts += ["## Those that fail", _reasons(outcomes, "failed")]
    parts += [
        "## Those that were not tested",
        "`fixtures/shrink` gave no checkpoint of these that transformers can build and run in bf16. Most need sizes,\n"
        "tokens or a processor that its rules lack, so this says nothing about a real checkpoint, good or bad.",
        _reasons(outcomes, "unrunnable"),
    ]
    return "\n\n".join(parts) + "\n"


def _reasons(outcomes: Sequence[Outcome], result: str) -> str:
    lines = ["| `model_type` | pictures | reason |", "|---|---|---|"]
    for each in (each for each in outcomes if each.result == result):
        reason = textwrap.shorten(each.reason.replace("`", "'").replace("|", "/"), _LONGEST_REASON, placeholder=" ...")
        lines.append(f"| `{each.model_type}` | {'yes' if each.takes_pictures else ''} | `{reason}` |")
    return "\n".join(lines)
