"""The kinds of edit. Each file has `offer`, which proposes edits for a traced step, and `MAKERS`, which make them."""

from collections.abc import Callable

from ..edit import Fault
from ..patches import Patches
from . import (
    additions,
    attention,
    brackets,
    caches,
    chunks,
    config,
    experts,
    expressions,
    frequencies,
    image_rows,
    indexing,
    inputs,
    kernels,
    layouts,
    lines,
    lost_experts,
    masks,
    mix_ups,
    modules,
    norms,
    positions,
    rotations,
    shards,
    towers,
    user,
    weights,
    wiring,
)

_DERIVED = (
    config,
    lines,
    expressions,
    rotations,
    indexing,
    brackets,
    masks,
    attention,
    inputs,
    positions,
    frequencies,
    towers,
    caches,
    chunks,
    image_rows,
    lost_experts,
    experts,
    modules,
    norms,
    wiring,
    additions,
    weights,
    mix_ups,
    layouts,
    shards,
    kernels,
)
OFFERS = [part.offer for part in _DERIVED]
EARLY_OFFERS = [part.offer for part in (lines, expressions, indexing, modules, weights)]
MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    kind: make for part in (user, *_DERIVED) for kind, make in part.MAKERS.items()
}
