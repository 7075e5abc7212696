"""Runs a module with some of its source rewritten. Several faults may rewrite one function."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from types import CodeType
from typing import Any

from . import helpers
from .code import Function, blocks_in, files_of, label_of
from .edit import Fault, Parameter
from .offers import Offers, Wording
from .patches import Patches
from .trace import Trace


@dataclass(frozen=True)
class Rewrite:
    """`change(tree, node, *arguments)` edits a copy of a function's tree, at the node with that label."""

    label: str
    change: Callable[..., None]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Traced:
    """One function as one module ran it."""

    module: Any
    function: Function
    values: dict[str, Any]

    def value(self, node: ast.AST) -> Any:
        return self.values.get(label_of(node))

    def statements(self) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
        """Each that ran, with those that ran after it in its block."""
        for block in blocks_in(self.function.tree):
            ran = [statement for statement in block if label_of(statement) in self.values]
            yield from ((statement, ran[index + 1 :]) for index, statement in enumerate(ran))

    def offer(
        self, offers: Offers, wording: Wording, node: Any, *more: str, parameter: Parameter = None, **fields: Any
    ) -> None:
        """Offers an edit at `node`. In its key, a file other than that of the module's class is named."""
        self.offer_together(offers, wording, [node], *more, parameter=parameter, **fields)

    def offer_together(
        self, offers: Offers, wording: Wording, nodes: list[Any], *more: str, parameter: Parameter = None, **fields: Any
    ) -> None:
        """Offers one edit that is made at each of `nodes`."""
        file = self.function.file
        named = "" if file in files_of(self.module)[:1] else f"{file.stem}/"
        detail, source = ":".join(["", named + "+".join(map(label_of, nodes)), *more]), self.function.source(nodes[0])
        code = " and ".join(map(quoted, nodes))
        offers.add(wording, self.module, detail, parameter, source, None, **{"code": code} | fields)


def traced_functions(trace: Trace) -> Iterator[Traced]:
    for (module, function), values in trace.values.items():
        if function.file in files_of(module):
            yield Traced(module, function, values)


def rewrite(patches: Patches, fault: Fault, plan: Callable[[Function, Any, str], Rewrite | None]) -> None:
    """Makes a fault whose target is MODULE:LABEL[+LABEL][:MORE]. `plan` gives None if it doesn't suit a node."""
    name, _, rest = fault.target.partition(":")
    where, _, more = rest.partition(":")
    stem, _, labels = where.rpartition("/")
    made = set()
    for module, label in product(patches.places.find(fault, name), labels.split("+")):
        files = [file for file in files_of(module) if not stem or file.stem == stem][:1]
        for function in (function for file in files for function in file.functions if label in function.nodes):
            if planned := plan(function, function.nodes[label], more):
                patches.part(_Rewrites).add(module, function, planned)
                made.add(label)
    if made != set(labels.split("+")):
        raise fault.error(
            f"the source of {name!r} has nothing of that kind at {where!r}; "
            "line numbers hold for one version of transformers"
        )


def replace_node(tree: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for parent in ast.walk(tree):
        for name, value in ast.iter_fields(parent):
            if value is old:
                setattr(parent, name, new)
                return
            if isinstance(value, list) and old in value:
                value[value.index(old)] = new
                return


def called(node: ast.Call) -> str:
    return ast.unparse(node.func).rpartition(".")[2]


def quoted(node: ast.AST) -> str:
    """A piece of source, short enough for a sentence."""
    text = " ".join(ast.unparse(node).split())
    return f"`{text if len(text) <= 90 else text[:87] + '...'}`"


class _Rewrites:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._planned: dict[Any, dict[Function, tuple[Rewrite, ...]]] = {}

    def add(self, module: Any, function: Function, planned: Rewrite) -> None:
        if module not in self._planned:
            self._planned[module] = defaultdict(tuple)
            self._patches.while_running(module, lambda inner: self._swap_code(inner, module))
        self._planned[module][function] += (planned,)

    def _swap_code(self, patches: Patches, module: Any) -> None:
        for function, rewrites in self._planned[module].items():
            patches.set(function.live, "__code__", _compiled(function, rewrites))


@lru_cache(maxsize=4096)
def _compiled(function: Function, rewrites: tuple[Rewrite, ...]) -> CodeType:
    def change_all(tree: ast.FunctionDef) -> None:
        nodes = {label_of(node): node for node in ast.walk(tree)}
        # Inner nodes first, so that an edit of a statement takes along the edits within it.
        order = list(function.nodes)
        for planned in sorted(rewrites, key=lambda planned: -order.index(planned.label)):
            planned.change(tree, nodes[planned.label], *planned.arguments)

    return function.compiled(change_all, helpers)
