"""AWQ and SmoothQuant move a scale for each channel from one tensor to the next. That is right if the two cancel."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..model import Model
from ..routes import Place, Route, Routes
from .check import Target
from .entry import Outcome, Slot

_TOKENS = 128
_ROUNDS = 6
# The scales are fitted to rounded values, so they can't cancel exactly. What is left must be this share of rounding.
_SHARE_OF_ROUNDING = 0.5


class Rescaling:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.layers = 0  # how many were found to be rescaled rightly

    def mend(self, outcomes: dict[Slot, Outcome]) -> None:
        """Accepts the tensors that don't fit, in each text layer that computes the same with them."""
        if all(outcome.fits for outcome in outcomes.values()):
            return
        for layer in self._model.layers:
            names = {weight: name for name, weight in layer.named_parameters()}
            own = {slot: outcome for slot, outcome in outcomes.items() if slot.weight in names}
            misfits = [slot for slot, outcome in own.items() if not outcome.fits]
            has_two_sides = len(misfits) > 1 or any(slot.axis is None for slot in misfits)
            if has_two_sides and self._is_rescaled(layer, names, own):
                self.layers += 1
                outcomes.update({slot: replace(own[slot], problem=None, fits=True) for slot in misfits})

    def _is_rescaled(self, layer: nn.Module, names: dict[Tensor, str], own: dict[Slot, Outcome]) -> bool:
        scaled, rounded, vectors = {}, {}, {}  # the checkpoint's weights with only the scales, or only the rounding
        for slot, outcome in own.items():
            if (values := outcome.values) is None or not values.isfinite().all():
                return False
            if slot.axis is None:
                vectors[names[slot.weight]] = values
                continue
            gains = _gains(values, slot.values.float())
            scaled[names[slot.weight]], rounded[names[slot.weight]] = slot.values * gains, values / gains
            unrounded = replace(slot, weight=scaled[names[slot.weight]])
            if not Target(unrounded, outcome.entry.type, values).fits(values):
                return False
        with suppress(Exception):  # a layer that can't run alone proves nothing
            left, rounding, one_side = self._errors(layer, [scaled | vectors, rounded, vectors])
            cancels = left.norm() < 0.9 * one_side.norm() or all(own[slot].fits for slot in own if slot.axis is None)
            return bool(cancels and left.norm() <= _SHARE_OF_ROUNDING * rounding.norm() and (left <= rounding).all())
        return False

    @torch.no_grad()
    def _errors(self, layer: nn.Module, variants: list[dict[str, Tensor]]) -> list[Tensor]:
        """How far each variant of the weights moves each row. Every expert gets rows, and the same in each run."""
        args, kwargs = self._calls[layer]
        exact = {name: weight.float() for name, weight in layer.named_parameters() if weight.is_floating_point()}
        forced: dict[Place, Tensor] = {}

        def spread(place: Place, route: Route) -> None:
            turns = torch.arange(route.experts.numel(), device=route.experts.device).view_as(route.experts)
            forced.setdefault(place, turns % route.logits.shape[-1])

        def run(weights: dict[str, Tensor]) -> Tensor:
            with Routes([layer], spread, forced.get):
                weights = {name: values.to(exact[name].device) for name, values in weights.items()}
                output = functional_call(layer, exact | weights, args, kwargs)
            return output if isinstance(output, Tensor) else output[0]

        run({})  # shows the routers' sizes
        original = run({})
        return [(run(weights) - original).norm(dim=-1) for weights in variants]

    @cached_property
    def _calls(self) -> dict[nn.Module, tuple[Any, Any]]:
        """What each layer is called with, on some tokens."""
        model, calls = self._model, {}

        def record(layer: nn.Module, args: Any, kwargs: Any) -> None:
            calls[layer] = args, kwargs

        ids = torch.randint(model.family.vocabulary, (1, _TOKENS), generator=torch.Generator().manual_seed(0))
        with model.at("f32"), ExitStack() as stack:
            for layer in model.layers:
                stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            model.language(input_ids=ids.to(model.device), use_cache=False)
        return calls


def _gains(values: Tensor, original: Tensor) -> Tensor:
    """The product of a gain for each row and one for each column that brings `original` closest to `values`."""
    products, squares = values * original, original.square()
    rows = torch.ones_like(original[..., :1])
    for _ in range(_ROUNDS):
        columns = _ratio(rows.mT @ products, rows.square().mT @ squares)
        rows = _ratio(products @ columns.mT, squares @ columns.square().mT)
    return rows * columns


def _ratio(products: Tensor, squares: Tensor) -> Tensor:
    """A channel that is all zeros, before rounding or after, has no gain to find."""
    return torch.where(products * squares == 0, 1, products / squares)
