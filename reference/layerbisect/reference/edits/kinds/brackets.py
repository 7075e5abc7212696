"""A factor that a port applies to more or to less than the model does."""

import ast
from typing import Any

from ..code import Function, blocks_in, label_of
from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..rewrites import Rewrite, Traced, quoted, replace_node, rewrite, traced_functions
from ..trace import could_replace, is_float

_RANK = Plainness.MODULE + 7
_REGROUPED = Wording("regrouped", _RANK, "computes {other} for {code} in {site}", "In {site}, compute {code}.", True)
_DELAYED = Wording(
    "factor-delayed",
    _RANK,
    "multiplies the result of {later} by {factor} ({value}), in {site}",
    "In {site}, multiply only in {code}.",
    is_rare=True,
)
_INSTEAD, _AS_WELL = "instead", "as-well"
_SIDES = {"left": "right", "right": "left"}
_FACTOR = "the_delayed_factor"


def offer(offers: Offers) -> None:
    for traced in traced_functions(offers.trace):
        for label, value in traced.values.items():
            node = traced.function.nodes[label]
            for number, other in enumerate(_regroupings(node) if is_float(value) else []):
                arguments = [product.left for product in getattr(other, "args", [])]
                if all(is_float(traced.value(argument)) for argument in arguments):
                    traced.offer(offers, _REGROUPED, node, str(number), other=quoted(other))
        for statement, following in traced.statements():
            if isinstance(statement, ast.Assign) and _is_binary(statement.value, ast.Mult):
                _offer_delays(offers, traced, statement, following)


def _is_binary(node: Any, operator: type[ast.operator]) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operator)


def _regroupings(node: Any) -> list[Any]:
    """f(a) * b as f(a * b), a * b + c as a * (b + c), and (a + b) * c as a * c + b, with the operands in any order."""
    if not _is_binary(node, ast.Mult) and not _is_binary(node, ast.Add):
        return []
    found: list[ast.expr] = []
    for inner, outer in ((node.left, node.right), (node.right, node.left)):
        if _is_binary(node, ast.Mult) and isinstance(inner, ast.Call) and len(inner.args) == 1:
            found.append(ast.Call(inner.func, [ast.BinOp(inner.args[0], node.op, outer)], inner.keywords))
        elif _is_binary(inner, ast.Add if _is_binary(node, ast.Mult) else ast.Mult):
            for kept, joined in ((inner.left, inner.right), (inner.right, inner.left)):
                found.append(ast.BinOp(kept, inner.op, ast.BinOp(joined, node.op, outer)))
    return found


def _offer_delays(offers: Offers, traced: Traced, statement: Any, following: list[ast.stmt]) -> None:
    """To the next statement that uses the product."""
    name, product = ast.unparse(statement.targets[0]), traced.value(statement.value)
    uses = (later for later in following if any(getattr(node, "id", None) == name for node in ast.walk(later)))
    later = next(uses, None)
    if not isinstance(later, ast.Assign) or not could_replace(traced.value(later.value), product):
        return
    for side, other in _SIDES.items():
        if could_replace(traced.value(getattr(statement.value, other)), product):
            words = {"later": quoted(later), "factor": quoted(getattr(statement.value, side))}
            choice = Choice((_INSTEAD, _AS_WELL))
            traced.offer(offers, _DELAYED, statement, side, label_of(later), parameter=choice, **words)


def _regroup(tree: ast.AST, node: ast.expr, number: int) -> None:
    replace_node(tree, node, _regroupings(node)[number])


def _delay(tree: ast.AST, statement: Any, side: str, later_label: str, is_instead: bool) -> None:
    product, factor = statement.value, ast.Name(_FACTOR, ast.Load())
    block = next(block for block in blocks_in(tree) if statement in block)
    block.insert(block.index(statement), ast.Assign([ast.Name(_FACTOR, ast.Store())], getattr(product, side)))
    setattr(product, side, ast.Constant(1) if is_instead else factor)
    later: Any = next(later for later in block if label_of(later) == later_label)
    later.value = ast.BinOp(later.value, ast.Mult(), factor)


def _make(patches: Patches, fault: Fault) -> None:
    def plan(function: Function, node: Any, more: str) -> Rewrite | None:
        if fault.kind == _REGROUPED.kind:
            fault.no_value()
            numbers = list(map(str, range(len(_regroupings(node)))))
            return Rewrite(label_of(node), _regroup, (int(more),)) if more in numbers else None
        side, _, later = more.partition(":")
        beside = [
            each for block in blocks_in(function.tree) if node in block for each in block[block.index(node) + 1 :]
        ]
        is_product = isinstance(node, ast.Assign) and _is_binary(node.value, ast.Mult) and side in _SIDES
        if not is_product or not any(isinstance(each, ast.Assign) and label_of(each) == later for each in beside):
            return None
        return Rewrite(label_of(node), _delay, (side, later, fault.choice((_INSTEAD, _AS_WELL)) == _INSTEAD))

    rewrite(patches, fault, plan)


MAKERS = {_REGROUPED.kind: _make, _DELAYED.kind: _make}
