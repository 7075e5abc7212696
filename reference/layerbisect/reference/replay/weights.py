"""Gives the weights the form that a replay needs. Only the layers at hand are converted, and a few are kept."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..._precisions import PRECISIONS
from ..matrices import quantised
from ..model import Model
from .noise import Draw, Noise
from .quantisers import Quantiser, RoundedLookups
from .stubs import wrapped

_Form = torch.dtype | Draw | Quantiser


class Weights:
    """`budget` is how many bytes of converted layers may be kept."""

    def __init__(self, model: Model, budget: int) -> None:
        self._budget = budget
        model.module.requires_grad_(False)
        self._stored = {weight: weight.data for weight in model.module.parameters() if weight.is_floating_point()}
        self._seeds = {weight: index for index, weight in enumerate(self._stored)}
        # Made now, since a hypothesis may put other modules and weights in the model.
        self._arithmetic = {precision: model.arithmetic(precision) for precision in PRECISIONS}
        self._axes = self._arithmetic["q4"].axes
        self._of_layer = {layer: self._floats(layer.parameters()) for layer in [*model.tower, *model.layers]}
        in_layers = {weight for weights in self._of_layer.values() for weight in weights}
        self._outside = [weight for weight in self._stored if weight not in in_layers]
        # The modules outside the layers that multiply by a matrix of their own. An embedding table is only looked up.
        outside = model.quantisable().keys() - in_layers
        parts = [part for part in model.module.modules() if not isinstance(part, nn.Embedding)]
        owned = {part: [weight for weight in part.parameters(recurse=False) if weight in outside] for part in parts}
        self._linears = {part: weights for part, weights in owned.items() if weights}
        self._tables = {part: part.weight for part in model.decoder.modules() if isinstance(part, nn.Embedding)}
        self._head = model.head
        self._kept: OrderedDict[tuple[Tensor, _Form], Tensor] = OrderedDict()
        self._kept_bytes = 0
        self._running: list[Tensor] = []  # the weights of the layer that was entered last
        self._outside_forms: dict[tuple[Tensor, torch.dtype], Tensor] = {}
        self.rounded: dict[Tensor, Quantiser] = {}  # those that are known to be the port's, and so get no noise

    def input_width(self, weight: Tensor) -> int:
        """Of a matrix that an engine may quantise, and 0 for any other weight."""
        return weight.shape[self._axes[weight]] if weight in self._axes else 0

    @contextmanager
    def rounded_by(self, quantiser: Quantiser | None, matrices: Iterable[Tensor]) -> Iterator[None]:
        before, self.rounded = self.rounded, dict.fromkeys(matrices, quantiser) if quantiser else {}
        try:
            yield
        finally:
            self.rounded = before

    def use(self, draw: Draw | None, layers: Iterable[Any], stack: ExitStack, with_head: bool = True) -> None:
        """Until `stack` closes, the model computes in f32 or with the noise of `draw`. Only `layers` may run."""
        for weight in self._outside:
            key = weight, self._type(weight, draw)
            if key not in self._outside_forms:
                self._outside_forms[key] = self._stored[weight].to(key[1])
            weight.data = self._outside_forms[key]
        for layer in layers:
            self._convert_while_running(layer, self._of_layer[layer], draw, stack)
        for linear, weights in self._linears.items():
            is_quantised = self._is_quantised(weights[0], draw) or weights[0] in self.rounded
            if is_quantised and (with_head or linear is not self._head):
                self._convert_while_running(linear, weights, draw, stack)
        for table, weight in self._tables.items():
            if weight in self.rounded:
                stack.enter_context(wrapped(table, RoundedLookups(self.rounded[weight]).around))
        stack.enter_context(torch.no_grad())
        if draw:
            stack.enter_context(Noise(draw, self._arithmetic[draw.precision], self._widened))

    def _floats(self, weights: Iterable[Tensor]) -> list[Tensor]:
        return [weight for weight in weights if weight in self._stored]

    def _type(self, weight: Tensor, draw: Draw | None) -> torch.dtype:
        return self._arithmetic[draw.precision].type_of(weight) if draw else torch.float32

    def _is_quantised(self, weight: Tensor, draw: Draw | None) -> bool:
        return draw is not None and weight in self._arithmetic[draw.precision].axes

    def _convert_while_running(self, module: Any, weights: list[Tensor], draw: Draw | None, stack: ExitStack) -> None:
        running = stack.enter_context(ExitStack())

        def convert(*_: Any) -> None:
            with torch._C.DisableTorchFunction():  # no mode has any business with this
                self._running = weights
                for weight in weights:
                    running.callback(setattr, weight, "data", weight.data)
                    weight.data = self._converted(weight, draw)

        stack.enter_context(module.register_forward_pre_hook(convert))
        stack.enter_context(module.register_forward_hook(lambda *_: running.close()))

    def _widened(self, values: Tensor) -> Tensor:
        """A view of a stored weight is taken from its kept f32 copy, which spares converting it in every call."""
        for weight in self._running:
            stored: Tensor = self._stored[weight]
            offset = (values.data_ptr() - stored.data_ptr()) // stored.element_size()
            if 0 <= offset < stored.numel() and values.dtype == stored.dtype and stored.is_contiguous():
                return torch.as_strided(self._converted(weight, None), values.shape, values.stride(), offset)
        return values.float()

    def _converted(self, weight: Tensor, draw: Draw | None) -> Tensor:
        stored: Tensor = self._stored[weight]
        form: _Form = draw if draw and self._is_quantised(weight, draw) else self._type(weight, draw)
        form = self.rounded.get(weight, form)
        if form == stored.dtype:
            return stored
        if (weight, form) in self._kept:
            self._kept.move_to_end((weight, form))
            return self._kept[weight, form]
        spare = self._make_room(stored)
        if isinstance(form, Draw):
            axis = self._arithmetic[form.precision].axes[weight]
            converted = form.quantised(stored, axis, self._seeds[weight]).to(self._type(weight, draw))
        elif isinstance(form, Quantiser):
            converted = quantised(stored, self._axes[weight], form)
        else:
            converted = spare.copy_(stored) if spare is not None and spare.dtype == form else stored.to(form)
        self._kept[weight, form] = converted
        self._kept_bytes += converted.nbytes
        return converted

    def _make_room(self, stored: Tensor) -> Tensor | None:
        """Gives a forgotten copy of this layout if it can, since fresh memory takes three times as long to fill."""
        spare = None
        if self._kept_bytes + 4 * stored.numel() > self._budget:
            alike = (key for key, copy in self._kept.items() if _has_layout_of(copy, stored) and _is_unshared(copy))
            if key := next(alike, None):
                spare = self._kept.pop(key)
                self._kept_bytes -= spare.nbytes
        while self._kept and self._kept_bytes + 4 * stored.numel() > self._budget:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
        return spare


def _has_layout_of(copy: Tensor, stored: Tensor) -> bool:
    return (copy.shape, copy.stride(), copy.device) == (stored.shape, stored.stride(), stored.device)


def _is_unshared(copy: Tensor) -> bool:
    """A running layer, an edit or a backward pass may still read it. The second user is the storage's own handle."""
    return torch._C._storage_Use_Count(copy.untyped_storage()._cdata) == 2
