"""Free numbers that are put into a replay, to see whether the error lies where they are."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..edits.patches import Patches, named_arguments, with_arguments
from ..model import Model
from ..sites import Site
from .shapes import in_words


@dataclass(frozen=True)
class Spot:
    """A module's output, or one of its arguments."""

    module: Any
    argument: str | None = None

    def hook(self, visit: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        def before(module: Any, args: Any, kwargs: Any) -> Any:
            name = self.argument or ""
            return with_arguments(module, args, kwargs, {name: visit(named_arguments(module, args, kwargs)[name])})

        module: nn.Module = self.module
        if self.argument is None:
            return Site(module).hook(visit)
        return module.register_forward_pre_hook(before, with_kwargs=True)


@dataclass(frozen=True)
class NormsSpot(Spot):
    """The outputs of several norms, for which a port has one kernel. `module` is the first of them."""

    others: tuple[Any, ...] = ()

    @contextmanager
    def hook(self, visit: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for norm in (self.module, *self.others):
                stack.enter_context(Site(norm).hook(visit))
            yield


@dataclass(frozen=True, eq=False)
class Fit:
    spot: Spot
    values: Tensor
    loss: float = field(default=math.inf, kw_only=True)

    def visitor(self) -> Callable[[Tensor], Tensor]:
        """What one replay does to each tensor that passes the spot."""
        raise NotImplementedError

    def applied(self, model: Model, is_inside: Callable[[], bool]) -> AbstractContextManager[Any]:
        visit = self.visitor()
        return self.spot.hook(lambda rows: visit(rows) if is_inside() else rows)

    def in_words(self, site: str, head: int | None) -> str:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class ChannelGains(Fit):
    groups: Tensor  # for each channel, the number of its gain

    @property
    def gains(self) -> Tensor:
        return self.values[self.groups]

    def visitor(self) -> Callable[[Tensor], Tensor]:
        return lambda tensor: tensor * self.gains.to(tensor)

    def in_words(self, site: str, head: int | None) -> str:
        return in_words(self.gains, f"{'input' if self.spot.argument else 'output'} channels", site, head)


@dataclass(frozen=True, eq=False)
class BlockGains(Fit):
    """A gain for each square block of a matrix, as fp8 has a scale for each."""

    side: int

    @contextmanager
    def applied(self, model: Model, is_inside: Callable[[], bool]) -> Iterator[None]:
        def scaled(weight: Tensor) -> Tensor:
            blocks = weight.view(len(weight) // self.side, self.side, -1, self.side)
            return (blocks * self.values.to(weight).view(len(blocks), 1, -1, 1)).view_as(weight)

        matrix = self.spot.module
        with Patches(model) as patches:
            patches.while_running(
                matrix, lambda call: call.edit_weight(matrix, "weight", scaled) if is_inside() else None
            )
            yield

    def in_words(self, site: str, head: int | None) -> str:
        block = f"each block of {self.side} x {self.side} weights"
        return f"{block} of `{site}` has its own scale, {_usual_range(self.values)}"


@dataclass(frozen=True, eq=False)
class ChannelOffsets(Fit):
    unit: float  # the size of a typical value at the spot

    def visitor(self) -> Callable[[Tensor], Tensor]:
        return lambda tensor: tensor + self.unit * self.values.to(tensor)

    def in_words(self, site: str, head: int | None) -> str:
        return f"the same vector is added to each row's output of `{site}`, as a wrong bias would"


@dataclass(frozen=True, eq=False)
class RowGains(Fit):
    """A gain for each row, or for each of its heads or experts."""

    counts: tuple[int, ...]  # how many of the values each call takes
    part: str  # what has one gain

    def visitor(self) -> Callable[[Tensor], Tensor]:
        numbers = count()

        def visit(tensor: Tensor) -> Tensor:
            gains: Tensor = self.values.split(self.counts)[next(numbers)]  # only here are gradients recorded
            return (tensor.reshape(len(gains), -1) * gains.to(tensor)[:, None]).view(tensor.shape)

        return visit

    def in_words(self, site: str, head: int | None) -> str:
        return f"{self.part.format(site=f'`{site}`')} has its own scale, {_usual_range(self.values)}"


def _usual_range(gains: Tensor) -> str:
    low, high = torch.quantile(gains, torch.tensor([0.02, 0.98]))
    return f"mostly from {low:.2g} to {high:.2g}"
