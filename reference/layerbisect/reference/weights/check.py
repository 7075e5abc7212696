"""Checks one of the engine's tensors against the checkpoint's, and says how it differs."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .conversion import Change, to_halves

# Quantisers that weigh values by importance, and scales that are quantised too, miss plain rounding's error by this.
_ROOM = 2.0
_ROOM_FOR_ONE_ROW = 2.5
# Unrelated weights are off by 1.4 and zeros by 1, so no type may explain that much.
_MOST = 0.8
_ROWS_AT_ONCE = 4096
_SAMPLE = 8


@dataclass(frozen=True)
class Outcome:
    values: Tensor | None  # the engine's in the checkpoint's layout, if they can be brought into it
    problem: str | None = None


class Target:
    """A checkpoint's tensor, and how far a type may move each of its rows."""

    def __init__(self, values: Tensor, kind: str | None) -> None:
        self.shape, self.kind = values.shape, kind or ("4-bit rounding" if values.ndim > 1 else "8-bit rounding")
        self.rows = _as_rows(values)
        self.allowed = torch.cat([_allowed(rows.float(), kind, values.ndim) for rows in self.rows.split(_ROWS_AT_ONCE)])
        self.total = _rms(self.allowed)
        self.row_limits = _ROOM_FOR_ONE_ROW * self.allowed.clamp(min=self.total)

    def errors(self, values: Tensor) -> Tensor:
        pairs = zip(_as_rows(values).split(_ROWS_AT_ONCE), self.rows.split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([_rms(ours - theirs) for ours, theirs in pairs])

    def fits(self, values: Tensor) -> bool:
        errors = self.errors(values)
        return bool(_rms(errors) <= self.total and (errors <= self.row_limits).all())

    def describe(self, values: Tensor) -> str:
        """What is wrong with values that no known change makes fit."""
        if not values.isfinite().all():
            return "holds NaN or Inf"
        rows, errors = _as_rows(values), self.errors(values)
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


def check(stored: Tensor, target: Target, changes: list[Change], head_size: int | None) -> Outcome:
    wanted, found = _axes(target.shape), _axes(stored.shape)
    if len(wanted) == len(found) == 2 and found[1] == wanted[1] and found[0] > wanted[0] > found[0] * 0.9:
        stored, found = stored[: wanted[0]], wanted  # a padded vocabulary
    if found != wanted and (len(wanted) != 2 or found != wanted[::-1]):
        return Outcome(None, f"has shape {list(stored.shape)}, where the checkpoint has {list(target.shape)}")
    if found != wanted:
        values = _undone(stored.reshape(found).T.reshape(target.shape), changes)
        return Outcome(values if target.fits(values) else None, "is transposed")
    stored = stored.reshape(target.shape)
    for values, problem in _readings(stored, changes, head_size):
        if target.fits(values):
            return Outcome(values.contiguous(), problem)
    return Outcome(None, target.describe(_undone(stored, changes)))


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
        yield _undone(stored.reshape(stored.shape[::-1]).T, changes), "is transposed"


def _undone(values: Tensor, changes: list[Change]) -> Tensor:
    for change in changes:
        values = change.undo(values)
    return values


def _allowed(rows: Tensor, kind: str | None, axes: int) -> Tensor:
    """Each row's root-mean-square error, from the step of a grid that just spans each block."""
    if kind in ("F64", "F32", "F16", "BF16"):  # any of them may have passed through f16
        return _rms(rows) * (2**-8 if kind == "BF16" else 2**-11) + 1e-6
    bits = int(re.findall("[0-9]", f"{kind}8")[0]) if kind else (4 if axes > 1 else 8)
    block = 32 if kind and rows.shape[1] % 32 == 0 else rows.shape[1]
    steps = rows.abs().unflatten(1, (-1, block)).amax(-1) / 2 ** (bits - 1)
    return torch.minimum(_ROOM * _rms(steps) / math.sqrt(12), _MOST * _rms(rows)) + 1e-6


def _as_rows(values: Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values.reshape(1, -1)


def _axes(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


def _rms(values: Tensor) -> Tensor:
    return values.square().mean(-1).sqrt()
