"""The kinds of edit. Each file has `offer`, which proposes edits for a traced step, and `MAKERS`, which make them."""

from collections.abc import Callable

from ..edit import Fault
from ..patches import Patches
from . import (
    attention,
    caches,
    chunks,
    config,
    experts,
    expressions,
    indexing,
    inputs,
    kernels,
    layouts,
    lines,
    modules,
    norms,
    positions,
    shards,
    user,
    weights,
)

_DERIVED = (
    config,
    lines,
    expressions,
    indexing,
    attention,
    inputs,
    positions,
    caches,
    chunks,
    experts,
    modules,
    norms,
    weights,
    layouts,
    shards,
    kernels,
)
OFFERS = [part.offer for part in _DERIVED]
MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    kind: make for part in (user, *_DERIVED) for kind, make in part.MAKERS.items()
}
