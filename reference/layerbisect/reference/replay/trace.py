"""Runs the healthy model once, and learns what each tap is made from.

Every tensor carries labels: the taps that it was computed from, and the layers that had a hand in it since. A layer's
output starts afresh with its own tap as its label. So whatever passes between layers by another way, such as shared
keys and values or a deepstack set, shows in the labels of the taps that it reaches.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..calls import Calls
from ..model import Model
from ..sites import Visit
from .choices import is_choice
from .dumps import Recording
from .logits import summary
from .points import Point, points
from .prompts import Course
from .stubs import Blank, Wrapper, stubbable, wrapped
from .weights import Weights


class Label(NamedTuple):
    tap: str
    is_work: bool = False  # of the layer whose output that tap is, rather than the tap's own values


@dataclass
class Trace:
    recording: Recording = field(default_factory=Recording)
    sources: dict[str, set[Label]] = field(default_factory=lambda: defaultdict(set))  # by tap, in the order of the run
    visits: Counter[str] = field(default_factory=Counter)  # how many calls make up each tap
    blanks: dict[Any, list[Blank]] = field(default_factory=lambda: defaultdict(list))  # of each call of a layer
    choosers: set[str] = field(default_factory=set)  # the layers that pick the best of some scores
    vision: Counter[Any] = field(default_factory=Counter)  # calls of the outermost modules before the text model


class _Labels(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.layer: str | None = None  # the one that is running
        # By storage, so that all views of a tensor agree.
        self._labels: WeakKeyDictionary[Any, frozenset[Label]] = WeakKeyDictionary()

    def of(self, tensor: Tensor) -> frozenset[Label]:
        return self._labels.get(tensor.untyped_storage(), frozenset())

    def copy(self, tensor: Tensor, labels: frozenset[Label]) -> Tensor:
        copy = tensor.clone()
        self._labels[copy.untyped_storage()] = labels
        return copy

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        inputs = _tensors((args, kwargs))
        versions = [tensor._version for tensor in inputs]
        result = function(*args, **(kwargs or {}))
        if self.layer and is_choice(function, args, result):
            self.trace.choosers.add(self.layer)
        storages = {id(tensor.untyped_storage()) for tensor in inputs}
        written = [tensor for tensor in _tensors(result) if id(tensor.untyped_storage()) not in storages]
        written += [tensor for tensor, version in zip(inputs, versions, strict=True) if tensor._version != version]
        if written:
            labels = frozenset([Label(self.layer, is_work=True)] if self.layer else []).union(*map(self.of, inputs))
            for tensor in written:
                self._labels[tensor.untyped_storage()] = labels
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and torch._C._has_storage(leaf)]


def trace(model: Model, weights: Weights, course: Course, keeps_logits: bool) -> Trace:
    """Without `keeps_logits`, which can take gigabytes, only what `argmax` is judged by is kept of them."""
    found = Trace()
    labels = _Labels(found)
    with ExitStack() as stack:
        weights.use(None, [*model.tower, *model.layers], stack)
        calls = Calls(model, course.prompt, stack, all_logits=True)
        for tap, point in points(calls).items():
            stack.enter_context(point.hook(_visitor(tap, point, calls, labels)))
        for module, taps in stubbable(model).items():
            stack.enter_context(wrapped(module, _watcher(module, taps, labels)))
        for module in _beside_decoder(model.module, model):
            stack.enter_context(module.register_forward_pre_hook(lambda module, _: _note_vision(module, found)))
        stack.enter_context(labels)
        for output in course.run(calls, with_decode=True):
            logits, prefix = output.logits[0, calls.earlier_rows :], "decode." if calls.decoding else ""
            for tap in ("logits", "argmax"):
                found.sources[prefix + tap] |= labels.of(logits)
                found.visits[prefix + tap] += 1
            found.recording.add(prefix + "argmax", summary(logits, logits.argmax(-1)))
            if keeps_logits:
                found.recording.add(prefix + "logits", logits)
    return found


def _visitor(tap: str, point: Point, calls: Calls, labels: _Labels) -> Visit:
    def visit(tensor: Tensor) -> Tensor | None:
        found, name = labels.trace, f"decode.{tap}" if calls.decoding else tap
        found.sources[name] |= labels.of(tensor)
        found.visits[name] += 1
        found.recording.add(name, point.rows(tensor)[calls.earlier_rows :])
        if tap.endswith((".attn", ".mlp")):
            return None
        # `pooled` doesn't stand for the other residual streams.
        is_a_part = tap == "pooled" and tensor.numel() > len(calls.fed) * calls.model.width
        return labels.copy(tensor, frozenset([Label(tap)]) | (labels.of(tensor) if is_a_part else frozenset()))

    return visit


def _watcher(module: Any, taps: list[str], labels: _Labels) -> Wrapper:
    passes = cycle(taps)

    def watch(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels.layer = next(passes)
        output = forward(*args, **kwargs)
        labels.layer = None
        labels.trace.blanks[module].append(Blank(output, args, kwargs))
        return output

    return watch


def _beside_decoder(module: Any, model: Model) -> list[Any]:
    """The outermost modules that neither hold the text model nor are a part of it."""
    if module is model.decoder:
        return []
    if not any(part is model.decoder for part in module.modules()):
        return [module]
    return [found for child in module.children() for found in _beside_decoder(child, model)]


def _note_vision(module: Any, found: Trace) -> None:
    if "embed" not in found.sources:
        found.vision[module] += 1
