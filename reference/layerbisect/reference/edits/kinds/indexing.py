"""Operations that only move values: axes, slices, joins and repeats, and the literal options of a call."""

import ast
import itertools
import re
from collections import defaultdict
from typing import Any

from ..code import Function, helper_call, label_of
from ..edit import Choice, Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..rewrites import Rewrite, Traced, called, replace_node, rewrite, traced_functions
from ..trace import Seen, is_float

_RANK, _FIX = Plainness.LINE + 8, "In {site}, compute {code}."
_RESHAPED = Wording("axes-reshaped", _RANK, "only reshapes where {site} moves axes: {code}", _FIX)
_AXES = Wording("axes-reordered", _RANK + 1, "lays out the axes of {code} in the order {value}, in {site}", _FIX)
_OTHER_END = Wording("slice-mirrored", _RANK, "takes {code} from the other end, in {site}", _FIX)
_JOINED = Wording("parts-reversed", _RANK, "joins the parts of {code} in reverse order, in {site}", _FIX)
_TILED = Wording("repeat-tiled", _RANK, "repeats the whole list, not each item, for {code} in {site}", _FIX)
_OPTION = Wording("other-option", _RANK, "uses {value} for `{name}` in {code}, in {site}", _FIX)

_MOVES_AXES = ("permute", "transpose", "movedim", "swapaxes")
_IDLE_OPTIONS = re.compile(r"keepdim|inplace|sorted|training|copy|non_blocking|as_tuple|^(use|return|output)_")
_RESIZES = ("bilinear", "bicubic", "nearest")


def offer(offers: Offers) -> None:
    for traced in traced_functions(offers.trace):
        for label, value in traced.values.items():
            node = traced.function.nodes[label]
            if isinstance(value, Seen) and isinstance(node, ast.Call):
                with offers.rare(not value.is_float):  # indices, such as the coordinates of patches
                    _offer_call(offers, traced, node)
            elif is_float(value) and _is_slice(node) and getattr(traced.value(node.value), "shape", 0) != value.shape:
                traced.offer(offers, _OTHER_END, node)
        _offer_twins(offers, traced)


def _offer_twins(offers: Offers, traced: Traced) -> None:
    """Tensors that are multiplied together are moved alike, so a mistake in just one of them explains nothing."""
    alike = defaultdict(list)
    for label, value in traced.values.items():
        node = traced.function.nodes[label]
        if is_float(value) and isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            alike[called(node), value.shape, *map(ast.dump, node.args)].append(node)
    for (name, *_), nodes in alike.items():
        if len(nodes) > 1 and name in (*_MOVES_AXES, "repeat_interleave"):
            with offers.rare():
                traced.offer_together(offers, _RESHAPED if name in _MOVES_AXES else _TILED, nodes)


def _offer_call(offers: Offers, traced: Traced, node: ast.Call) -> None:
    name, shape = called(node), traced.value(node).shape
    is_method = isinstance(node.func, ast.Attribute) and isinstance(traced.value(node.func.value), Seen)
    if is_method and name in _MOVES_AXES:
        traced.offer(offers, _RESHAPED, node)
    if name == "permute" and (orders := _other_orders(shape)):
        traced.offer(offers, _AXES, node, parameter=Choice(orders))
    if is_method and name == "repeat_interleave":
        traced.offer(offers, _TILED, node)
    if _is_join(node):
        traced.offer(offers, _JOINED, node)
    for keyword in node.keywords:
        if others := _other_options(node, keyword):
            traced.offer(offers, _OPTION, node, str(keyword.arg), parameter=Choice(tuple(others)), name=keyword.arg)


def _other_orders(shape: tuple[int, ...]) -> tuple[str, ...]:
    """With two axes exchanged, or one moved. Axes of one item make no difference."""
    orders = []
    for first, second in itertools.permutations([axis for axis, size in enumerate(shape[:10]) if size > 1], 2):
        exchanged, moved = list(range(len(shape))), list(range(len(shape)))
        exchanged[first], exchanged[second] = second, first
        moved.insert(second, moved.pop(first))
        orders += [exchanged, moved]
    return tuple(dict.fromkeys("".join(map(str, order)) for order in orders))


