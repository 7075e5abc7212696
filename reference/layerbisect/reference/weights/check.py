"""Checks one of the engine's tensors against the checkpoint's, and says how it differs."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .conversion import Change, to_halves
from .entry import Entry, Outcome, Slot, Type

# Quantisers that weigh values by importance, and scales that are quantised too, miss plain rounding's error by this.
_ROOM = 2.0
_ROOM_IF_CALIBRATED = 3.0
_ROOM_FOR_ONE_ROW = 2.5
# Unrelated weights are off by 1.4 and zeros by 1, so no type may explain that much.
_MOST = 0.8
_ROWS_AT_ONCE = 4096
_SAMPLE = 8
_TRANSPOSED = "is transposed"


class Target:
    """A checkpoint's tensor, and how far a type may move each of its rows. `found` are the engine's values."""

    def __init__(self, slot: Slot, kind: Type | None, found: Tensor) -> None:
        self.rows, self._as_rows = slot.as_rows(slot.values), slot.as_rows
        kind = kind or _apparent_type(found)
        self.kind, largest = kind.name, self.rows.abs().max().float()
        # A norm's weight may have been rounded with 1 added.
        is_norm = "norm" in slot.name and slot.axis is None
        least = 1e-6 + (kind.relative if is_norm and kind.relative else 0)
        parts = [_allowed(rows.float(), kind, largest) + least for rows in self.rows.split(_ROWS_AT_ONCE)]
        self.allowed = torch.cat(parts)
        self.total = _rms(self.allowed)
        self.row_limits = _ROOM_FOR_ONE_ROW * self.allowed.clamp(min=self.total)

    def errors(self, values: Tensor) -> Tensor:
        pairs = zip(self._as_rows(values).split(_ROWS_AT_ONCE), self.rows.split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([_rms(ours - theirs) for ours, theirs in pairs])

    def fits(self, values: Tensor) -> bool:
        errors = self.errors(values)
        return bool(_rms(errors) <= self.total and (errors <= self.row_limits).all())

    def describe(self, values: Tensor) -> str:
        """What is wrong with values that no known change makes fit."""
        if not values.isfinite().all():
            return "holds NaN or Inf"
        rows, errors = self._as_rows(values), self.errors(values)
        if values.ndim == 1 and _rms(rows.sort().values - self.rows.sort().values) <= self.total:
            return "is permuted: its values are in another order"
        for axis, ours, theirs in (("rows", rows, self.rows), ("columns", rows.T, self.rows.T)):
            if values.ndim > 1 and self._is_reordered(ours, theirs.float()):
                return f"is permuted: its {axis} are in another order"
        if _rms(errors) <= self.total:
            wrong = (errors > self.row_limits).nonzero().flatten()
            return f"is further off than {self.kind} explains in {len(wrong)} of its rows, from row {int(wrong[0])}"
        size = _rms(_rms(self.rows.float())).clamp(min=1e-30)
        return f"is off by {100 * _rms(errors) / size:.1f}%, where {self.kind} explains {100 * self.total / size:.1f}%"

    def _is_reordered(self, ours: Tensor, theirs: Tensor) -> bool:
        """Whether the rows that are furthest off are each another row of the checkpoint."""
        errors = _rms(ours - theirs)
        worst = errors.topk(min(_SAMPLE, len(errors))).indices
        worst = worst[errors[worst] > _ROOM_FOR_ONE_ROW * self.total]
        nearest = torch.cdist(ours[worst], theirs, compute_mode="donot_use_mm_for_euclid_dist").min(-1)
        is_near = nearest.values / math.sqrt(ours.shape[1]) <= _ROOM_FOR_ONE_ROW * self.total
        is_clear = nearest.values / math.sqrt(ours.shape[1]) < errors[worst] / 2
        return bool((is_near & is_clear).all()) and len(nearest.indices.unique()) == len(worst) > 1


def check(entry: Entry, slot: Slot, changes: list[Change], head_size: int | None) -> Outcome:
    shape = slot.weight.shape
    wanted, found = _axes(shape), _axes(entry.shape)
    is_padded = (
        slot.is_by_token and len(found) == 2 and found[1:] == wanted[1:] and wanted[0] / 2 < found[0] < wanted[0] * 2
    )
    is_turned = found != wanted and len(wanted) > 1 and found == [*wanted[:-2], wanted[-1], wanted[-2]]
    if found != wanted and not is_padded and not is_turned:
        return Outcome(entry, None, f"has shape {list(entry.shape)}, where the checkpoint has {list(shape)}", False)
    stored = entry.read().reshape(found)
    if is_padded and found != wanted:
        stored = torch.cat([stored[: wanted[0]], slot.values[found[0] :].float()])
    stored = (stored.mT if is_turned else stored).reshape(shape)
    target = Target(slot, entry.type, stored.mT if slot.axis == -2 else stored)
    for values, problem in _readings(stored, changes, head_size):
        if target.fits(values):
            problem = _TRANSPOSED if is_turned else problem
            # Quantised kernels want a row for each output, whichever way the checkpoint has it.
            is_meant = not entry.is_layout_known or (problem == _TRANSPOSED and slot.axis == -2 and entry.is_quantised)
            is_rearranged = not entry.is_layout_known and problem not in (None, _TRANSPOSED)
            return Outcome(entry, values.contiguous(), None if is_meant else problem, is_rearranged=is_rearranged)
    values = _undone(stored, changes).contiguous()
    return Outcome(
        entry, values, _TRANSPOSED if is_turned and entry.is_layout_known else target.describe(values), False
    )


def _readings(stored: Tensor, changes: list[Change], head_size: int | None) -> Iterator[tuple[Tensor, str | None]]:
    """The right way to read a tensor, then the ways that undo a usual mistake."""
    yield (values := _undone(stored, changes)), None
    for skipped in changes:
        yield _undone(stored, [change for change in changes if change is not skipped]), skipped.if_skipped
    if head_size:
        problem = "is permuted: each head's halves are interleaved, as for a rope that rotates neighbouring pairs"
        yield to_halves(values, head_size), problem
    yield values - 1, "is shifted by 1: every value is 1 too high"
    yield values + 1, "is shifted by 1: every value is 1 too low"
    if stored.ndim == 2:
        yield _undone(stored.reshape(stored.shape[::-1]).T, changes), _TRANSPOSED


def _undone(values: Tensor, changes: list[Change]) -> Tensor:
    for change in changes:
        values = change.undo(values)
    return values


def _allowed(rows: Tensor, kind: Type, largest: Tensor) -> Tensor:
    """Each row's root-mean-square error, from the step of a grid that just spans each block."""
    if kind.relative:
        return _rms(rows) * kind.relative
    block = kind.block if kind.block and rows.shape[1] % kind.block == 0 else rows.shape[1]
    spans = largest.expand(len(rows), 1) if kind.block == 0 else rows.abs().unflatten(1, (-1, block)).amax(-1)
    room = _ROOM_IF_CALIBRATED if kind.is_calibrated else _ROOM
    return torch.minimum(room * _rms(spans) / 2 ** (kind.bits - 1) / math.sqrt(12), _MOST * _rms(rows))


def _apparent_type(values: Tensor) -> Type:
    """Dequantised values may have one scale a row. They have 4 bits, unless their blocks show fewer levels."""
    bits = 4 if values.ndim > 1 else 8
    if values.ndim > 1 and values.shape[-1] >= 32:
        levels = (values[..., :32].sort().values.diff() != 0).sum(-1).max() + 1
        bits = min(bits, max(2, math.ceil(math.log2(levels))))
    return Type.of_bits(bits)


def _axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _rms(values: Tensor) -> Tensor:
    return values.square().mean(-1).sqrt()
