"""Watches one healthy replay: which modules and lines run within the step, and on what."""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..model import Model
from .attention_calls import AttentionCall, AttentionCalls
from .code import Function, blocks_in, files_of, helper_call, label_of
from .edit import Source, Stack
from .patches import Change, Patches, named_arguments
from .places import is_norm, is_rotary, places_of
from .rebuild import same
from .rehearsal import ROPE_INPUTS, Arguments, Patch, Stage, stages_of
from .settings import Read, record_reads

Side = Literal["before", "after"]

_SAMPLES = 32


@dataclass(frozen=True)
class Seen:
    """Enough of a tensor to tell whether another could stand in for it, and whether that would change anything."""

    shape: tuple[int, ...]
    is_float: bool
    fingerprint: tuple[float, ...]


@dataclass(frozen=True)
class ModuleCall:
    arguments: dict[str, Any]
    output: Any

    @property
    def first_input(self) -> Any:
        return next(iter(self.arguments.values()), None)

    @property
    def first_output(self) -> Any:
        return first_of(self.output)


class Trace:
    """Tensors are kept as `Seen`, numbers and modules as they are, and tuples item by item.

    If `only` is given, no other modules are watched.
    """

    def __init__(
        self, model: Model, run: Callable[[], None], is_inside: Callable[[], bool], only: set[Any] | None = None
    ) -> None:
        self.model, self.places, self.run, self._is_inside = model, places_of(model), run, is_inside
        self._only = only
        self.calls: dict[Any, ModuleCall] = {}  # the first call of each module that lies wholly within the step
        # For each module and function: the first value of each expression, and the variables before each statement.
        self.values: dict[tuple[Any, Function], dict[str, Any]] = defaultdict(dict)
        self.attention: dict[Any, AttentionCall] = {}
        self.readers: dict[Read, set[Any]] = defaultdict(set)  # the modules that read each config key in the step
        self.early_reads: set[Read] = set()  # the config keys that are read on the way to the layers
        self.side_inputs: dict[Stack, dict[int, Arguments]] = {}  # of every layer
        self.text_arguments: dict[str, Any] = {}  # of the text model's call for the prompt
        self._other_reads: dict[Any, set[Read]] = defaultdict(set)  # by each module, outside the step
        self._is_rehearsing = False
        self._running: list[Any] = []
        with Patches(model) as patches:
            for stack, stage in stages_of(model).items():
                patches.wrap(stage.holder, partial(self._rehearse, stack, stage))
            for module in self.places.of:
                patches.wrap(module, partial(self._watch, module))
            for file in {file for module in self.places.of for file in files_of(module)}:
                for function in file.functions:
                    patches.set(function.live, "__code__", _watched(function))
            patches.set(_Watcher, "trace", self)
            patches.part(AttentionCalls).watch(self._watch_attention)
            record_reads(patches, self._note_read)
            run()
        # The attributes that each module's code reads, and where. torch's own modules have no entry.
        self.attributes: dict[Any, dict[str, Source]] = {}
        self.call_sites: dict[Any, Source] = {}  # where each module is first named
        for (module, function), values in self.values.items():
            attributes = self.attributes.setdefault(module, {})
            for label, value in values.items():
                if isinstance(node := function.nodes[label], ast.Attribute):
                    attributes.setdefault(node.attr, function.source(node))
                    if isinstance(value, nn.Module):
                        self.call_sites.setdefault(value, function.source(node))
        self.layers_with_rope = {
            self.places.layer_of(module)
            for (module, function), values in self.values.items()
            if any(_is_about_rope(function.nodes[label]) for label in values)
        }
        self._with_own_forward = {module for module, function in self.values if function.code.co_name == "forward"}
        self.modules = list(dict.fromkeys([*self.calls, *self.attributes]))  # all that run, wholly or in part
        self.layers = [module for module in self.modules if self.places.layer_of(module) is module]
        # A projector's step lies within a call that read its keys earlier, such as which layer of the tower to take.
        for module in self.attributes if not self.layers else ():
            for read in self._other_reads[module]:
                self.readers[read].add(module)

    def uses(self, change: Change) -> bool:
        """Whether the step reads the attribute of a module that `change` sets."""
        module = change.owner
        if module in self.calls and module not in self._with_own_forward:
            return "dropout" not in type(module).__name__.lower()
        holders = (module, self.places.parent.get(module))
        return any(change.name in self.attributes.get(holder, ()) for holder in holders)

    def norms_beside_blocks(self, layer: Any, side: Side) -> dict[Any, Any]:
        """Each norm of a layer that comes right before or after one of its blocks, with that block."""
        parts = {part: self.calls[part] for part in layer.children() if part in self.calls}
        found = {}
        for norm, block in itertools.permutations(parts, 2):
            first, second = (norm, block) if side == "before" else (block, norm)
            passed = parts[first].first_output
            if is_norm(norm) and not is_norm(block) and is_float(passed) and passed == parts[second].first_input:
                found[norm] = block
        return found

    def layers_reached(self, patches: dict[Any, Patch]) -> dict[Any, set[Any] | None]:
        """For each patch, the layers whose side inputs it changes; None if it makes the model fail. Runs the step."""
        reached: dict[Any, set[Any] | None] = {}

        def hold(stack: Stack, stage: Stage, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            rehearse = partial(stage.rehearse, partial(forward, *args, **kwargs), last=len(stage.layers) - 1)
            healthy = self.side_inputs.get(stack, {})
            for key, patch in patches.items() if stack in self.side_inputs and stack not in done else ():
                try:
                    edited = rehearse([patch])
                except Exception:  # whatever the model's code raises on such a config
                    reached[key] = None
                    continue
                if (layers := reached.setdefault(key, set())) is not None:
                    layers |= {stage.layers[i] for i in healthy if self._differ(stage.layers[i], healthy[i], edited[i])}
            done.add(stack)
            return forward(*args, **kwargs)

        done: set[Stack] = set()
        with Patches(self.model) as scratch:
            for stack, stage in stages_of(self.model).items():
                scratch.wrap(stage.holder, partial(hold, stack, stage))
            self.run()
        return reached

    def _differ(self, layer: Any, healthy: Arguments, edited: Arguments) -> bool:
        ignores_rope = layer in self.calls and layer not in self.layers_with_rope
        names = [name for name in healthy if not (ignores_rope and ROPE_INPUTS.search(name))]
        return not all(same(healthy[name], edited.get(name)) for name in names)

    def _rehearse(self, stack: Stack, stage: Stage, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if stack not in self.side_inputs and not self._is_rehearsing:
            self._is_rehearsing = True
            with suppress(Exception):  # a model whose layers can't be stood in for gets no edits of side inputs
                self.side_inputs[stack] = stage.rehearse(partial(forward, *args, **kwargs), [], len(stage.layers) - 1)
            self._is_rehearsing = False
        return forward(*args, **kwargs)

    def is_inside(self) -> bool:
        return not self._is_rehearsing and self._is_inside()

    def _note_read(self, read: Read) -> None:
        if self._is_rehearsing:
            self.early_reads.add(read)
        elif self._running and self._is_inside():
            self.readers[read].add(self._running[-1])
        elif self._running:
            self._other_reads[self._running[-1]].add(read)

    def note(self, function: Function, label: str, value: Any) -> None:
        module = self._running[-1] if self._running else None
        if module is not None and self.is_inside() and self._acts_here(module):
            values = self.values[module, function]
            if label not in values:
                values[label] = _describe(value)

    def _acts_here(self, module: Any) -> bool:
        """Rope tables that are made before the layers act in the layers, not in the step that makes them."""
        if self._only is not None:
            return module in self._only
        return self.places.of[module].stack is not None or not is_rotary(module)

    def _watch(self, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_new = self.is_inside() and module not in self.calls and self._acts_here(module)
        arguments = _describe(named_arguments(module, args, kwargs)) if is_new else {}
        if module is self.model.decoder and not self.text_arguments:
            self.text_arguments = _describe(kwargs)
        self._running.append(module)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._running.pop()
        if is_new and self.is_inside():
            self.calls[module] = ModuleCall(arguments, _describe(output))
        return output

    def _watch_attention(self, call: AttentionCall) -> None:
        if self.is_inside():
            self.attention.setdefault(call.module, call)


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def is_float(value: Any) -> bool:
    """Whether a traced value is a float tensor."""
    return isinstance(value, Seen) and value.is_float


def could_replace(new: Any, old: Any) -> bool:
    """Whether one traced float tensor could stand in for another, and would make a difference."""
    return is_float(new) and is_float(old) and new.shape == old.shape and new.fingerprint != old.fingerprint


def _is_about_rope(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        return any(isinstance(side, ast.Name) and side.id == "cos" for side in (node.left, node.right))
    return isinstance(node, ast.Call) and re.search("rota|rope", ast.unparse(node.func)) is not None


def _describe(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return Seen(tuple(value.shape), value.is_floating_point(), (id(value),))
    if isinstance(value, Tensor):
        if value.ndim == 0:
            return value.item()
        flat = value.detach().contiguous().flatten()
        samples = flat[:: len(flat) // _SAMPLES | 1].tolist()
        total = flat.sum(dtype=torch.float32).item() if value.is_floating_point() else 0
        return Seen(tuple(value.shape), value.is_floating_point(), (total, *samples))
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value[:8]))
    if type(value) is dict:
        return {name: _describe(item) for name, item in value.items()}
    return value if isinstance(value, int | float | nn.Module) else None


class _Watcher:
    """What the watched code of one function calls."""

    trace: ClassVar[Trace]

    def __init__(self, function: Function) -> None:
        self.function = function

    def note(self, label: str, value: Any) -> Any:
        self.trace.note(self.function, label, value)
        return value


class _Watch(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        node = self.generic_visit(node)
        return helper_call("note", label_of(node), node) if isinstance(node, ast.expr) and label_of(node) else node


@cache
def _watched(function: Function) -> CodeType:
    def rewrite(tree: ast.FunctionDef) -> None:
        _Watch().visit(tree)
        for block in list(blocks_in(tree)):
            for statement in list(filter(label_of, block)):
                variables = ast.Call(ast.Name("locals", ast.Load()), [], [])
                block.insert(block.index(statement), ast.Expr(helper_call("note", label_of(statement), variables)))

    return function.compiled(rewrite, _Watcher(function))
