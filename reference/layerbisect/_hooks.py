"""Calls back before and after a module runs, in PyTorch and in MLX."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ._mlx import Node

Arguments = dict[str, Any]  # by name, or by place where the signature has none


class Watches(ExitStack):
    """Leaving it gives the modules back as they were."""

    def __init__(self) -> None:
        super().__init__()
        self._watches: dict[tuple[int, str], _Watch] = {}

    def before(self, module: Any, take: Callable[[Arguments], None], method: str = "") -> None:
        """`method` is watched in place of the module's call."""
        self._watch(module, method).before.append(take)

    def after(self, module: Any, take: Callable[[Arguments, Any], None], method: str = "") -> None:
        self._watch(module, method).after.append(take)

    def handed_over(self) -> "Watches":
        """The same hooks, which leaving this block no longer removes."""
        heir = self.pop_all()
        heir._watches = self._watches
        return heir

    def _watch(self, module: Any, method: str) -> "_Watch":
        if (key := (id(module), method)) not in self._watches:
            if method:
                watching = _on_method(module.module if isinstance(module, Node) else module, method)
            else:
                watching = _on_mlx_call(module.module) if isinstance(module, Node) else _on_torch_call(module)
            self._watches[key] = self.enter_context(watching)
        return self._watches[key]


class _Watch:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.before: list[Callable[[Arguments], None]] = []
        self.after: list[Callable[[Arguments, Any], None]] = []
        self.is_running = False
        parameters = inspect.signature(function).parameters.values()
        self._names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]

    def begin(self, args: Any, kwargs: Arguments) -> None:
        for take in self.before:
            take(self._named(args, kwargs))
        self.is_running = True

    def end(self, args: Any, kwargs: Arguments, output: Any) -> None:
        self.is_running = False
        for take in self.after:
            take(self._named(args, kwargs), output)

    def around(self, function: Callable[..., Any], args: Any, kwargs: Arguments) -> Any:
        if self.is_running:
            return function(*args, **kwargs)
        self.begin(args, kwargs)
        try:
            output = function(*args, **kwargs)
        finally:
            self.is_running = False
        self.end(args, kwargs, output)
        return output

    def _named(self, args: Any, kwargs: Arguments) -> Arguments:
        return dict(zip([*self._names, *map(str, range(len(args)))], args, strict=False)) | kwargs


@contextmanager
def _on_torch_call(module: Any) -> Iterator[_Watch]:
    """torch's hooks see what the engine's own hooks have done. vLLM and SGLang also call `forward` past all hooks."""
    with (
        _on_method(module, "forward") as watch,
        module.register_forward_pre_hook(lambda _, *call: watch.begin(*call), with_kwargs=True),
        module.register_forward_hook(lambda _, *call: watch.end(*call), with_kwargs=True),
    ):
        yield watch


@contextmanager
def _on_method(owner: Any, name: str) -> Iterator[_Watch]:
    function, own = getattr(owner, name), vars(owner).get(name)
    watch = _Watch(function)
    vars(owner)[name] = functools.wraps(function)(lambda *args, **kwargs: watch.around(function, args, kwargs))
    try:
        yield watch
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own


@contextmanager
def _on_mlx_call(module: Any) -> Iterator[_Watch]:
    """MLX has no hooks, and Python looks `__call__` up on the class, so the module gets a subclass of its own."""
    kind, function = type(module), module.__call__
    watch = _Watch(function)
    call = functools.wraps(kind.__call__)(lambda _, *args, **kwargs: watch.around(function, args, kwargs))
    module.__class__ = type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
    try:
        yield watch
    finally:
        module.__class__ = kind
