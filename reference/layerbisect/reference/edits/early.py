"""The code that runs before a stack's layers, and makes what they are given beside their rows.

It makes rope tables, ALiBi's slopes, the order of a tower's windows and per-layer inputs. None of those is a tap, so a
mistake there shows only in the layers' steps.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..model import Model
from .edit import Stack
from .places import places_of
from .rehearsal import stages_of
from .trace import Trace


def early_trace(model: Model, stack: Stack, run: Callable[[], None]) -> Trace:
    places, is_early = places_of(model), True

    def mark(is_before_layers: bool) -> None:
        nonlocal is_early
        is_early = is_before_layers

    with ExitStack() as hooks:
        hooks.enter_context(model.module.register_forward_pre_hook(lambda *_: mark(True)))
        hooks.enter_context(places.stacks[stack][0].register_forward_pre_hook(lambda *_: mark(False)))
        return Trace(model, run, lambda: is_early, _modules(model, stack))


def _modules(model: Model, stack: Stack) -> set[Any]:
    """Without those whose work a tap shows, such as the embeddings."""
    places, holder = places_of(model), model.decoder if stack == "text" else stages_of(model)[stack].holder
    own = {module for module in holder.modules() if places.of[module].stack is None}
    if stack == "tower":
        return {module for module in own if module is holder or not module.state_dict()}
    return own - {model.language.get_input_embeddings()} | {places.parent.get(holder)}
