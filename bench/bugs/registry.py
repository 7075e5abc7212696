"""What a bug declares, and the list of all bugs."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from .patcher import Patcher


@dataclass(frozen=True)
class Place:
    """Where a kernel goes wrong."""

    sites: list[str]  # module paths, relative to a text layer
    layers: list[int] | None = None  # None for every layer that has the site
    first_row: int = 0  # no row before it is wrong
    decode_only: bool = False
    experts: list[int] = field(default_factory=list)  # if given, only the rows sent to these are wrong


Patch = Callable[[Patcher], Place | None]


@dataclass(frozen=True)
class Bug:
    name: str
    kind: Literal["model", "kernel"]
    model: str  # a `model_type` to shrink, or a hub id
    link: str
    summary: str  # the patch's docstring
    held_out: bool
    patch: Patch


_BUGS: dict[str, Bug] = {}


def model_bug(model: str, link: str) -> Callable[[Callable[[Patcher], None]], Patch]:
    """Registers a mistake in a model's code, config or weights."""
    return lambda patch: _register("model", model, link, patch)


def kernel_bug(model: str, link: str) -> Callable[[Callable[[Patcher], Place]], Patch]:
    """Registers a mistake of a kernel, a cache or a shard."""
    return lambda patch: _register("kernel", model, link, patch)


def all_bugs() -> list[Bug]:
    for part in ("reported", "held_out"):
        package = importlib.import_module(f"{__package__}.{part}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    return list(_BUGS.values())


def _register(kind: Literal["model", "kernel"], model: str, link: str, patch: Patch) -> Patch:
    name = patch.__name__.replace("_", "-")
    if name in _BUGS or not patch.__doc__:
        raise ValueError(f"the bug {name} needs a name of its own and a docstring")
    summary = " ".join(patch.__doc__.split())
    _BUGS[name] = Bug(name, kind, model, link, summary, ".held_out." in patch.__module__, patch)
    return patch
