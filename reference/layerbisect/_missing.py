"""Tells the user of the taps that a capture looked for and did not get."""

import contextlib
import inspect
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from ._words import ranges

_NUMBER = re.compile(r"(?<=\.)[0-9]+")


def warn_of(missing: Mapping[str, str], rank: int | None = None) -> None:
    """`missing` has the likely reason for each tap."""
    if not missing:
        return
    reasons = dict.fromkeys(missing.values())
    lines = (f"\n  {_listed([tap for tap in missing if missing[tap] == reason])}: {reason}" for reason in reasons)
    whose = "" if rank is None else f" on rank {rank}"
    warnings.warn(f"the capture{whose} did not get these taps:{''.join(lines)}", stacklevel=users_frame())


def users_frame() -> int:
    """The `stacklevel` at which a warning from the caller points at the user's own line."""
    files = (frame.filename for frame in inspect.stack(0)[1:])
    ours = (f"{Path(__file__).parent}/", contextlib.__file__)
    return next((level for level, file in enumerate(files, 1) if not file.startswith(ours)), 1)


def _listed(taps: list[str]) -> str:
    """The layers of one kind become `layer.0-29.out`."""
    numbers: dict[str, list[int]] = {}
    for tap in taps:
        numbers.setdefault(_NUMBER.sub("#", tap), []).extend(map(int, _NUMBER.findall(tap)))
    return ", ".join(form.replace("#", ranges(found)) for form, found in numbers.items())
