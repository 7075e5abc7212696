"""Changes to a live model that are all taken back when a block ends. No tensor is ever written to."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from torch import Tensor

from ..model import Model
from .places import places_of

_Part = TypeVar("_Part")
ABSENT: Any = object()  # as a new value: the name is removed

Around = Callable[..., Any]  # called as around(forward, *args, **kwargs)


@dataclass(frozen=True, eq=False)
class Change:
    """A new value for an attribute of `owner`, or for an entry of its table such as `_buffers`."""

    owner: Any
    name: str
    value: Any
    table: str | None = None


class Patches(ExitStack):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.places = model, places_of(model)
        self._parts: dict[Any, Any] = {}

    def part(self, make: Callable[["Patches"], _Part]) -> _Part:
        """The one `make(self)` that all faults of this block share."""
        if make not in self._parts:
            self._parts[make] = make(self)
        part: _Part = self._parts[make]
        return part

    def set(self, owner: Any, name: str, value: Any, table: str | None = None) -> None:
        """Goes past `__setattr__`, in which configs validate and modules register."""
        if isinstance(owner, type):
            self.callback(_set_on_class, owner, name, vars(owner).get(name, ABSENT))
            _set_on_class(owner, name, value)
        elif name in ("__class__", "__code__"):
            self.callback(object.__setattr__, owner, name, getattr(owner, name))
            object.__setattr__(owner, name, value)
        else:
            entries = vars(owner)[table] if table else vars(owner)
            self.callback(_set_entry, entries, name, dict.get(entries, name, ABSENT))
            _set_entry(entries, name, value)

    def make(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.set(change.owner, change.name, change.value, change.table)

    def wrap(self, module: Any, around: Around) -> None:
        """Wraps a module's forward. That is inside its hooks, so taps see the edited output."""
        forward = module.forward
        wrapped = partial(around, forward)
        vars(wrapped)["__wrapped__"] = forward  # for inspect.signature
        self.set(module, "forward", wrapped)

    def while_running(self, module: Any, patch: Callable[["Patches"], None]) -> None:
        """Makes further changes that last only for each call of a module."""

        def around(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            with Patches(self.model) as inner:
                patch(inner)
                return forward(*args, **kwargs)

        self.wrap(module, around)

    def edit_input(self, module: Any, edit: Callable[[Tensor], Tensor]) -> None:
        """Changes the first argument of each call of a module."""

        def around(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            name, rows = next(iter(named_arguments(module, args, kwargs).items()))
            args, kwargs = with_arguments(module, args, kwargs, {name: edit(rows)})
            return forward(*args, **kwargs)

        self.wrap(module, around)

    def edit_output(self, module: Any, edit: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`edit(input, output)` gives the module's first output. It still runs, since it may fill a cache."""

        def around(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            given, output = args[0] if args else next(iter(kwargs.values())), forward(*args, **kwargs)
            return (edit(given, output[0]), *output[1:]) if isinstance(output, tuple) else edit(given, output)

        self.wrap(module, around)

    def edit_weight(self, module: Any, name: str, edit: Callable[[Tensor], Tensor]) -> None:
        """From now on `module.name` gives `edit` of whatever the parameter or buffer holds at that moment."""
        table = "_parameters" if name in module._parameters else "_buffers"
        self.set(module, table, _EditedWeights(vars(module)[table], name, edit, self.part(_LastWeights)))


class _LastWeights(dict[Any, tuple[Tensor, Tensor]]):
    """The few edited weights that were read last, each with the tensor that it was made from."""

    def __init__(self, _: Patches) -> None:
        super().__init__()

    def keep(self, key: Any, source: Tensor, edited: Tensor) -> None:
        if len(self) >= 4:
            del self[next(iter(self))]
        self[key] = (source, edited)


class _EditedWeights(dict[str, Any]):
    """Stands in for a module's table of weights, and edits one as it is read.

    `parameters()` lists the table without indexing it, so code that swaps `weight.data` still finds the real weights.
    """

    def __init__(self, table: dict[str, Any], name: str, edit: Callable[[Tensor], Tensor], last: _LastWeights) -> None:
        super().__init__(table.items())
        self.table, self.name, self.edit, self.last = table, name, edit, last

    def __getitem__(self, name: str) -> Any:
        is_replaced = super().__getitem__(name) is not dict.get(self.table, name)
        weight = super().__getitem__(name) if is_replaced else self.table[name]
        if name != self.name:
            return weight
        kept = self.last.get(id(self))
        if kept is None or kept[0].data_ptr() != weight.data_ptr():
            self.last.keep(id(self), weight.data, self.edit(weight.data).contiguous())
        return self.last[id(self)][1]


def named_arguments(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `module`, by name."""
    return dict(zip(_positional_names(type(module).forward), args, strict=False)) | kwargs


def with_arguments(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], new: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call with some arguments replaced, each passed as it was before."""
    names = _positional_names(type(module).forward)[: len(args)]
    named = tuple(new.get(name, value) for name, value in zip(names, args, strict=False))
    return named + args[len(names) :], kwargs | {name: value for name, value in new.items() if name not in names}


@cache
def _positional_names(forward: Any) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


def _set_entry(entries: dict[Any, Any], name: Any, value: Any) -> None:
    if value is ABSENT:
        entries.pop(name, None)
    else:
        entries[name] = value


def _set_on_class(owner: type, name: str, value: Any) -> None:
    if value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
