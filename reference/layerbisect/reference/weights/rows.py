"""Finds matrices by their content: a quantised row still points the way that its original does.

Going by rows makes it all one case whether a converter has renamed, merged, split, stacked or interleaved matrices.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from .entry import Entry, Slot

_COLUMNS = 128  # of a row, which are compared
# The cosine of a row with its original. It is about 0.9 at 2 bits, and 0 +- 0.09 for an unrelated row.
_ALIKE = 0.75
_GAP = 8  # a run ends after this many consecutive rows that don't match
_PROBES = (4, 256)  # how many rows are looked up at once, at least and at most


@dataclass
class Found:
    """The engine's rows for a slot, in the checkpoint's order. Those that weren't found are the checkpoint's."""

    slot: Slot
    rows: Tensor
    lacking: int
    entries: list[Entry] = field(default_factory=list)


def find_rows(entries: list[Entry], slots: list[Slot]) -> Iterator[Found]:
    """Gives each slot as soon as it is whole, and at the end those of which only some rows were found."""
    by_width = defaultdict(list)
    for slot in slots:
        if slot.axis is not None:
            by_width[slot.weight.shape[slot.axis]].append(slot)
    pools: dict[int, _Pool] = {}
    for entry in entries:
        for axis in (-1, -2) if len(entry.shape) > 1 else ():
            if (width := entry.shape[axis]) not in by_width or 0 in entry.shape:
                continue
            if width not in pools:
                pools[width] = _Pool(by_width[width])
            if pools[width].place(entry, entry.read().movedim(axis, -1).flatten(0, -2)):
                yield from pools[width].take(whole=True)
                break
    for pool in pools.values():
        yield from pool.take(whole=False)


class _Pool:
    """The rows of all slots of one width, one below the other."""

    def __init__(self, slots: list[Slot]) -> None:
        sketches = [_sketch(slot.as_rows(slot.values)) for slot in slots]
        self._slots, self._sketch = slots, torch.cat(sketches)
        self._ends = torch.tensor([len(sketch) for sketch in sketches]).cumsum(0)
        self._is_free = torch.ones(len(self._sketch), dtype=torch.bool)
        self._found: dict[int, Found] = {}

    def place(self, entry: Entry, rows: Tensor) -> bool:
        """Whether any of `rows` have found their originals."""
        places = self._match(_sketch(rows))
        sources = (places >= 0).nonzero().flatten()
        owners = torch.bucketize(places[sources], self._ends, right=True)
        for index in owners.unique().tolist():
            slot, own = self._slots[index], sources[owners == index]
            if index not in self._found:
                original = slot.as_rows(slot.values).to(torch.float32, copy=True)
                self._found[index] = Found(slot, original, len(original))
            found = self._found[index]
            found.rows[places[own] - (self._ends[index] - len(found.rows))] = rows[own]
            found.lacking -= len(own)
            found.entries.append(entry)
        return len(sources) > 0

    def take(self, whole: bool) -> Iterator[Found]:
        for index in [index for index, found in self._found.items() if found.lacking == 0 or not whole]:
            yield self._found.pop(index)

    def _match(self, sketch: Tensor) -> Tensor:
        """For each row its place in the pool, or -1. Looks a few up, and follows their stride as far as it holds."""
        places = torch.full((len(sketch),), -1)
        sample = torch.linspace(0, len(sketch) - 1, min(len(sketch), 4 * _GAP)).long()
        if (self._nearest(sketch[sample]) >= 0).float().mean() < 0.25:  # more than chance finds among many rows
            return places
        is_open, count = torch.ones(len(sketch), dtype=torch.bool), _PROBES[0]
        while len(rows := is_open.nonzero().flatten()[:count]):
            nearest = self._nearest(sketch[rows])
            is_open[rows] = False
            for row, place in zip(rows.tolist(), nearest.tolist(), strict=True):
                if place >= 0 and self._is_free[place]:
                    places[row], self._is_free[place] = place, False
            stride = int(nearest[-1] - nearest[-2]) if len(rows) > 1 and nearest[-2:].min() >= 0 else 0
            run = self._run(sketch, int(rows[-1]), int(nearest[-1]), stride, is_open) if stride > 0 else rows[:0]
            places[run] = nearest[-1] + stride * (run - rows[-1])
            self._is_free[places[run]] = is_open[run] = False
            count = _PROBES[0] if len(run) > count else min(2 * count, _PROBES[1])
        return self._filled(places)

    def _nearest(self, sketch: Tensor) -> Tensor:
        best = (sketch @ self._sketch.T).masked_fill_(~self._is_free, -1).max(-1)
        return best.indices.masked_fill(best.values < _ALIKE, -1)

    def _run(self, sketch: Tensor, row: int, place: int, stride: int, is_open: Tensor) -> Tensor:
        """The rows after `row` that lie at even strides after `place`, within its slot."""
        end = int(self._ends[torch.bucketize(place, self._ends, right=True)])
        steps = torch.arange(1, min(len(sketch) - row, (end - 1 - place) // stride + 1))
        rows, places = row + steps, place + stride * steps
        is_alike = ((sketch[rows] * self._sketch[places]).sum(-1) >= _ALIKE) & self._is_free[places] & is_open[rows]
        alike = rows[is_alike]
        is_past_a_gap = (alike.diff(prepend=torch.tensor([row])) > _GAP).cumsum(0) > 0
        return alike[~is_past_a_gap]

    def _filled(self, places: Tensor) -> Tensor:
        """A row of zeros points nowhere, and a wrong one elsewhere. Each takes the place beside its neighbour's."""
        lost = (places < 0).nonzero().flatten().tolist()
        for rows, side in ((lost, 1), (lost[::-1], -1)):
            for row in rows:
                beside = int(places[row - side]) if 0 <= row - side < len(places) and places[row] < 0 else -1
                if beside < 0 or not 0 <= (place := beside + side) < len(self._is_free):
                    continue
                if self._is_free[place] and max(beside, place) not in self._ends:
                    places[row], self._is_free[place] = place, False
        return places


def _sketch(rows: Tensor) -> Tensor:
    """Unit vectors of square roots, so that a few large or rescaled columns don't decide."""
    columns = rows[:, :: max(1, rows.shape[1] // _COLUMNS)][:, :_COLUMNS].float().nan_to_num(0, 0, 0)
    return functional.normalize(columns.abs().sqrt() * columns.sign(), dim=-1)
