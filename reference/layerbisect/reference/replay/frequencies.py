"""Fits the frequencies of the rope to the port's output, for a mistake in them that no plainer edit makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._words import ranges
from ..edits import Choice, Edit, Fault
from ..edits.kinds.frequencies import replace_frequencies
from ..edits.patches import Patches
from ..edits.rotaries import frequencies_of, rotaries
from ..errors import InputError
from ..model import Model
from .fits import Fit, Spot
from .optimiser import GLANCE, THOROUGH, Optimiser
from .run import Mistakes
from .steps import Step

_FIRST_ROWS = 4
# A pair that turns by less than this many radians more or less, over the whole prompt, keeps the model's frequency.
_LEAST_TURN = 0.03
_MOST_LEFT = 0.5  # of the squared error, for the longer fit to be worth its time


@dataclass(frozen=True, eq=False)
class _Turns(Fit):
    """The values are the further radians by which each pair of channels turns over `rows`."""

    fault: Fault
    own: Tensor
    rows: int

    @property
    def frequencies(self) -> Tensor:
        return self.own + self.values / self.rows

    @contextmanager
    def applied(self, model: Model, is_inside: Callable[[], bool]) -> Iterator[None]:
        with torch.enable_grad():
            frequencies = self.frequencies
        with Patches(model) as patches:
            replace_frequencies(patches, self.fault, frequencies)
            yield


def with_fitted_frequencies(edit: Edit, step: Step, mistakes: Mistakes, wrong_rows: list[int]) -> Edit:
    """The loss has a minimum for each whole turn, so the fit starts where the rows are too few for one, and goes on."""
    if wrong_rows[0] == 0:
        raise InputError("the first row sees only itself, and no frequency changes that")
    own, all_rows = _own_frequencies(step), wrong_rows[-1] + 1
    fit, rows = _Turns(Spot(None), own * 0, Fault(edit.key), own, 1), _FIRST_ROWS
    while fit.rows < all_rows:
        rows = min(rows, all_rows)
        fit = _Turns(fit.spot, fit.values * rows / fit.rows, fit.fault, own, rows)
        if seen := [row for row in wrong_rows if row < rows]:
            optimiser = Optimiser(step, mistakes, seen)
            fit = optimiser.optimised(fit, 2 * GLANCE)
            if fit.loss > _MOST_LEFT and len(seen) >= _FIRST_ROWS**2:
                raise InputError("no frequencies fit")
        rows *= 2
    fit = optimiser.optimised(fit, THOROUGH)
    is_changed = fit.values.abs() >= _LEAST_TURN
    frequencies = replace(fit, values=fit.values * is_changed).frequencies
    value = ",".join(f"{frequency:.5g}" for frequency in frequencies.tolist())
    return replace(edit, parameter=Choice((value,)), what=f"{edit.what}: {_in_words(frequencies, own, is_changed)}")


def _own_frequencies(step: Step) -> Tensor:
    model, layers = step.stage.model, step.modules()
    types = getattr(model.family.text_config, "layer_types", None) or []
    names = {f"{kind}_inv_freq" for kind, layer in zip(types, model.passes, strict=False) if layer in layers}
    tables = (each for rotary in rotaries(model) for each in frequencies_of(rotary).items())
    found = [table for name, table in tables if name in (*names, "inv_freq")]
    if not found or not all(torch.equal(table, found[0]) for table in found):
        raise InputError("its layers have different ropes")
    return found[0].float()


def _in_words(found: Tensor, own: Tensor, is_changed: Tensor) -> str:
    pairs = is_changed.nonzero()[:, 0].tolist()
    if not pairs:
        raise InputError("the model's own frequencies fit best")
    clearest = int((found - own).abs().argmax())
    example = f"pair {clearest} has {found[clearest]:.4g} for {own[clearest]:.4g}"
    return f"of its {len(own)} pairs of channels, {ranges(pairs)} differ on this prompt, and {example}"
