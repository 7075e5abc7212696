"""Shows an MLX module tree as a torch one, so that one search finds the taps in both."""

from collections.abc import Iterator, Mapping
from typing import Any

from ._arrays import is_array, is_mlx


class Node:
    """One of MLX's modules. It is a dict of its weights, its modules, and lists of those."""

    def __init__(self, module: Any, parts: Mapping[str, Any] | None = None) -> None:
        self.module = module
        parts = module if parts is None else parts
        self._weights = [part for part in parts.values() if is_array(part)]
        self._children = {name: node for name, part in parts.items() if (node := _node_of(part)) is not None}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._children[name] if name in self._children else getattr(self.module, name)

    def named_children(self) -> Iterator[tuple[str, "Node"]]:
        return iter(self._children.items())

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, "Node"]]:
        yield prefix, self
        for name, child in self._children.items():
            yield from child.named_modules(f"{prefix}.{name}" if prefix else name)

    def modules(self) -> Iterator["Node"]:
        return (node for _, node in self.named_modules())

    def parameters(self) -> Iterator[Any]:
        return (weight for node in self.modules() for weight in node._weights)


class _List(Node):
    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._children.values())


def _node_of(part: Any) -> Node | None:
    if isinstance(part, Mapping) and is_mlx(part):
        return Node(part)
    if isinstance(part, list | Mapping):
        items = part.items() if isinstance(part, Mapping) else enumerate(part)
        return _List(part, {str(key): item for key, item in items}) or None
    return None


def quantised_precision(model: Node) -> str | None:
    """That of the coarsest quantised module, or None if there is none."""
    bits = [node.bits for node in model.modules() if hasattr(node, "scales") and hasattr(node, "bits")]
    return None if not bits else "q8" if min(bits) == 8 else "q4"
