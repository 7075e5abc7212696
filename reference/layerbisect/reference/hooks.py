"""Hooks on the model's own forward, which hand each tap to a sink as it is produced."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from .errors import InputError
from .model import Model
from .prompt import Prompt
from .routes import Place, Route, Routes
from .sites import Site, Visit

Sink = Callable[[str, Tensor], None]


class Hooks:
    """Taps every forward of `model` until `stack` closes: first the prompt's, then those of decode steps.

    The experts of each call of a router are kept in `routes`. Given an earlier run's as `forced`, routers choose those.
    """

    def __init__(
        self, model: Model, prompt: Prompt, sink: Sink, stack: ExitStack, forced: Sequence[Tensor] | None = None
    ) -> None:
        self.prompt, self.sink, self.stack = prompt, sink, stack
        self.decoding = False
        self.earlier_rows = 0  # that the forward is fed again, because the model has no cache
        self.positions: Tensor | None = None  # what the latest forward gave its text model, if anything
        self.final_norm = torch.empty(0)  # of the latest forward
        self.routes: list[Tensor] = []
        self._width = model.width
        # A layer that runs more than once has a number for each pass.
        self._numbers = [
            cycle([number for number, each in enumerate(model.passes) if each is layer]) for layer in model.layers
        ]

        stack.enter_context(model.decoder.register_forward_pre_hook(self._enter_decoder, with_kwargs=True))
        for tap, site in model.sites.items():
            stack.enter_context(site.hook(self._text(tap, site) if site.is_text else self._patches(tap, site)))
        experts = iter(forced or ())
        routes = Routes(model.layers, self._route, lambda _: next(experts, None), with_margins=forced is None)
        stack.enter_context(routes)

    def emit(self, tap: str, rows: Tensor) -> None:
        self.sink(f"decode.{tap}" if self.decoding else tap, rows)

    def _text(self, tap: str, site: Site) -> Visit:
        def take(tensor: Tensor) -> None:
            rows = site.rows(tensor)[self.earlier_rows :]
            if tap == "embed" and not self.decoding:
                self._pooled(rows)
            if tap == "final_norm":
                self.final_norm = rows
            self.emit(tap, rows)

        return take

    def _patches(self, tap: str, site: Site) -> Visit:
        """Takes a tower's rows without their padding, over as many calls as the tower needs."""
        counts = iter(self.prompt.patch_counts)

        def take(crops: Tensor) -> None:
            if self.decoding:
                return
            if self.prompt.patch_counts:
                crops = torch.cat([crop[: next(counts)] for crop in crops])
            self.sink(tap, site.rows(crops))

        return take

    def _enter_decoder(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self.prompt.pooled is not None and not self.decoding:
            kwargs = kwargs | self._given_image_rows(kwargs["inputs_embeds"], self.prompt.pooled)
        self.positions = kwargs.get("position_ids")
        for index, rows in enumerate(kwargs.get("deepstack_visual_embeds") or []):
            self.sink(f"deepstack.{index}", rows)
        return args, kwargs

    def _given_image_rows(self, embeddings: Tensor, pooled: Tensor) -> dict[str, Any]:
        """The arguments that the model would have given its text model, had its tower made these rows."""
        is_image = self.prompt.is_image[None].to(embeddings.device)
        given: dict[str, Any] = {"inputs_embeds": embeddings.masked_scatter(is_image[..., None], pooled.to(embeddings))}
        if self.prompt.deepstack:
            given["visual_pos_masks"] = is_image
            given["deepstack_visual_embeds"] = [rows.to(embeddings) for rows in self.prompt.deepstack]
        return given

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
                    self.emit(f"layer.{layer}.{part}", rows[self.earlier_rows :])
