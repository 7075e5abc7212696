"""The kinds of edit. Each file has `offer`, which proposes edits for a traced step, and `MAKERS`, which make them."""

from collections.abc import Callable

from ..edit import Fault
from ..patches import Patches
from . import attention, chunks, config, experts, expressions, inputs, layouts, lines, modules, user, weights

_DERIVED = (config, lines, expressions, attention, inputs, chunks, experts, modules, weights, layouts)
OFFERS = [part.offer for part in _DERIVED]
MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    kind: make for part in (user, *_DERIVED) for kind, make in part.MAKERS.items()
}
