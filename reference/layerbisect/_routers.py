"""Finds the routers of a mixture of experts, and reads what they return. Imports nothing from torch."""

import re
from dataclasses import dataclass
from typing import Any

from ._arrays import as_f32, is_array, is_float
from ._layers import first_child

_ROUTER_NAMES = ("gate", "router")
_ROUTER_CLASS = re.compile(r"Router$|TopKGating$")


@dataclass(frozen=True)
class Router:
    module: Any  # scores the experts, and in most models also chooses among them
    block: Any  # the module around it, which chooses if the router doesn't
    experts: Any  # None if the block has no child of that name

    def inner_parts(self) -> list[Any]:
        """The modules inside the router, one of which may give the logits."""
        return list(self.module.modules())[1:]


def routers(layer: Any) -> list[Router]:
    """The routers of a layer. Most have one; some have another in their attention, or one for image rows."""
    found = []
    for block in layer.modules():
        experts = first_child(block, ("experts", "switch_mlp"))
        for name, child in block.named_children():
            if name in _ROUTER_NAMES and (experts is not None or _ROUTER_CLASS.search(type(child).__name__)):
                found.append(Router(child, block, experts))
    return found


def tapped_router(layer: Any) -> Router | None:
    """The router that `layer.N.router` and `layer.N.experts` describe. None where two share the rows between them."""
    found = routers(layer)
    with_experts = [router for router in found if router.experts is not None]
    return (with_experts or found)[-1] if found and len(with_experts) < 2 else None


def logits_in(output: Any, inner_output: Any) -> Any:
    """The logits among a router's output, or None. `inner_output` is what its last inner part returned."""
    floats = [each for each in _matrices(output) if is_float(each)]
    ids = ids_in(output)
    if ids is not None:  # the chosen experts' weights have the shape of the ids, and come after the logits
        floats = floats[:1] if len(floats) > 1 or (floats and floats[0].shape[-1] > ids.shape[-1]) else []
    logits = floats[-1] if floats else None
    inner = next(iter(_matrices(inner_output)), None)
    if logits is None or (inner is not None and inner.shape == logits.shape and _is_distribution(logits)):
        return inner
    return logits


def ids_in(values: Any) -> Any:
    """The chosen experts among a router's output or the experts' arguments, or None."""
    return next((each for each in _matrices(values) if "int" in str(each.dtype)), None)


def _matrices(values: Any) -> list[Any]:
    values = values if isinstance(values, tuple | list) else [values]
    return [each for each in values if is_array(each) and each.ndim > 1]


def _is_distribution(scores: Any) -> bool:
    return bool((scores >= 0).all() and (abs(as_f32(scores).sum(-1) - 1) < 0.02).all())
