"""The kinds of edit. Each file has `offer`, which proposes edits for a traced step, and `MAKERS`, which make them."""

from collections.abc import Callable

from ..edit import Fault
from ..patches import Patches
from . import (
    additions,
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
    mix_ups,
    modules,
    norms,
    positions,
    shards,
    towers,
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
    towers,
    caches,
    chunks,
    experts,
    modules,
    norms,
    additions,
    weights,
    mix_ups,
    layouts,
    shards,
    kernels,
)
OFFERS = [part.offer for part in _DERIVED]
MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    kind: make for part in (user, *_DERIVED) for kind, make in part.MAKERS.items()
}
