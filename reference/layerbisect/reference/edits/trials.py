"""Tries out the few edits that may send the model's code down a path that it can't take, such as a flipped switch."""

from collections.abc import Callable
from dataclasses import replace

from .edit import Choice, Edit, Fault, Rows, Scale
from .kinds.expressions import ACTIVATIONS

_RISKY = ("config-", "attribute-flag", "input-of-layer", "positions-scaled")


def without_failing_values(edit: Edit, layers: frozenset[int], runs: Callable[[Fault], bool]) -> Edit | None:
    """The edit with those of its choices that run; None if it doesn't run at all."""
    parameter = edit.parameter
    is_count = edit.kind == "attribute-value" and isinstance(parameter, Choice)
    if not is_count and not edit.kind.startswith(_RISKY):
        return edit

    def works(value: str | None) -> bool:
        return value in ACTIVATIONS or runs(Fault(edit.key, value, layers or None))

    if isinstance(parameter, Choice):
        names = tuple(filter(works, parameter.names))
        return replace(edit, parameter=Choice(names)) if names else None
    if isinstance(parameter, Scale):
        return edit if works(repr((parameter.healthy or 1) * 0.77)) else None  # a fit tries fractions
    return edit if works("2" if isinstance(parameter, Rows) else None) else None
