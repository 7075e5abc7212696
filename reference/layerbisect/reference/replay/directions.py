"""Pins an error to a layer's attention or MLP, if it lies in a few directions of that block's output.

Whatever goes wrong in a few channels or heads, or in one tile of a sum, leaves an error of low rank there. An error of
the attention is spread out again by the MLP, so the rank also tells the two blocks apart.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError
from .fits import Fit, Spot
from .optimiser import THOROUGH, Optimiser

_GAP = 2.0  # the least ratio of the last singular value that is kept to the next
_LEAD = 2.0  # how many times as much squared error the other block must leave


@dataclass(frozen=True, eq=False)
class Directions(Fit):
    """A term for each of the step's `rows`. `values` are the terms, or their two factors if they have a `rank`."""

    rows: list[int]
    sizes: Tensor  # of those rows' errors, as a column
    shape: torch.Size  # of the step's output
    rank: int | None = None

    @classmethod
    def free(cls, spot: Spot, optimiser: Optimiser) -> "Directions":
        """Any term for each row, starting from none."""
        return cls(spot, torch.zeros(optimiser.fitted_values), optimiser.rows, optimiser.errors, optimiser.output_shape)

    def terms(self) -> Tensor:
        if self.rank is None:
            return self.values.view(len(self.rows), -1)
        factors = self.values.view(-1, self.rank)
        return factors[: len(self.rows)] @ factors[len(self.rows) :].T

    def visitor(self) -> Callable[[Tensor], Tensor]:
        done = 0

        def visit(tensor: Tensor) -> Tensor:
            nonlocal done
            terms = tensor.new_zeros(self.shape)
            terms[self.rows] = self.terms().to(tensor) * self.sizes
            first, done = done, done + tensor.numel() // self.shape[1]
            return tensor + terms[first:done].view_as(tensor)

        return visit

    def of_rank(self, rank: int) -> "Directions":
        left, sizes, right = torch.linalg.svd(self.terms(), full_matrices=False)
        factors = torch.cat([left[:, :rank], right[:rank].T]) * sizes[:rank].sqrt()
        return replace(self, values=factors.flatten(), rank=rank, loss=torch.inf)

    def clear_rank(self) -> int | None:
        """The rank at which the singular values drop, if they do. Half of all or more would fit any error."""
        sizes = torch.linalg.svdvals(self.terms())
        gaps = (sizes[:-1] / sizes[1:])[: len(sizes) // 2]
        return int(gaps.argmax()) + 1 if len(gaps) and gaps.max() >= _GAP else None

    def in_words(self, site: str, head: int | None) -> str:
        directions = "one direction" if self.rank == 1 else f"{self.rank} directions"
        return f"the error of `{site}` lies in {directions} of its output, as that of a few channels or one tile does"


def best_directions(optimiser: Optimiser) -> Directions:
    plan, sites = optimiser.step.plan, optimiser.step.stage.model.sites
    names = [f"{plan.to.removesuffix('.out')}.{block}" for block in ("attn", "mlp")]
    if len(plan.layers) != 1 or not all(name in sites and name not in plan.given for name in names):
        raise InputError("it is not one whole layer of two blocks")
    free = [optimiser.optimised(Directions.free(Spot(sites[name].module), optimiser), THOROUGH) for name in names]
    for rank in sorted({rank for fit in free if (rank := fit.clear_rank())}):
        fits = (optimiser.optimised(fit.of_rank(rank), THOROUGH) for fit in free)
        best, other = sorted(fits, key=lambda fit: fit.loss)
        if _LEAD * best.loss <= other.loss:
            return best
    raise InputError("its error lies in no few directions of one block")
