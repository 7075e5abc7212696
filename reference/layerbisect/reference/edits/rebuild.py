"""What a config key changes in a model: it is built without weights from both configs, and the two are compared."""

import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..model import Model
from .patches import ABSENT, Change, Patches
from .places import kept_with_model, places_of
from .settings import Read, Setting, configured, record_reads

_KEPT = 4096  # results, each a short list of small values
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


class Unbuildable(Exception):
    """The edited config describes no model that fits the same weights."""


class Rebuilder:
    def __init__(self, model: Model) -> None:
        self.model, self.root = model, configured(model)
        self.reads: set[Read] = set()  # the keys that building the model reads
        self._results: OrderedDict[Any, list[Change] | str] = OrderedDict()
        # The first layer of each class. Building those alone shows whether a key reaches the layers.
        self.samples = frozenset({type(layer): layer for layer in reversed([*model.tower, *model.layers])}.values())
        config = deepcopy(self.root.config)
        with Patches(model) as patches:
            record_reads(patches, self.reads.add)
            self.healthy = self.build(config, None)

    def changes(self, edits: tuple[tuple[Setting, Any], ...], layers: frozenset[Any] | None) -> list[Change]:
        """The changes that give the live model these settings. Of the layers' own, those of `layers` at least."""
        named = tuple((setting.path, repr(value)) for setting, value in edits)
        key = (named, None) if (named, None) in self._results else (named, layers)
        if key not in self._results:
            try:
                self._results[key] = self._work_out(edits, layers)
            except Exception as error:  # a constructor may raise anything on a value that it doesn't expect
                self._results[key] = " ".join(str(error).split())[:200] or type(error).__name__
            if len(self._results) > _KEPT:
                self._results.popitem(last=False)
        if isinstance(result := self._results[key], str):
            raise Unbuildable(result)
        return result

    def _work_out(self, edits: tuple[tuple[Setting, Any], ...], layers: frozenset[Any] | None) -> list[Change]:
        with Patches(self.model) as patches:
            for setting, value in edits:
                patches.set(setting.config, setting.attribute, setting.attribute_with(value))
            own = [
                Change(setting.config, setting.attribute, vars(setting.config)[setting.attribute])
                for setting, _ in edits
            ]
            if not any(setting.read in self.reads for setting, _ in edits):
                return own
            config = deepcopy(self.root.config)
        try:
            edited = self.build(config, layers)
        except AttributeError:  # the model's constructor looks into its layers
            edited = self.build(config, None)
        return own + list(differences(self.root, self.healthy, edited, set()))

    def build(self, config: Any, layers: Collection[Any] | None) -> Any:
        """The model with its parameters on the meta device. Layers other than `layers` are left empty, for speed."""
        register = nn.Module.register_parameter

        def register_on_meta(module: Any, name: str, weight: Any) -> None:
            register(module, name, weight if weight is None else nn.Parameter(weight.to("meta"), requires_grad=False))

        with Patches(self.model) as patches, warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            patches.set(nn.Module, "register_parameter", register_on_meta)
            patches.set(PreTrainedModel, "post_init", lambda _: None)
            for kind in (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd):
                patches.set(kind, "reset_parameters", lambda _: None)
            if layers is not None:
                self._leave_empty(patches, layers)
            return type(self.root)(config)

    def _leave_empty(self, patches: Patches, wanted: Collection[Any]) -> None:
        unwanted = {*self.model.layers, *self.model.tower} - set(wanted)
        built: Counter[type] = Counter()
        for kind in set(map(type, unwanted)):
            in_order = [module for module in places_of(self.model).of if type(module) is kind]

            def build(layer: Any, *args: Any, _init: Any = kind.__init__, _live: Any = in_order, **kwargs: Any) -> None:  # type: ignore[misc]
                built[type(layer)] += 1
                if _live[built[type(layer)] - 1] in unwanted:
                    nn.Module.__init__(layer)
                    layer._is_left_empty = True
                else:
                    _init(layer, *args, **kwargs)

            patches.set(kind, "__init__", build)


rebuilder_of = kept_with_model(Rebuilder)


def differences(live: Any, healthy: Any, edited: Any, done: set[int]) -> Iterator[Change]:
    """The changes that do to `live` what turned `healthy` into `edited`, apart from the values of weights."""
    if "_is_left_empty" in vars(edited) or id(live) in done:
        return
    done.add(id(live))
    for name in (vars(healthy).keys() | vars(edited).keys()) - _TORCH_ATTRIBUTES:
        old, new = vars(healthy).get(name, ABSENT), vars(edited).get(name, ABSENT)
        if isinstance(old, PreTrainedConfig) and isinstance(new, PreTrainedConfig):
            yield from differences(vars(live)[name], old, new, done)
        elif not name.startswith("_") and not same(old, new):
            yield Change(live, name, new)
    if isinstance(live, nn.Module):
        yield from _differences_of_tables(live, healthy, edited, done)


def _differences_of_tables(live: Any, healthy: Any, edited: Any, done: set[int]) -> Iterator[Change]:
    if _weight_shapes(healthy) != _weight_shapes(edited) or healthy._modules.keys() != edited._modules.keys():
        raise Unbuildable(f"{type(live).__name__} would have other weights")
    for name in edited._non_persistent_buffers_set:
        new, old = edited._buffers[name], live._buffers.get(name)
        if not same(healthy._buffers.get(name), new):
            yield Change(live, name, new if old is None or new is None else new.to(old.device), "_buffers")
    for name, new in edited._modules.items():
        old = healthy._modules[name]
        if type(old) is type(new) and new is not None and name in live._modules:
            yield from differences(live._modules[name], old, new, done)
        elif any(part is not None and part.state_dict() for part in (old, new)):
            raise Unbuildable(f"{name} would have other weights")
        elif type(old) is not type(new):
            yield Change(live, name, new.eval() if new is not None else None, "_modules")


def _weight_shapes(module: Any) -> dict[str, Any]:
    weights = module._parameters | module._buffers
    stored = weights.keys() - module._non_persistent_buffers_set
    return {name: weights[name].shape for name in stored if weights[name] is not None}


def same(first: Any, second: Any) -> bool:
    """Whether two values are equal, taking functions and other objects by their description."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and (first.is_meta or second.is_meta or torch.equal(first, second))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, int | float | str) and isinstance(second, int | float | str):
        return first == second
    return type(first) is type(second) and _without_addresses(first) == _without_addresses(second)


def _without_addresses(value: Any) -> str:
    return re.sub("0x[0-9a-f]+", "", repr(value))
