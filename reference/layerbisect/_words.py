"""Lists, as messages give them."""

from collections.abc import Iterable


def ranges(numbers: Iterable[int]) -> str:
    """Such as `0-2,5`."""
    all_of = set(numbers)
    firsts = sorted(number for number in all_of if number - 1 not in all_of)
    lasts = sorted(number for number in all_of if number + 1 not in all_of)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def some(names: list[str]) -> str:
    """The first few, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
