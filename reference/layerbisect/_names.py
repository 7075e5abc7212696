"""Name maps: which of an engine's modules or values is which tap."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from ._taps import is_tap

_NUMBER = re.compile(r"\{N([+-][0-9]+)?\}")
_Value = TypeVar("_Value")


def resolve(names: Mapping[str, str], available: Collection[str], what: str) -> dict[str, str]:
    """The source of each tap. In `names`, `{N}` stands for a number, and `{N-1}` or `{N+8}` for one beside it."""
    sources: dict[str, str] = {}
    for pattern, tap in names.items():
        if not is_tap(_NUMBER.sub("0", tap)) or tap.startswith("decode."):
            raise ValueError(f"names: {tap!r} is not a tap, such as ids, embed, layer.{{N}}.out or final_norm")
        if bool(_NUMBER.search(pattern)) != bool(_NUMBER.search(tap)):
            raise ValueError(f"names: {pattern!r} and {tap!r} must both have {{N}}, or neither")
        matches = numbered({name: name for name in available}, pattern)
        if not matches:
            near = difflib.get_close_matches(_NUMBER.sub("0", pattern), list(available), cutoff=0.4)
            raise ValueError(
                f"names: {pattern!r} matches no {what}" + (f"; near it: {', '.join(near)}" if near else "")
            )
        indices = {number + _shift(tap): name for number, name in matches.items()}
        sources |= {_NUMBER.sub(str(index), tap): name for index, name in indices.items() if index >= 0}
    return sources


def numbered(values: Mapping[str, _Value], pattern: str) -> dict[int, _Value]:
    """The values whose names fit `pattern`, by their N. A pattern without one gives 0."""
    expression = re.compile("([0-9]+)".join(map(re.escape, _NUMBER.split(pattern)[::2])))
    matches = (match for name in values if (match := expression.fullmatch(name)))
    return {int(match[1]) - _shift(pattern) if match.groups() else 0: values[match[0]] for match in matches}


def _shift(text: str) -> int:
    return int(match[1] or 0) if (match := _NUMBER.search(text)) else 0
