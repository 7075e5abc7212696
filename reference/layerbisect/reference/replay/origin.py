"""Pins an error of any form to the block that it comes out of.

Whatever goes wrong in an attention or an MLP leaves through that block's last matrix, its outlet. A matrix writes some
directions far more strongly than others, and no two write alike. So the error bears the mark of its outlet.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..edits.places import places_of
from ..errors import InputError
from ..matrices import matrices
from .directions import Directions
from .fits import Spot
from .optimiser import THOROUGH, Optimiser

_MOST_CHANNELS = 1024  # this many tell outlets apart by dozens of nats in one row, and more cost their cube
_SHARES = torch.tensor([0.0, 0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97], dtype=torch.float64)
_ODDS = 10.0  # their logarithm, by which an outlet must beat every other, and no outlet at all


@dataclass(frozen=True)
class _Outlet:
    block: Any
    module: Any
    matrix: Tensor  # outputs x inputs, for some of the outputs; experts stand side by side


@dataclass(frozen=True)
class Origin:
    site: str
    shape: str
    fit: Directions


def find_origin(optimiser: Optimiser, passing: dict[Spot, list[Tensor]]) -> Origin:
    """`passing` has the tensors at each matrix and norm of the step, in the order in which they run."""
    model, width = optimiser.step.stage.model, optimiser.output_shape[1]
    channels = slice(None, None, -(-width // _MOST_CHANNELS))
    if len(optimiser.step.plan.layers) != 1 or not (outlets := _outlets(optimiser, passing, channels)):
        raise InputError("it is not one layer")
    # An error of the attention also makes the MLP err. Taken back to the first outlet, it has only its own mark.
    fit = optimiser.optimised(Directions.free(Spot(outlets[0].module), optimiser), THOROUGH)
    rows = _unit(fit.terms()[:, channels])
    independent_rows = len(rows) ** 2 / (rows @ rows.T).square().sum()
    odds, shares = torch.stack([_log_odds(rows, outlet.matrix) * independent_rows for outlet in outlets]).max(1)
    best, *others = odds.argsort(descending=True).tolist()
    lead, share = odds[best] - (odds[others[0]] if others else 0), _SHARES[shares[best]]
    if best > 0:  # taking an error back through a block marks it too, so it must have had the mark before
        share = share.minimum(_SHARES[_log_odds(_unit(optimiser.residual[:, channels]), outlets[best].matrix).argmax()])
    if not (lead >= _ODDS and share > 0.5):
        raise InputError("most of its error comes out of no one block")
    site, outlet = (places_of(model).of[part].path for part in (outlets[best].block, outlets[best].module))
    shape = f"the error comes out of `{site}`: about {share:.0%} of it lies in the directions that `{outlet}` favours"
    return Origin(site, shape, fit)


def _outlets(optimiser: Optimiser, passing: dict[Spot, list[Tensor]], channels: slice) -> list[_Outlet]:
    """Of the matrices in each module that give a row of the residual stream, the last to run."""
    places, width = places_of(optimiser.step.stage.model), optimiser.output_shape[1]
    last: dict[Any, tuple[Any, Tensor, int]] = {}
    for spot, tensors in passing.items():
        own = matrices(spot.module, width)
        if own and spot.argument is None and tensors[0].shape[-1] == width:
            (weight, axis), parent = own.popitem(), places.parent[spot.module]
            block = parent if weight.ndim == 2 and places.of[parent].path else spot.module
            last.pop(block, None)
            last[block] = spot.module, weight.data, axis
    return [
        _Outlet(block, module, weight.movedim(axis, -1).movedim(-2, 0)[channels].flatten(1))
        for block, (module, weight, axis) in last.items()
        if weight.movedim(axis, -1).shape[-2] == width
    ]


def _unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows.double().cpu(), dim=1)


def _log_odds(rows: Tensor, matrix: Tensor) -> Tensor:
    """For each share: the mean row's odds that so much of it is the matrix times noise, against plain noise.

    The rows have a norm of 1, so this is the density of a normal vector's direction.
    """
    strengths, directions = torch.linalg.eigh((matrix.float() @ matrix.float().T).double().cpu())
    variances = 1 + _SHARES[:, None] * (strengths.clamp(min=0) / strengths.mean() - 1)
    whitened = (rows @ directions).square() @ variances.reciprocal().T
    odds: Tensor = -(variances.log().sum(1) + len(strengths) * whitened.log().mean(0)) / 2
    return odds
