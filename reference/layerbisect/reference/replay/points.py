"""The taps that a replay can start or end at. These are the model's sites, and the rows that the tower hands over."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from ..calls import Calls
from ..sites import Site, Visit

_DEEPSTACK = "deepstack_visual_embeds"


class Point(Protocol):
    @property
    def is_text(self) -> bool:
        """Whether it has a row for each token."""

    def rows(self, tensor: Tensor) -> Tensor: ...

    def shaped(self, rows: Tensor, like: Tensor) -> Tensor: ...

    def hook(self, visit: Visit) -> AbstractContextManager[Any]: ...


@dataclass(frozen=True)
class Pooled:
    """The image rows of what the first text layer receives. Of several residual streams, they are in the first."""

    embed: Site
    calls: Calls
    is_text: bool = False

    def rows(self, tensor: Tensor) -> Tensor:
        return self.embed.rows(tensor)[self._place(tensor)]

    def shaped(self, rows: Tensor, like: Tensor) -> Tensor:
        all_rows = self.embed.rows(like).clone()
        all_rows[self._place(like)] = rows.to(like)
        return self.embed.shaped(all_rows, like)

    def hook(self, visit: Visit) -> AbstractContextManager[Any]:
        return self.embed.hook(lambda tensor: None if self.calls.decoding else visit(tensor))

    def _place(self, tensor: Tensor) -> tuple[Tensor, slice]:
        return self.calls.prompt.is_image.to(tensor.device), slice(self.calls.model.width)


@dataclass(frozen=True)
class Deepstack:
    decoder: Any
    index: int
    is_text: bool = False

    def rows(self, tensor: Tensor) -> Tensor:
        return tensor

    def shaped(self, rows: Tensor, like: Tensor) -> Tensor:
        return rows.to(like)

    def hook(self, visit: Visit) -> AbstractContextManager[Any]:
        def before(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            sets = list(kwargs.get(_DEEPSTACK) or [])
            if self.index >= len(sets) or (other := visit(sets[self.index])) is None:
                return None
            sets[self.index] = other
            return args, kwargs | {_DEEPSTACK: sets}

        handle: AbstractContextManager[Any] = self.decoder.register_forward_pre_hook(before, with_kwargs=True)
        return handle


def points(calls: Calls) -> dict[str, Point]:
    """By tap, in the order in which they must be hooked."""
    model = calls.model
    found: dict[str, Point] = {tap: site for tap, site in model.sites.items() if not site.is_text}
    if calls.prompt.is_image.any():
        found["pooled"] = Pooled(model.sites["embed"], calls)
        found |= {
            f"deepstack.{index}": Deepstack(model.decoder, index) for index in range(model.family.deepstack_sets())
        }
    return found | {tap: site for tap, site in model.sites.items() if site.is_text}


def feeder(point: Point, calls: Calls, rows: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives each call that passes `point` its share of `rows`, in place of the model's own tensor."""
    taken = 0

    def feed(tensor: Tensor) -> Tensor:
        nonlocal taken
        count, width = point.rows(tensor).shape
        # A tower may take its crops in several calls, and a text model without a cache takes its rows again.
        taken = len(calls.fed) if point.is_text else taken + count
        return point.shaped(rows.view(-1, width)[taken - count : taken].clone(), tensor)

    return feed
