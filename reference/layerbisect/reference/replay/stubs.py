"""Stands in for the modules that a step doesn't need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..model import Model

# Is given the module's own forward, and its arguments.
Wrapper = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def wrapped(module: Any, wrapper: Wrapper) -> Iterator[None]:
    """Puts `wrapper` around the module's forward, inside all its hooks."""
    attributes, forward = vars(module), module.forward
    had_its_own = "forward" in attributes
    attributes["forward"] = lambda *args, **kwargs: wrapper(forward, args, kwargs)
    try:
        yield
    finally:
        if had_its_own:
            attributes["forward"] = forward
        else:
            del attributes["forward"]


def stubbable(model: Model) -> dict[Any, list[str]]:
    """Each layer and the head, with the taps of their outputs. A looped layer has one for each pass."""
    taps: dict[Any, list[str]] = {}
    for tap, site in model.sites.items():
        if tap.endswith(".out"):
            taps.setdefault(site.module, []).append(tap)
    return taps | {model.head: ["logits"]}


@dataclass(frozen=True)
class _Argument:
    """Stands for one of a call's own arguments, by place or name: some layers hand on a cache or a state."""

    key: int | str


class Blank:
    """The structure of what one call returned, without its values."""

    def __init__(self, output: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        keys = {id(value): key for key, value in arguments if value is not None}
        if type(output) in (tuple, list):
            output = type(output)(_Argument(keys[id(part)]) if id(part) in keys else part for part in output)
        self._output = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), output)
        self._input_shape = _first_float(args, kwargs).shape

    def filled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The same output with zeros, in the type and on the device of this call's input."""
        like = _first_float(args, kwargs)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Argument):
                return args[leaf.key] if isinstance(leaf.key, int) else kwargs[leaf.key]
            shape = like.shape if leaf.shape == self._input_shape else leaf.shape  # the prompt may be cut short
            return like.new_zeros(shape, dtype=like.dtype if leaf.is_floating_point() else leaf.dtype)

        if isinstance(self._output, Tensor):
            return fill(self._output)
        return tree_map_only((Tensor, _Argument), fill, self._output)


def _first_float(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point())


def copied(output: Any) -> Any:
    """A model may change a module's output in place, so a kept one is handed out as a copy."""
    return tree_map_only(Tensor, torch.clone, output)
