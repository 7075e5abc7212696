"""The functions of a model's source files, as syntax trees that can be rewritten and compiled again."""

import ast
import inspect
import linecache
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .edit import Source

_HELPER = "<the helper of an edit>"
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.FunctionDef, ast.ClassDef)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Call)
_VALUES = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Tuple, ast.IfExp)
_SHARED_BY_MODELS = ("transformers.vision_utils",)  # where towers work out their patches' places
_NOT_IN_A_FORWARD = ("__init__", "_init_weights", "extra_repr")


class Function:
    """One function. A statement is labelled with its line, "265", and the expressions in it "265.1", "265.2"."""

    def __init__(self, live: FunctionType, tree: ast.FunctionDef, file: "File", owner: str | None) -> None:
        self.live, self.code, self.file, self.owner = live, live.__code__, file, owner
        tree.decorator_list = []
        self.nodes: dict[str, Any] = {}
        counts: Counter[int] = Counter()
        for node in _own_nodes(tree):
            if isinstance(node, ast.stmt):
                label = str(node.lineno)
            elif isinstance(node, _OPERATIONS + _VALUES) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
                counts[node.lineno] += 1
                label = f"{node.lineno}.{counts[node.lineno]}"
            else:
                continue
            if self.nodes.setdefault(label, node) is node:
                vars(node)["label"] = label
        self.tree = tree
        self._pickled = pickle.dumps(tree)  # the quickest way to copy a tree

    def compiled(self, rewrite: Callable[[ast.FunctionDef], Any], helper: Any) -> CodeType:
        """Code that can stand in for the function's, after `rewrite` changed a copy of its tree."""
        tree = pickle.loads(self._pickled)
        rewrite(tree)
        # A closure must keep its variables, even if the rewrite dropped the only call of super().
        tree.body += [ast.Expr(ast.Name(name, ast.Load())) for name in self.code.co_freevars]
        module = ast.parse(f"class {self.owner}: pass" if self.owner else "pass")
        holder: Any = module.body[0] if self.owner else module
        holder.body = [tree]
        code = compile(ast.fix_missing_locations(module), self.code.co_filename, "exec", dont_inherit=True)
        for name in filter(None, (self.owner, tree.name)):
            code = next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)
        return code.replace(co_consts=tuple(helper if value == _HELPER else value for value in code.co_consts))

    def source(self, node: ast.stmt | ast.expr) -> Source:
        lines, first = self.file.lines, max(1, node.lineno - 3)
        around = tuple(line.rstrip() for line in lines[first - 1 : node.lineno + 3])
        return Source(self.file.name, node.lineno, lines[node.lineno - 1].strip(), (first, around))


class File:
    """A source file, with those of its functions whose live objects can be found."""

    def __init__(self, module: ModuleType) -> None:
        path = module.__file__ or ""
        self.name, self.stem, self.lines = Path(path).name, Path(path).stem, linecache.getlines(path)
        self.tree = ast.parse("".join(self.lines))
        self.comparisons = [node for node in ast.walk(self.tree) if isinstance(node, ast.Compare)]
        self.functions: list[Function] = []
        for node in self.tree.body:
            if isinstance(node, ast.FunctionDef):
                self._add(node, module, None)
            elif isinstance(node, ast.ClassDef) and isinstance(owner := vars(module).get(node.name), type):
                for method in node.body:
                    if isinstance(method, ast.FunctionDef) and method.name not in _NOT_IN_A_FORWARD:
                        self._add(method, owner, node.name)

    def _add(self, node: ast.FunctionDef, holder: Any, owner: str | None) -> None:
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        for live in _inside_decorators(vars(holder).get(node.name), depth=8):
            code = live.__code__
            if (code.co_name, code.co_firstlineno, Path(code.co_filename).name) == (node.name, first_line, self.name):
                self.functions.append(Function(live, node, self, owner))
                return


def files_of(module: Any) -> tuple[File, ...]:
    """The files that define a module's class and its bases, without torch's and most of transformers' shared code."""
    return _files_of_class(module.__class__)


@cache
def _files_of_class(kind: type) -> tuple[File, ...]:
    names = dict.fromkeys(base.__module__ for base in kind.__mro__)
    own = [name for name in names if _is_a_models_own(name)]
    imported = {getattr(value, "__module__", None) for name in own for value in _functions_in(sys.modules[name])}
    return tuple(map(_file, own + [name for name in _SHARED_BY_MODELS if name in imported]))


def _functions_in(module: ModuleType) -> list[FunctionType]:
    return [value for value in vars(module).values() if isinstance(value, FunctionType)]


def compared_words(file: File, attribute: str) -> set[str]:
    """The strings that a file compares an attribute of that name with."""
    words = set()
    for node in file.comparisons:
        if isinstance(node.left, ast.Attribute) and node.left.attr == attribute:
            words |= {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
    return {word for word in words if isinstance(word, str) and word.isidentifier()}


def helper_call(name: str, *arguments: ast.expr | str | float) -> ast.Call:
    """A call of a method of the `helper` that `Function.compiled` is given."""
    values = [value if isinstance(value, ast.expr) else ast.Constant(value) for value in arguments]
    return ast.Call(ast.Attribute(ast.Constant(_HELPER), name, ast.Load()), values, [])


def label_of(node: ast.AST) -> str:
    label: str = vars(node).get("label", "")
    return label


def blocks_in(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    """Each list of statements."""
    for node in ast.walk(tree):
        for name in ("body", "orelse"):
            if isinstance(block := getattr(node, name, None), list) and block:
                yield block


@cache
def _file(module_name: str) -> File:
    return File(sys.modules[module_name])


def _is_a_models_own(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package == "transformers":
        return module_name.startswith("transformers.models.")
    return (
        package != "torch" and package not in sys.stdlib_module_names and hasattr(sys.modules[module_name], "__file__")
    )


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a function's body, outer ones first, without those that run in a scope of their own."""
    for child in node.body if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node):
        if not isinstance(child, (*_OWN_SCOPES, ast.JoinedStr, ast.pattern)):
            yield child
            yield from _own_nodes(child)


def _inside_decorators(value: Any, depth: int) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        yield value
    if depth == 0 or isinstance(value, ModuleType):
        return
    inner = [inspect.getattr_static(value, "__wrapped__", None)]
    if isinstance(value, staticmethod | classmethod):
        inner = [value.__func__]
    elif isinstance(value, FunctionType):
        inner += inspect.getclosurevars(value).nonlocals.values() if value.__closure__ and not inner[0] else []
    else:  # a kernel's decorator turns a function into a module
        inner.append(inspect.getattr_static(value, "forward", None))
    for candidate in filter(callable, inner):
        yield from _inside_decorators(candidate, depth - 1)
