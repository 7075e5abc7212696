"""Finds each weight of the model in the engine's files: by its name, and else by its content."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from .check import Target, check
from .conversion import changes_of, rotated_head_size
from .entry import Entry, Files, Outcome, Slot
from .names import gguf_names, unwrapped, without_layer
from .rows import Found, find_rows
from .unrounded import find_values

_MOST_TO_SORT = 1 << 24
_LEAST_ROWS = 8  # fewer may have found their place in a matrix by chance


class Placement:
    def __init__(self, files: Files, config: Any) -> None:
        self._architecture, self._config = files.architecture, config
        self._by_name = defaultdict(list)
        for entry in files.entries:
            self._by_name[unwrapped(entry.name)].append(entry)
        self.unused = dict.fromkeys(files.entries)  # a set that keeps its order

    def place(self, slots: list[Slot]) -> Iterator[dict[Slot, Outcome]]:
        """Gives the slots that were found, a layer at a time, so that the dequantised model is never there twice."""
        by_layer = defaultdict(list)
        for slot in slots:
            by_layer[without_layer(slot.name)[1]].append(slot)
        entries_by_layer = defaultdict(list)
        for entry in self.unused:
            entries_by_layer[without_layer(entry.name)[1]].append(entry)
        rest = []
        for layer, of_layer in by_layer.items():
            outcomes = self._by_their_names(of_layer)
            unnamed = [slot for slot in of_layer if slot not in outcomes]
            outcomes.update(self._by_content(unnamed, entries_by_layer[layer]))
            rest += [slot for slot in of_layer if slot not in outcomes]
            yield outcomes
        # Some converters number their layers otherwise, or not at all.
        for slot, outcome in self._by_content(rest, list(self.unused)):
            rest.remove(slot)
            yield {slot: outcome}
        yield dict(self._misfits(rest, only_known=False))

    def checked(self, slot: Slot, entry: Entry) -> Outcome:
        changes = changes_of(slot, self._architecture, self._config)
        return check(entry, slot, changes, rotated_head_size(slot, self._config))

    def _named(self, slot: Slot) -> list[Entry]:
        names = [unwrapped(slot.name)] if self._architecture is None else gguf_names(slot.name, slot.is_text)
        return [entry for name in names for entry in self._by_name[name] if entry in self.unused]

    def _by_their_names(self, slots: list[Slot]) -> dict[Slot, Outcome]:
        """A name may stand for several weights, so one that fits has the first claim."""
        outcomes = {}
        for slot in slots:
            tried = (self.checked(slot, entry) for entry in self._named(slot))
            if outcome := next((outcome for outcome in tried if outcome.fits), None):
                outcomes[slot] = outcome
                del self.unused[outcome.entry]
        return outcomes | dict(self._misfits([slot for slot in slots if slot not in outcomes], only_known=True))

    def _misfits(self, slots: list[Slot], only_known: bool) -> Iterator[tuple[Slot, Outcome]]:
        for slot in slots:
            named = [entry for entry in self._named(slot) if entry.is_layout_known or not only_known]
            # One of another size may be a part of the weight, or hold others too.
            named = [entry for entry in named if not only_known or slot.is_text or _is_of_size(entry, slot)]
            if entry := max(named, key=lambda entry: _is_of_size(entry, slot), default=None):
                del self.unused[entry]
                yield slot, self.checked(slot, entry)

    def _by_content(self, slots: list[Slot], entries: list[Entry]) -> Iterator[tuple[Slot, Outcome]]:
        left = dict.fromkeys(slots)
        for found in find_rows([entry for entry in entries if entry in self.unused], slots):
            if found.lacking and len(found.rows) - found.lacking < _LEAST_ROWS:
                continue
            del left[found.slot]
            for entry in found.entries:
                self.unused.pop(entry, None)
            yield found.slot, _assembled(found)
        small = [entry for entry in entries if entry in self.unused and prod(entry.shape) <= _MOST_TO_SORT]
        for parts, alike in find_values(small, list(left)):
            for entry in parts:
                del self.unused[entry]
            for slot in alike:
                yield slot, Outcome(parts[0], slot.values.float())


def _is_of_size(entry: Entry, slot: Slot) -> bool:
    return prod(entry.shape) == slot.weight.numel()


def _assembled(found: Found) -> Outcome:
    """The coarsest of the parts speaks for all."""
    slot, values = found.slot, found.slot.from_rows(found.rows)
    entry = min(found.entries, key=lambda entry: entry.type.bits if entry.type else 0)
    kernels = [part.kernel for part in found.entries if part.kernel and part.kernel.inputs]
    kernel = max(kernels, key=lambda kernel: (kernel.inputs and kernel.inputs.step) or 0, default=entry.kernel)
    entry = replace(entry, kernel=kernel, name=entry.name if len(found.entries) == 1 else slot.name)
    target = Target(slot, entry.type, values)
    if not target.fits(values):
        return Outcome(entry, values, target.describe(values), fits=False)
    if found.lacking:
        return Outcome(replace(entry, name=slot.name), values, lacks_rows=True)
    return Outcome(entry, values)
