"""Statements of the model's source: skipped, run twice, run too late, or with their results exchanged."""

import ast
import itertools
from typing import Any

from torch import nn

from ..code import Function, blocks_in, helper_call, label_of
from ..edit import Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..rewrites import Rewrite, Traced, quoted, replace_node, rewrite, traced_functions
from ..trace import Seen, could_replace, is_float

_SKIP = Wording("skip-line", Plainness.LINE, "skips a step of {site}: {code}", "Add this step to {site}: {code}.")
_COPY = Wording(
    "copy-line",
    Plainness.LINE + 3,
    "takes `{kept}` as it is for the result of {code}, in {site}",
    "Add this step to {site}: {code}.",
    is_rare=True,
)
_REPEAT = Wording(
    "repeat-line", Plainness.MODULE + 4, "does a step of {site} twice: {code}", "Do this once in {site}: {code}."
)
_DELAY = Wording(
    "delay-line", Plainness.MODULE + 6, "does {code} after {later} in {site}", "In {site}, do {code} before {later}."
)
_EXCHANGE = Wording(
    "exchange-parts",
    Plainness.LINE + 6,
    "exchanges `{first}` and `{second}` in {site}: {code}",
    "In {site}, take the parts in the order of {code}.",
)
_CASTS = {"to", "float", "type_as", "type", "contiguous", "clone"}  # skipping one changes only the rounding
_MAX_DELAYS = 3


def offer(offers: Offers) -> None:
    for traced in traced_functions(offers.trace):
        for statement, following in traced.statements():
            _offer_statement(offers, traced, statement)
            inner = _unwrapped(statement)
            for later in _could_come_first(traced, inner, following)[:_MAX_DELAYS]:
                traced.offer(offers, _DELAY, statement, label_of(later), code=quoted(inner), later=quoted(later))


def _unwrapped(statement: ast.stmt) -> ast.stmt:
    """An `if` around one statement moves as that statement does."""
    is_wrapper = isinstance(statement, ast.If) and len(statement.body) == 1 and not statement.orelse
    return statement.body[0] if isinstance(statement, ast.If) and is_wrapper else statement


def _offer_statement(offers: Offers, traced: Traced, statement: ast.stmt) -> None:
    called = getattr(getattr(statement, "value", None), "func", None)
    is_module = called is not None and isinstance(traced.value(called), nn.Module)  # its own edits say it better
    if _updates(traced, statement) and not is_module:
        traced.offer(offers, _SKIP, statement)
        if isinstance(statement, ast.AugAssign) or _written(statement) & _read(statement):
            traced.offer(offers, _REPEAT, statement)
    elif isinstance(statement, ast.Assign) and not is_module:
        for name in _passed_on(traced, statement.value):
            traced.offer(offers, _COPY, statement, name, kept=name)
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Tuple):
        parts = traced.value(statement.value)
        if isinstance(parts, tuple) and len(parts) == len(target.elts):
            for first, second in itertools.combinations(range(len(parts)), 2):
                if could_replace(parts[first], parts[second]):
                    one, other = ast.unparse(target.elts[first]), ast.unparse(target.elts[second])
                    traced.offer(offers, _EXCHANGE, statement, f"{first}-{second}", first=one, second=other)


def _passed_on(traced: Traced, value: ast.expr) -> list[str]:
    """The variables that could stand for a whole expression. Its positional operands are left to `skip-operation`."""
    inner = (node for part in ast.iter_child_nodes(value) for node in ast.walk(part) if node is not part)
    names = (node for node in inner if isinstance(node, ast.Name))
    return sorted({node.id for node in names if could_replace(traced.value(node), traced.value(value))})


