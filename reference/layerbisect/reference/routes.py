"""Watches which experts a model's routers choose, or makes the choice for them.

No router is known by name. Each picks its experts with `topk` or `max`, and a TorchFunctionMode sees those calls.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._routers import Router, ids_in, logits_in, routers, tapped_router
from .margins import Choice, margins
from .rounding import PRODUCTS

_TOP_K = (torch.topk, Tensor.topk)
_MAX = (torch.max, Tensor.max)
_BONUS = 1e6  # lifts a forced expert above all others, and keeps the forced ones in their order


@dataclass(frozen=True)
class Route:
    """What one call of a router did."""

    logits: Tensor  # rows x experts
    experts: Tensor  # rows x k
    margin: Tensor | None  # for each row, the smallest change of its logits that changes its set of experts


@dataclass(frozen=True)
class Place:
    layer: int
    router: int  # counted within the layer
    is_tapped: bool  # whether `layer.N.router` and `layer.N.experts` are this router's


@dataclass
class _Call:
    """A router's call so far. It lasts until the experts are chosen, which may be after the router returns."""

    place: Place
    forced: Tensor | None
    product: Tensor | None = None  # the last matrix product before the first choice
    inner_output: Any = None
    logits: Tensor | None = None
    ids: Tensor | None = None
    choices: list[Choice] = field(default_factory=list)


class Routes(TorchFunctionMode):
    """Within a `with` block, reports each call of a router in `layers` to `take`, and lets `force` choose for it.

    `force` gives the call's experts as rows x k, or None to leave the choice to the router, as does a row of -1. The
    forced experts keep the weights that the router gives them. A router that looks its experts up can't be forced.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        take: Callable[[Place, Route], None] = lambda *_: None,
        force: Callable[[Place], Tensor | None] = lambda _: None,
        with_margins: bool = False,
    ) -> None:
        super().__init__()
        self._layers, self._take, self._force, self._with_margins = layers, take, force, with_margins
        self._call: _Call | None = None
        self._exits = ExitStack()

    def __enter__(self) -> "Routes":
        found = [routers(layer) for layer in self._layers]
        for layer, of_layer in enumerate(found):
            for index, router in enumerate(of_layer):
                self._hook(router, Place(layer, index, is_tapped=router == tapped_router(self._layers[layer])))
        if any(found):  # a mode slows every operation, so other models are spared
            super().__enter__()
            self._exits.push(super().__exit__)
        return self

    def __exit__(self, *error: Any) -> None:
        self._call = None
        self._exits.__exit__(*error)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, call = kwargs or {}, self._call
        if call is None:
            return function(*args, **kwargs)
        for choice in call.choices:
            choice.is_used |= any(value is choice.indices for value in (*args, *kwargs.values()))
        if function in PRODUCTS and not call.choices:
            product = function(*args, **kwargs).detach()
            with torch.set_grad_enabled(self._with_margins):
                call.product = product.requires_grad_().clone() if self._with_margins else product
            return call.product
        if not self._with_margins or call.product is None:
            return self._run(call, function, args, kwargs)
        # A margin needs the gradient of the scores, even where the router's code wants none.
        with torch.enable_grad():
            return args[0] if function is Tensor.detach else self._run(call, function, args, kwargs)

    def _run(self, call: _Call, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if function not in (*_TOP_K, *_MAX) or not isinstance(result, tuple) or call.product is None:
            return result
        scores, indices = args[0] if args else kwargs["input"], result[1]
        rows, experts = call.product.shape[:-1].numel(), call.product.shape[-1]
        if scores.shape[:-1].numel() != rows or indices.numel() % rows:  # such as the best scores within each group
            return result
        width, count = scores.shape[-1], indices.numel() // rows
        choice = Choice(scores, indices, group_size=experts // width if experts % width == 0 else 1)
        if call.forced is not None:
            forced = _forced_indices(scores.reshape(rows, width), count, call.forced, choice.group_size)
            choice.indices = forced.view(indices.shape)
            values = scores.reshape(rows, width).gather(-1, forced).view(indices.shape)
            result = type(result)((values, choice.indices))
        call.choices.append(choice)
        return result

    def _hook(self, router: Router, place: Place) -> None:
        handles = [
            router.module.register_forward_pre_hook(lambda *_: self._begin(place)),
            router.module.register_forward_hook(self._after_router),
            router.block.register_forward_hook(lambda *_: self._end()),
            *(part.register_forward_hook(self._after_inner_part) for part in router.inner_parts()),
        ]
        for expert in router.experts.modules() if router.experts is not None else []:
            handles.append(expert.register_forward_pre_hook(lambda *_: self._end()))
        for handle in handles:
            self._exits.enter_context(handle)

    def _begin(self, place: Place) -> None:
        self._call = _Call(place, self._force(place))

    def _after_inner_part(self, _: Any, __: Any, output: Any) -> None:
        if self._call:
            self._call.inner_output = output

    def _after_router(self, _: Any, __: Any, output: Any) -> None:
        call, self._call = self._call, None
        if call:
            call.logits, call.ids = logits_in(output, call.inner_output), ids_in(output)
            self._call = call
            if call.choices or call.ids is not None:
                self._end()

    def _end(self) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        logits = call.product if call.logits is None else call.logits
        # A `topk` whose indices nothing reads only sums the best scores, and can't flip.
        choices = [choice for choice in call.choices if choice.is_used or choice is call.choices[-1]]
        ids = [choice.indices for choice in choices if choice.group_size == 1]
        ids = ids or ([] if call.ids is None else [call.ids])
        if logits is None or not ids:
            return
        rows = logits.shape[:-1].numel()
        experts = torch.cat([each.reshape(rows, -1) for each in ids], dim=-1)
        margin = margins(choices, logits, call.product) if self._with_margins else None
        self._take(call.place, Route(logits.detach().reshape(rows, -1), experts, margin))


def _forced_indices(scores: Tensor, count: int, experts: Tensor, group_size: int) -> Tensor:
    """The `count` best columns of `scores`, taken first from those that stand for `experts` or their groups."""
    columns = torch.arange(scores.shape[-1], device=scores.device)
    is_wanted = (experts.to(scores.device)[..., None] // group_size == columns).any(dim=1)
    lifted = scores.detach().cpu().double() + _BONUS * is_wanted.cpu()  # not every device has f64
    indices: Tensor = lifted.topk(count).indices.to(scores.device)
    return indices
