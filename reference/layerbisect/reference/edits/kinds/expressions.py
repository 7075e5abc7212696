"""Operations within a line of the model's source: skipped, or done with another constant, function or operand."""

import ast
import math
import re
from dataclasses import replace
from typing import Any

from torch import nn

from ..code import Function, helper_call, label_of
from ..edit import Choice, Fault, Plainness, Scale, scale_around
from ..helpers import FUNCTIONS
from ..offers import Offers, Wording
from ..patches import Patches
from ..rewrites import Rewrite, Traced, called, quoted, replace_node, rewrite, traced_functions
from ..trace import Seen, could_replace, is_float

_SKIP = Wording(
    "skip-operation", Plainness.LINE + 2, "takes {kept} for {code} in {site}", "In {site}, compute all of {code}."
)
_CONSTANT = Wording(
    "constant",
    Plainness.CONSTANT + 2,
    "uses {value} for {code} in {site}, where the model has {healthy}",
    "In {site}, use {healthy} for {code}.",
)
_TERM = Wording(
    "term-scaled",
    Plainness.CONSTANT + 6,
    "multiplies {code} by {value} in {whole}, in {site}",
    "In {site}, compute {whole} with no further factor.",
)
_FUNCTION = Wording(
    "other-function", Plainness.LINE + 6, "uses {value} for {code} in {site}", "In {site}, compute {code}."
)
_OPERATION = Wording(
    "other-operation",
    Plainness.LINE + 7,
    "computes {code} with {value} for its operation, in {site}",
    "In {site}, compute {code}.",
    is_rare=True,
)
_OPERAND = Wording(
    "other-operand",
    Plainness.MODULE + 8,
    "uses `{other}` for {code} in {whole}, in {site}",
    "In {site}, compute {whole} from {code}.",
)
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)
_OPERATORS: dict[str, type[ast.operator]] = {"plus": ast.Add, "minus": ast.Sub, "times": ast.Mult, "over": ast.Div}
_REDUCTIONS = ("sum", "mean", "amax")
# The limits of a clamp that the model leaves open, and a port may not.
_IDLE_BOUNDS = {0.0: Scale(None, (1e-3,), (1e-6, 10.0)), math.inf: Scale(None, (0.1, 100.0), (1e-3, 1e4))}
_KEEP_VALUES = re.compile(r"to|float|type|type_as|contiguous|clone|dropout|view|reshape|\w+_like|new_\w+")
_GATES = ("sigmoid", "softmax", "softplus", "exp", "tanh", "silu", "relu")
ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2", "sigmoid", "tanh")


def offer(offers: Offers) -> None:
    for traced in traced_functions(offers.trace):
        for label, value in traced.values.items():
            node = traced.function.nodes[label]
            if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call):
                if is_float(value):
                    _offer_operation(offers, traced, node)
                elif isinstance(node, ast.Call) and isinstance(value, Seen):
                    _offer_indices(offers, traced, node)
                _offer_other_operands(offers, traced, node)
            elif isinstance(node, ast.AugAssign) and is_float(value.get(ast.unparse(node.target))):
                _offer_constant(offers, traced, node.value)


def _offer_operation(offers: Offers, traced: Traced, node: ast.BinOp | ast.UnaryOp | ast.Call) -> None:
    result, operands = traced.value(node), _operands(node)
    if isinstance(node, ast.BinOp) and not isinstance(node.op, _ARITHMETIC):
        return
    if isinstance(node, ast.Call):
        # A module's own edits say it better.
        if _KEEP_VALUES.fullmatch(called(node)) or _is_module(offers, traced.value(node.func)):
            return
        tensors = [name for name, operand in operands.items() if isinstance(traced.value(operand), Seen)]
        if tensors and ast.unparse(node.func).startswith("ACT2FN["):
            traced.offer(offers, _FUNCTION, node, tensors[0], parameter=Choice(ACTIVATIONS))
        elif tensors and called(node) in {*_GATES, "gelu"}:
            others = [name for name in (ACTIVATIONS if "lu" in called(node) else _GATES) if name != called(node)]
            traced.offer(offers, _FUNCTION, node, tensors[0], parameter=Choice(tuple(others)))
    if operations := _other_operations(node):
        traced.offer(offers, _OPERATION, node, parameter=Choice(operations))
    for name, operand in operands.items():
        value = traced.value(operand)
        if could_replace(value, result) and not _is_whole_line(traced, node, operand):
            traced.offer(offers, _SKIP, node, name, kept=quoted(operand))
        if isinstance(node, ast.BinOp) or isinstance(value, float):
            _offer_constant(offers, traced, operand)
    is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
    if is_sum and all(could_replace(traced.value(operand), result) for operand in operands.values()):
        for operand in operands.values():
            traced.offer(offers, _TERM, operand, parameter=scale_around(1.0), whole=quoted(node))


def _is_module(offers: Offers, value: Any) -> bool:
    return isinstance(value, nn.Module) and value in offers.places.of


def _offer_indices(offers: Offers, traced: Traced, node: ast.Call) -> None:
    """An operation on indices can be left out too, as when a permutation is never inverted."""
    result = traced.value(node)
    for name, operand in _operands(node).items():
        value = traced.value(operand)
        if isinstance(value, Seen) and not value.is_float and value.shape == result.shape and value != result:
            traced.offer(offers, _SKIP, node, name, kept=quoted(operand))


