"""Hooks on the model's own forward, which hand each tap to a sink as it is produced."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .._layers import blocks
from .model import Model
from .prompt import Prompt
from .routes import KeptRoutes, Place, Route, Routes

Sink = Callable[[str, Tensor], None]


class Hooks:
    """Taps every forward of `model` until `stack` closes: first the prompt's, then those of decode steps.

    The experts of a mixture are kept in `routes`. Given an earlier run's as `forced`, the routers choose those.
    """

    def __init__(
        self, model: Model, prompt: Prompt, sink: Sink, stack: ExitStack, forced: KeptRoutes | None = None
    ) -> None:
        self.prompt, self.sink, self.stack = prompt, sink, stack
        self.decoding = False
        self.positions: Tensor | None = None  # what the latest forward gave its text model, if anything
        self.final_norm = torch.empty(0)  # of the latest forward
        self.routes, self._forced = KeptRoutes(), forced
        self._router_calls: Counter[Place] = Counter()  # in the latest forward

        for index, layer in enumerate(model.tower):
            if index == 0:
                self._before(layer, self._patches("vision.embed"))
            self._after(layer, self._patches(f"vision.layer.{index}.out"))
        stack.enter_context(model.decoder.register_forward_pre_hook(self._enter_decoder, with_kwargs=True))
        self._before(model.layers[0], self._embed)
        for index, layer in enumerate(model.layers):
            for part, module in (blocks(layer) | {"out": layer}).items():
                self._after(module, lambda rows, name=f"layer.{index}.{part}": self.emit(name, rows.flatten(0, -2)))
        self._after(model.decoder, self._final_norm)
        stack.enter_context(Routes(model.layers, self._route, self._forced_experts, with_margins=forced is None))

    def emit(self, tap: str, rows: Tensor) -> None:
        self.sink(f"decode.{tap}" if self.decoding else tap, rows)

    def _before(self, layer: Any, take: Callable[[Tensor], None]) -> None:
        def hook(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
            take(args[0] if args else kwargs["hidden_states"])

        self.stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))

    def _after(self, module: Any, take: Callable[..., None]) -> None:
        def hook(_: Any, __: Any, output: Any) -> None:
            take(output if isinstance(output, Tensor) else output[0])

        self.stack.enter_context(module.register_forward_hook(hook))

    def _patches(self, tap: str) -> Callable[[Tensor], None]:
        """Takes a tower's rows without their padding, over as many calls as the tower needs."""
        counts = iter(self.prompt.patch_counts)

        def take(crops: Tensor) -> None:
            if self.prompt.patch_counts:
                crops = torch.cat([crop[: next(counts)] for crop in crops])
            self.sink(tap, crops.flatten(0, -2))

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

    def _embed(self, rows: Tensor) -> None:
        rows = rows.flatten(0, -2)
        self._router_calls.clear()
        if not self.decoding:
            self.sink("pooled", rows[self.prompt.is_image.to(rows.device)])
        self.emit("embed", rows)

    def _forced_experts(self, place: Place) -> Tensor | None:
        return self._forced.experts(self.decoding, place, self._router_calls[place]) if self._forced else None

    def _route(self, place: Place, route: Route) -> None:
        self.routes.keep(self.decoding, place, route.experts, self._router_calls[place])
        self._router_calls[place] += 1
        if place.is_tapped:
            self.emit(f"layer.{place.layer}.router", route.logits)
            self.emit(f"layer.{place.layer}.experts", route.experts)
            if route.margin is not None:
                self.emit(f"layer.{place.layer}.margin", route.margin)

    def _final_norm(self, rows: Tensor) -> None:
        self.final_norm = rows.flatten(0, -2)
        self.emit("final_norm", self.final_norm)