def _updates(traced: Traced, statement: ast.stmt) -> bool:
    """Whether a statement gives float tensors new values of the same shape, so that the code can run without it."""
    before = traced.value(statement)
    if isinstance(statement, ast.Expr):  # an operation in place, such as x.mul_(2)
        call = statement.value
        is_method = isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr.endswith("_")
        return is_method and is_float(traced.value(call))
    if isinstance(statement, ast.AugAssign):
        return any(is_float(before.get(name)) for name in _written(statement))
    if not isinstance(statement, ast.Assign) or is_cast(statement.value):
        return False
    target, result = statement.targets[0], traced.value(statement.value)
    if isinstance(target, ast.Subscript):
        return is_float(traced.value(target.value))
    targets, results = (target.elts, result) if isinstance(target, ast.Tuple) else ([target], (result,))
    if not isinstance(results, tuple) or len(results) != len(targets):
        return False
    pairs = [(before.get(ast.unparse(name)), new) for name, new in zip(targets, results, strict=True)]
    pairs = [pair for pair, name in zip(pairs, targets, strict=True) if ast.unparse(name) != "_"]
    fits = all(isinstance(old, Seen) and isinstance(new, Seen) and old.shape == new.shape for old, new in pairs)
    return fits and any(could_replace(old, new) for old, new in pairs)


def is_cast(node: ast.expr) -> bool:
    """Whether an expression is a variable, at most converted to another type."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CASTS:
        node = node.func.value
        if isinstance(node, ast.Name):
            return True
    return False


def _could_come_first(traced: Traced, statement: ast.stmt, following: list[ast.stmt]) -> list[ast.stmt]:
    """The later statements that a port could run before this one, with another result."""
    if not isinstance(statement, ast.Assign | ast.AugAssign) or label_of(statement) not in traced.values:
        return []
    is_copy = isinstance(statement.value, ast.Name) and is_float(traced.value(statement.value))
    is_update = _updates(traced, statement)
    if not is_copy and not is_update:
        return []
    written, read = _written(statement), _read(statement)
    found = []
    for later in following:
        if isinstance(later, ast.Return) or (not is_update and written & _read(later)):
            break
        if _written(later) & read:
            if not _updates(traced, later):
                break
            found.append(later)
        # Past a block of several modules, a port would be another model altogether.
        if any(_is_block(traced.value(node)) for node in ast.walk(later) if isinstance(node, ast.Attribute)):
            break
    return found


def _is_block(value: Any) -> bool:
    return isinstance(value, nn.Module) and bool(value._modules)


def _written(statement: ast.stmt) -> set[str]:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _read(statement: ast.stmt) -> set[str]:
    names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return names | _written(statement) if isinstance(statement, ast.AugAssign) else names


def _skip(tree: ast.AST, statement: ast.stmt) -> None:
    replace_node(tree, statement, ast.Pass())


def _copy(_: ast.AST, statement: ast.Assign, name: str) -> None:
    statement.value = ast.Name(name, ast.Load())


def _repeat(tree: ast.AST, statement: ast.stmt) -> None:
    for block in blocks_in(tree):
        if statement in block:
            block.insert(block.index(statement), statement)
            return


def _delay(tree: ast.AST, statement: ast.stmt, later: str) -> None:
    for block in blocks_in(tree):
        if statement in block and later in map(label_of, block):
            block.remove(statement)
            block.insert(list(map(label_of, block)).index(later) + 1, statement)
            return


def _exchange(_: ast.AST, statement: ast.Assign, first: int, second: int) -> None:
    statement.value = helper_call("exchanged", statement.value, first, second)


def _make(patches: Patches, fault: Fault) -> None:
    def plan(function: Function, node: Any, more: str) -> Rewrite | None:
        label = label_of(node)
        if not isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.If):
            return None
        if fault.kind == _DELAY.kind:
            blocks = [list(map(label_of, block)) for block in blocks_in(function.tree) if node in block]
            return Rewrite(label, _delay, (more,)) if more and more != label and more in blocks[0] else None
        if fault.kind == _EXCHANGE.kind:
            count = len(getattr(node.targets[0], "elts", [])) if isinstance(node, ast.Assign) else 0
            pairs = {f"{a}-{b}": (a, b) for a, b in itertools.combinations(range(count), 2)}
            return Rewrite(label, _exchange, pairs[more]) if more in pairs else None
        if fault.kind == _COPY.kind:
            return Rewrite(label, _copy, (more,)) if isinstance(node, ast.Assign) and more in _read(node) else None
        return None if more else Rewrite(label, _skip if fault.kind == _SKIP.kind else _repeat)

    fault.no_value()
    rewrite(patches, fault, plan)


MAKERS = {wording.kind: _make for wording in (_SKIP, _COPY, _REPEAT, _DELAY, _EXCHANGE)}