def _other_operations(node: ast.AST) -> tuple[str, ...]:
    """The other operators for an operator, and the other reductions for a reduction."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS.values():
        return tuple(name for name, operator in _OPERATORS.items() if type(node.op) is not operator)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _REDUCTIONS:
        return tuple(name for name in _REDUCTIONS if name != node.func.attr)
    return ()


def _offer_constant(offers: Offers, traced: Traced, node: ast.expr) -> None:
    """Offers to fit an expression, if it is a number that no edit of an attribute reaches."""
    value = traced.value(node)
    is_attribute = isinstance(node, ast.Attribute) and type(vars(traced.module).get(node.attr)) is float
    if type(value) in (int, float) and 0 < abs(value) < 1e30 and not is_attribute:
        traced.offer(offers, _CONSTANT, node, parameter=scale_around(value), healthy=f"{value:.6g}")
    elif type(value) is float and value in _IDLE_BOUNDS:
        wording = replace(_CONSTANT, is_rare=True)
        traced.offer(offers, wording, node, parameter=_IDLE_BOUNDS[value], healthy=f"{value:.6g}")


def _is_whole_line(traced: Traced, node: ast.expr, operand: ast.expr) -> bool:
    """Whether skipping the operation is the same as skipping its line."""
    statement = traced.function.nodes.get(str(node.lineno))
    if not isinstance(statement, ast.Assign) or statement.value is not node:
        return False
    return ast.unparse(statement.targets[0]) == ast.unparse(operand)


def _offer_other_operands(offers: Offers, traced: Traced, node: ast.BinOp | ast.UnaryOp | ast.Call) -> None:
    result = traced.value(node)
    if not is_float(result[0] if isinstance(result, tuple) and result else result):
        return
    if isinstance(node, ast.Call) and _KEEP_VALUES.fullmatch(called(node)):
        return
    lines = [int(label) for label in traced.values if label.isdigit() and int(label) <= node.lineno]
    variables = traced.values[str(max(lines))] if lines else {}
    for operand in _operands(node).values():
        if isinstance(operand, ast.Name):
            others = {value: name for name, value in variables.items() if could_replace(value, traced.value(operand))}
            for other in sorted(set(others.values()) - set(map(ast.unparse, _operands(node).values()))):
                traced.offer(offers, _OPERAND, operand, other, other=other, whole=quoted(node))


def _operands(node: ast.AST) -> dict[str, ast.expr]:
    """The operands by the names that keys give them."""
    if isinstance(node, ast.BinOp):
        return {"left": node.left, "right": node.right}
    if isinstance(node, ast.UnaryOp):
        return {"operand": node.operand}
    if not isinstance(node, ast.Call):
        return {}
    receiver = {"self": node.func.value} if isinstance(node.func, ast.Attribute) else {}
    positional = {str(index): value for index, value in enumerate(node.args) if not isinstance(value, ast.Starred)}
    return receiver | positional | {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}


def _keep(tree: ast.AST, node: ast.expr, operand: str) -> None:
    replace_node(tree, node, _operands(node)[operand])


def _call_function(tree: ast.AST, node: ast.expr, operand: str, name: str) -> None:
    replace_node(tree, node, helper_call("function", name, _operands(node)[operand]))


def _set_operation(_: ast.AST, node: Any, name: str) -> None:
    if name in _OPERATORS:
        node.op = _OPERATORS[name]()
    else:
        node.func.attr = name


def _set_constant(tree: ast.AST, node: ast.expr, value: float) -> None:
    replace_node(tree, node, ast.Constant(value))


def _scale(tree: ast.AST, node: ast.expr, factor: float) -> None:
    replace_node(tree, node, ast.BinOp(node, ast.Mult(), ast.Constant(factor)))


def _rename(_: ast.AST, node: ast.Name, other: str) -> None:
    node.id = other


def _make(patches: Patches, fault: Fault) -> None:
    def plan(function: Function, node: Any, more: str) -> Rewrite | None:
        label = label_of(node)
        if fault.kind == _FUNCTION.kind and more in _operands(node):
            return Rewrite(label, _call_function, (more, fault.choice(tuple(FUNCTIONS))))
        if fault.kind in (_CONSTANT.kind, _TERM.kind) and isinstance(node, ast.expr) and not more:
            return Rewrite(label, _scale if fault.kind == _TERM.kind else _set_constant, (fault.number(),))
        if fault.kind == _OPERATION.kind and _other_operations(node) and not more:
            return Rewrite(label, _set_operation, (fault.choice(_other_operations(node)),))
        if fault.kind == _SKIP.kind and more in _operands(node):
            return Rewrite(label, _keep, (more,))
        if fault.kind == _OPERAND.kind and isinstance(node, ast.Name) and more in function.code.co_varnames:
            return Rewrite(label, _rename, (more,))
        return None

    if fault.kind in (_SKIP.kind, _OPERAND.kind):
        fault.no_value()
    rewrite(patches, fault, plan)


MAKERS = {wording.kind: _make for wording in (_SKIP, _CONSTANT, _TERM, _FUNCTION, _OPERATION, _OPERAND)}