def _other_options(node: ast.Call, keyword: ast.keyword) -> dict[str, Any]:
    """Other values for a keyword that is given a literal, by their words."""
    value = getattr(keyword.value, "value", None) if isinstance(keyword.value, ast.Constant) else None
    if keyword.arg is None or _IDLE_OPTIONS.search(keyword.arg):
        return {}
    if isinstance(value, bool):
        return {str(not value): not value}
    if keyword.arg == "dim" and called(node) in ("softmax", "normalize"):
        return {"-2": -2}
    return {word: word for word in _RESIZES if value in _RESIZES and word != value}


def _is_slice(node: Any) -> bool:
    if not isinstance(node, ast.Subscript):
        return False
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    has_bounds = any(isinstance(part, ast.Slice) and (part.lower or part.upper or part.step) for part in parts)
    return has_bounds and all(isinstance(part, ast.Slice | ast.Constant) for part in parts)


def _is_join(node: ast.Call) -> bool:
    parts = node.args[0] if node.args else None
    return called(node) in ("cat", "concat", "stack") and isinstance(parts, ast.List | ast.Tuple)


def _through_helper(_: ast.AST, node: Any, helper: str) -> None:
    """`x.method(arguments)` becomes `helper(x, "method", arguments)`."""
    node.args[:0] = [node.func.value, ast.Constant(node.func.attr)]
    node.func = helper_call(helper).func


def _reorder(tree: ast.AST, node: ast.expr, order: str) -> None:
    replace_node(tree, node, helper_call("with_axes_in_order", node, order))


def _mirror(tree: ast.AST, node: ast.Subscript) -> None:
    node.value = helper_call("mirrored", node.value)
    replace_node(tree, node, helper_call("mirrored", node))


def _reverse(_: ast.AST, node: Any) -> None:
    node.args[0].elts.reverse()


def _set_option(_: ast.AST, node: ast.Call, name: str, value: Any) -> None:
    options = {name: value} | ({"align_corners": None, "antialias": False} if value == "nearest" else {})
    for keyword in node.keywords:
        if keyword.arg in options:
            keyword.value = ast.Constant(options[keyword.arg])


def _make(patches: Patches, fault: Fault) -> None:
    def plan(function: Function, node: Any, more: str) -> Rewrite | None:
        label = label_of(node)
        if fault.kind == _OTHER_END.kind:
            return Rewrite(label, _mirror) if _is_slice(node) else None
        if not isinstance(node, ast.Call):
            return None
        if fault.kind == _OPTION.kind:
            others = next((_other_options(node, keyword) for keyword in node.keywords if keyword.arg == more), {})
            return Rewrite(label, _set_option, (more, others[fault.choice(tuple(others))])) if others else None
        if fault.kind == _AXES.kind:
            if sorted(fault.value or "-") != sorted(map(str, range(len(fault.value or "")))):
                raise fault.error("wants the axes in a new order, such as 0213")
            return Rewrite(label, _reorder, (fault.value,))
        if fault.kind == _JOINED.kind:
            return Rewrite(label, _reverse) if _is_join(node) else None
        helper, methods = (
            ("reshaped", _MOVES_AXES) if fault.kind == _RESHAPED.kind else ("tiled", ["repeat_interleave"])
        )
        is_suited = isinstance(node.func, ast.Attribute) and called(node) in methods
        return Rewrite(label, _through_helper, (helper,)) if is_suited else None

    if fault.kind not in (_AXES.kind, _OPTION.kind):
        fault.no_value()
    rewrite(patches, fault, plan)


MAKERS = {wording.kind: _make for wording in (_RESHAPED, _AXES, _OTHER_END, _JOINED, _TILED, _OPTION)}
