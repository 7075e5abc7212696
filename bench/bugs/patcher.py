"""The tools with which a bug changes a loaded model. Every change is undone afterwards."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from random import Random
from typing import Any
from unittest import mock

from layerbisect._layers import text_layers, tower_layers
from torch import Tensor


class Patcher:
    def __init__(self, model: Any, prompt_rows: int, seed: str, undo: ExitStack) -> None:
        self.model, self.prompt_rows, self._undo = model, prompt_rows, undo
        self.draw = Random(seed)  # gives a bug the same values at every precision and on every prompt
        self.decoder = model.get_decoder()
        self.config = model.config.get_text_config()
        self.code: Any = sys.modules[type(self.decoder).__module__]
        self.layers, self.tower = text_layers(model), tower_layers(model)

    def each(self, path: str, layers: Sequence[int] | None = None) -> list[Any]:
        """The module at `path` in each of these text layers that has one."""
        chosen = self.layers if layers is None else [self.layers[index] for index in layers]
        return [module for layer in chosen for name, module in layer.named_modules() if name == path]

    def some_layers(self) -> list[int]:
        """A drawn run of text layers, at most half of them."""
        count = self.draw.randint(1, len(self.layers) // 2)
        first = self.draw.randint(0, len(self.layers) - count)
        return list(range(first, first + count))

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.enter_context(mock.patch.object(owner, name, value))

    def edit(self, weight: Tensor, change: Callable[[Tensor], Tensor]) -> None:
        """`change` must give a new tensor."""
        self._undo.callback(setattr, weight, "data", weight.data)
        weight.data = change(weight.data).to(weight.dtype)

    def wrap(self, owner: Any, wrong: Callable[..., Any], name: str = "forward") -> None:
        """Calls `wrong` in place of a method or a function, with the right one as its first argument."""
        right = getattr(owner, name)
        self.set(owner, name, functools.update_wrapper(functools.partial(wrong, right), right))


def is_decode(hidden: Tensor) -> bool:
    return hidden.shape[-2] == 1
