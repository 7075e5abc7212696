"""Collects the edits that the kinds propose for a step, and merges those of different layers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, get_args

from .edit import Edit, Parameter, Scale, Source, Stack
from .places import is_norm
from .trace import Side, Trace


@dataclass(frozen=True)
class Wording:
    """One kind of edit. `what` and `fix` may hold {site}, {value} and fields of the kind's own."""

    kind: str
    plainness: int
    what: str
    fix: str
    is_rare: bool = False
    needs_all_rows: bool = False


class Offers:
    def __init__(self, trace: Trace, is_decoding: bool) -> None:
        self.trace, self.places, self.is_decoding = trace, trace.places, is_decoding
        self.found: dict[str, tuple[Edit, frozenset[int]]] = {}
        self._are_rare = False

    @contextmanager
    def rare(self, are_rare: bool = True) -> Iterator[None]:
        """Marks all edits that are offered within the block."""
        before, self._are_rare = self._are_rare, self._are_rare or are_rare
        yield
        self._are_rare = before

    def add(
        self,
        wording: Wording,
        module: Any,
        detail: str = "",
        parameter: Parameter = None,
        source: Source | None = None,
        with_like: bool | None = None,
        **fields: str,
    ) -> None:
        """Offers the edit `KIND:MODULE` + `detail`. By default a norm is also edited with its like."""
        place = self.places.of[module]
        site = f"`{place.path}`" if place.path else "the layer" if place.stack else "the model's forward"
        targets = {place.name: (site, place.path or None)}
        groups = [[module]]
        source = source or self.trace.call_sites.get(module)
        for name, described in self.places.groups(module).items():
            members = self.places.in_layer(name, place.layer)
            is_wanted = is_norm(module) or ".all." in f"{name}." if with_like is None else with_like
            if is_wanted and members not in groups:
                groups.append(members)
                targets[name] = (described, self._common_path(members))
        # A port's two blocks often share their wiring, and then one of the mistakes alone may explain nothing.
        pairs = [] if with_like is False else [pair for pair in self._norm_pairs(module) if pair not in groups]
        rare = {self.names(pair): (self.listed(pair), None) for pair in pairs}
        for name, (described, path) in (targets | rare).items():
            edit = worded(wording, name + detail, parameter, place.stack, site=described, **fields)
            edit = replace(edit, is_rare=edit.is_rare or name in rare)
            # Where a group and one of its members compute the same function, the member says more.
            edit = replace(edit, site=path, source=source, plainness=edit.plainness + (name != place.name))
            self.add_edit(edit, place.layers)

    def add_edit(self, edit: Edit, layers: frozenset[int]) -> None:
        edit = replace(edit, is_rare=edit.is_rare or self._are_rare)
        first, earlier = self.found.get(edit.key, (edit, layers))
        if isinstance(first.parameter, Scale) and first.parameter != edit.parameter:
            first = replace(first, parameter=replace(first.parameter, healthy=None))
        self.found[edit.key] = (first, earlier | layers)

    def names(self, modules: Iterable[Any]) -> str:
        """Several modules as one target."""
        return "+".join(self.places.of[module].name for module in modules)

    def listed(self, modules: Iterable[Any]) -> str:
        return " and ".join(f"`{self.places.of[module].path}`" for module in modules)

    def _norm_pairs(self, module: Any) -> list[list[Any]]:
        """A norm with those that stand on the same side of its layer's other blocks."""
        if not is_norm(module) or (layer := self.places.layer_of(module)) is None:
            return []
        sides = [list(self.trace.norms_beside_blocks(layer, side)) for side in get_args(Side)]
        return [norms for norms in sides if module in norms]

    def _common_path(self, modules: list[Any]) -> str | None:
        parents = {self.places.parent[module] for module in modules}
        return (self.places.of[parents.pop()].path or None) if len(parents) == 1 else None


def worded(wording: Wording, target: str, parameter: Parameter, stack: Stack | None, **fields: str) -> Edit:
    what, fix = (text.format(value="{value}", **fields) for text in (wording.what, wording.fix))
    key, plainness = f"{wording.kind}:{target}", int(wording.plainness)
    return Edit(
        key, wording.kind, parameter, stack, what, fix, None, None, plainness, wording.is_rare, wording.needs_all_rows
    )
