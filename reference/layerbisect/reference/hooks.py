"""Hooks on the model's own forward, which hand each tap to a sink as it is produced."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from .calls import Calls
from .errors import InputError
from .routes import Place, Route, Routes
from .sites import Site, Visit

Sink = Callable[[str, Tensor], None]


class Hooks:
    """Taps every one of `calls` until `stack` closes: first the prompt's, then those of decode steps.

    The experts of each call of a router are kept in `routes`. Given an earlier run's as `forced`, routers choose those.
    """

    def __init__(self, calls: Calls, sink: Sink, stack: ExitStack, forced: Sequence[Tensor] | None = None) -> None:
        model = calls.model
        self.calls, self.prompt, self.sink = calls, calls.prompt, sink
        self.final_norm = torch.empty(0)  # of the latest forward
        self.routes: list[Tensor] = []
        self._width = model.width
        # A layer that runs more than once has a number for each pass.
        self._numbers = [
            cycle([number for number, each in enumerate(model.passes) if each is layer]) for layer in model.layers
        ]

        stack.enter_context(model.decoder.register_forward_pre_hook(self._deepstack, with_kwargs=True))
        for tap, site in model.sites.items():
            stack.enter_context(site.hook(self._text(tap, site) if site.is_text else self._patches(tap, site)))
        experts = iter(forced or ())
        routes = Routes(model.layers, self._route, lambda _: next(experts, None), with_margins=forced is None)
        stack.enter_context(routes)

    def emit(self, tap: str, rows: Tensor) -> None:
        self.sink(f"decode.{tap}" if self.calls.decoding else tap, rows)

    def _text(self, tap: str, site: Site) -> Visit:
        def take(tensor: Tensor) -> None:
            rows = site.rows(tensor)[self.calls.earlier_rows :]
            if tap == "embed" and not self.calls.decoding:
                self._pooled(rows)
            if tap == "final_norm":
                self.final_norm = rows
            self.emit(tap, rows)

        return take

    def _patches(self, tap: str, site: Site) -> Visit:
        """Takes a tower's rows without their padding, over as many calls as the tower needs."""
        counts = iter(self.prompt.patch_counts)

        def take(crops: Tensor) -> None:
            if self.calls.decoding:
                return
            if self.prompt.patch_counts:
                crops = torch.cat([crop[: next(counts)] for crop in crops])
            self.sink(tap, site.rows(crops))

        return take

    def _deepstack(self, _: Any, __: Any, kwargs: dict[str, Any]) -> None:
        for index, rows in enumerate(kwargs.get("deepstack_visual_embeds") or []):
            self.sink(f"deepstack.{index}", rows)

    def _pooled(self, embed: Tensor) -> None:
        if len(embed) != len(self.prompt.ids):
            counts = f"{len(embed)} rows for {len(self.prompt.ids)} ids"
            raise InputError(f"this model's text layers get {counts}, and a dump has one row for each id")
        # Of several residual streams, the first starts as the embedding.
        self.sink("pooled", embed[self.prompt.is_image.to(embed.device), : self._width])

    def _route(self, place: Place, route: Route) -> None:
        self.routes.append(route.experts)
        if place.is_tapped:
            layer = next(self._numbers[place.layer])
            for part, rows in (("router", route.logits), ("experts", route.experts), ("margin", route.margin)):
                if rows is not None:
                    self.emit(f"layer.{layer}.{part}", rows[self.calls.earlier_rows :])
