"""Runs a function that changes a model in place, notes what it changed, and leaves the model as it was."""

import sys
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig

from ..model import Model
from .patches import ABSENT, Change, Patches
from .rebuild import same

_TABLES = (
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


@dataclass(frozen=True)
class Recording:
    changes: list[Change]
    weights: list[Change]  # new values of parameters and buffers

    def make(self, patches: Patches) -> None:
        for change in self.changes:
            patches.make([change])
            if change.table in ("_forward_hooks", "_forward_pre_hooks") and change.value is not ABSENT:
                getattr(change.owner, change.table).move_to_end(change.name, last=change.table != "_forward_hooks")
        for change in self.weights:
            patches.edit_weight(change.owner, change.name, partial(_in_type_of, change.value))


def _in_type_of(new: Tensor, old: Tensor) -> Tensor:
    return new.to(old)


def record(model: Model, apply: Callable[[Any], None]) -> Recording:
    """Follows changes to weights, modules, hooks and configs, and to the classes and files that define them."""
    modules = list(model.module.modules())
    configs = {id(v): v for module in modules for v in vars(module).values() if isinstance(v, PreTrainedConfig)}
    classes = {base for module in modules for base in type(module).__mro__ if issubclass(base, nn.Module)}
    files = {sys.modules[kind.__module__] for kind in classes}
    weights = [(module, name, weight, weight.data) for module in modules for name, weight in _tensors(module)]
    kinds = [type(module) for module in modules]
    places = [(owner, None) for owner in (*modules, *configs.values(), *classes, *files)]
    places += [(module, table) for module in modules for table in _TABLES]  # type: ignore[misc]
    before = [dict(_entries(*place)) for place in places]
    copies = _copy_containers([*modules, *configs.values()])
    writes = _CopyOnWrite([data for *_, data in weights])
    try:
        with torch.no_grad(), writes:
            apply(model.module)
    finally:
        changes = []
        for (owner, table), old in zip(places, before, strict=True):
            for name, new in _changed(old, _entries(owner, table)).items():
                if not same(copies.get(id(new), ABSENT), new) or not same(old.get(name), new):
                    changes.append(Change(owner, name, new, table))
                Patches(model).set(owner, name, old.get(name, ABSENT), table)
        for module, kind in zip(modules, kinds, strict=True):
            if type(module) is not kind:
                changes.append(Change(module, "__class__", type(module)))
                module.__class__ = kind
        edited = [Change(module, name, writes.redirect(weight.data)) for module, name, weight, _ in weights]
        for *_, weight, data in weights:
            weight.data = data
    is_new = [not change.value.is_set_to(data) for change, (*_, data) in zip(edited, weights, strict=True)]
    return Recording(changes, [change for change, new in zip(edited, is_new, strict=True) if new])


def _tensors(module: Any) -> list[tuple[str, Tensor]]:
    entries = (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
    return [(name, value) for name, value in entries if isinstance(value, Tensor) and name not in vars(module)]


def _entries(owner: Any, table: str | None) -> Any:
    return vars(owner)[table] if table else vars(owner)


def _changed(old: dict[Any, Any], new: Any) -> dict[Any, Any]:
    now = {name: new.get(name, ABSENT) for name in (*old, *new)}
    return {name: value for name, value in now.items() if value is not old.get(name, ABSENT)}


def _copy_containers(owners: list[Any]) -> dict[int, Any]:
    """Gives each owner copies of its lists and dicts, so that a change within one shows as a new value."""
    copies = {}
    for owner in owners:
        for name, value in vars(owner).items():
            if type(value) in (dict, list) and not name.startswith("_"):
                vars(owner)[name] = deepcopy(value) if isinstance(owner, PreTrainedConfig) else copy(value)
                copies[id(vars(owner)[name])] = value
    return copies


class _CopyOnWrite(TorchDispatchMode):
    """Sends writes to a weight, and later reads of it, to a copy that is made at the first write."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._guarded = {weight.untyped_storage().data_ptr() for weight in weights}
        self._copies: dict[int, Any] = {}

    def redirect(self, tensor: Tensor) -> Tensor:
        storage = self._copies.get(tensor.untyped_storage().data_ptr())
        if storage is None:
            return tensor
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(operation._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for target in tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name)):
                    address = target.untyped_storage().data_ptr() if isinstance(target, Tensor) else None
                    if address in self._guarded and address not in self._copies:
                        self._copies[address] = target.untyped_storage().clone()
        if operation.is_view:  # a view stays one of the weight, and is redirected when it is used
            return operation(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, self.redirect, (args, kwargs))
        return operation(*args, **kwargs)
