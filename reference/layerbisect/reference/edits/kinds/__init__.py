"""The kinds of edit. Each file has `offer`, which proposes edits for a traced step, and `MAKERS`, which make them."""

from collections.abc import Callable

from ..edit import Fault
from ..patches import Patches
from . import attention, config, experts, expressions, inputs, layouts, lines, modules, user, weights

OFFERS = [part.offer for part in (config, lines, expressions, attention, inputs, experts, modules, weights, layouts)]
MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    kind: make
    for part in (user, config, lines, expressions, attention, inputs, experts, modules, weights, layouts)
    for kind, make in part.MAKERS.items()
}
