"""Name maps: which of an engine's modules or values is which tap."""

import difflib
import re
from collections.abc import Collection, Mapping

from ._taps import is_tap


def resolve(names: Mapping[str, str], available: Collection[str], what: str) -> dict[str, str]:
    """The source of each tap. In `names`, `{N}` stands for the same number on both sides."""
    sources: dict[str, str] = {}
    for pattern, tap in names.items():
        if not is_tap(tap.replace("{N}", "0")) or tap.startswith("decode."):
            raise ValueError(f"names: {tap!r} is not a tap, such as ids, embed, layer.{{N}}.out or final_norm")
        if ("{N}" in pattern) != ("{N}" in tap):
            raise ValueError(f"names: {pattern!r} and {tap!r} must both have {{N}}, or neither")
        expression = re.compile(re.escape(pattern).replace(r"\{N\}", "([0-9]+)"))
        matches = [match for name in available if (match := expression.fullmatch(name))]
        if not matches:
            near = difflib.get_close_matches(pattern.replace("{N}", "0"), list(available), cutoff=0.4)
            raise ValueError(
                f"names: {pattern!r} matches no {what}" + (f"; near it: {', '.join(near)}" if near else "")
            )
        sources |= {tap.replace("{N}", str(int(match[1]))) if match.groups() else tap: match[0] for match in matches}
    return sources
