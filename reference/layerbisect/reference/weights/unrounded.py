"""Finds tensors that were not quantised by their content: however they are arranged, they hold the same values."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations
from math import prod
from typing import TypeVar

import torch
from torch import Tensor

from .entry import FLOATS, Entry, Slot

_MOST_PARTS = 3  # q, k and v
_MOST_TO_COMBINE = 32
# What converters do to the values of a norm or a decay.
_FORMS: list[Callable[[Tensor], Tensor]] = [lambda same: same, lambda norm: norm + 1, lambda log: -log.exp().flip(0)]
_Part = TypeVar("_Part")


def find_values(entries: list[Entry], slots: list[Slot]) -> Iterator[tuple[list[Entry], list[Slot]]]:
    """Gives an entry with the slots that it merges, or a slot with the entries that it was split into."""
    entries = [entry for entry in entries if not entry.is_quantised]
    sizes = {entry: prod(entry.shape) for entry in entries} | {slot: slot.weight.numel() for slot in slots}
    taken: set[Entry | Slot] = set()

    @cache
    def ordered(*parts: Entry | Slot) -> Tensor:
        values = [part.read() if isinstance(part, Entry) else part.values.float() for part in parts]
        return torch.cat([each.flatten() for each in values]).sort().values

    for count in range(1, _MOST_PARTS + 1):
        merged = (([entry], list(parts)) for entry in entries for parts in _subsets(slots, count))
        split = ((list(parts), [slot]) for slot in slots for parts in _subsets(entries, count) if count > 1)
        for ours, theirs in (pair for pairs in (merged, split) for pair in pairs):
            if sum(map(sizes.__getitem__, ours)) != sum(map(sizes.__getitem__, theirs)) or taken & {*ours, *theirs}:
                continue
            tolerance = (ours[0].type or FLOATS["BF16"]).relative or 0
            if any(torch.allclose(ordered(*ours), form(ordered(*theirs)), tolerance, 1e-6) for form in _FORMS):
                taken.update(ours, theirs)
                yield ours, theirs
        entries, slots = [each for each in entries if each not in taken], [each for each in slots if each not in taken]


def _subsets(parts: Sequence[_Part], count: int) -> Iterator[tuple[_Part, ...]]:
    return combinations(parts if count == 1 or len(parts) <= _MOST_TO_COMBINE else [], count)
