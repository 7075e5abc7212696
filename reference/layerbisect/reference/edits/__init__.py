"""Hypotheses about a port's bug, derived from the model's own config, code, modules, weights and inputs."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ..calls import CACHE_NAMES
from ..model import Model
from .early import early_trace
from .edit import Choice, Edit, Fault, Fitted, Offset, Rows, Scale, Source, Stack
from .kinds import EARLY_OFFERS, MAKERS, OFFERS
from .kinds.config import ConfigEdits
from .kinds.user import user_edit
from .offers import Offers
from .patches import Patches
from .trace import Trace

__all__ = [
    "IN_PROMPT",
    "Choice",
    "Edit",
    "Fault",
    "Fitted",
    "Offset",
    "Rows",
    "Scale",
    "Source",
    "applied",
    "derive",
    "derive_early",
    "user_edit",
]

_Found = tuple[Edit, frozenset[int]]
# Before the key of any other edit, each confines it to one phase.
_IN_DECODING, IN_PROMPT = "decode", "prompt"


def derive(model: Model, run: Callable[[], None], is_inside: Callable[[], bool], is_decoding: bool) -> list[_Found]:
    """Each edit that can act in a step, with the step's layers in which it can. Some make the model's code fail.

    `run` replays the healthy step, and `is_inside` says whether it is now between the step's taps.
    """
    offers = Offers(Trace(model, run, is_inside), is_decoding)
    for offer in OFFERS:
        offer(offers)
    found = list(offers.found.values())
    return _for_decoding(found) if is_decoding else found


def derive_early(model: Model, stack: Stack, run: Callable[[], None], is_decoding: bool) -> list[_Found]:
    """The edits of the code before a stack's layers, which are the same for each step that runs one of those."""
    offers = Offers(early_trace(model, stack, run), is_decoding)
    with offers.rare():
        for offer in EARLY_OFFERS:
            offer(offers)
    found = list(offers.found.values())
    return _for_decoding(found) if is_decoding else found


def _for_decoding(found: list[_Found]) -> list[_Found]:
    # Decode steps are searched after a healthy prompt. A window or a wrap can spare that without being told to.
    is_of_decoding = {edit: edit.kind.startswith(f"{_IN_DECODING}-") for edit, _ in found}
    own = [(edit, layers) for edit, layers in found if is_of_decoding[edit] or isinstance(edit.parameter, Rows)]
    others = [(edit, layers) for edit, layers in found if not is_of_decoding[edit] and edit.parameter != Fitted()]
    return own + [(_only_in_decoding(edit), layers) for edit, layers in others]


def _only_in_decoding(edit: Edit) -> Edit:
    what, fix = f"{edit.what}, in decode steps only", f"{edit.fix} The prompt's code has it right."
    return replace(edit, key=f"{_IN_DECODING}:{edit.key}", what=what, fix=fix, plainness=edit.plainness + 1)


@contextmanager
def applied(model: Model, faults: Sequence[Fault]) -> Iterator[None]:
    """The model makes these mistakes in every forward within the block. Enter it after `Model.at`, unless in f32."""
    early, late = (
        [replace(fault, key=fault.target) for fault in faults if fault.kind == phase]
        for phase in (IN_PROMPT, _IN_DECODING)
    )
    faults = [fault for fault in faults if fault.kind not in (IN_PROMPT, _IN_DECODING)]
    for fault in faults:
        if fault.kind not in MAKERS:
            like = difflib.get_close_matches(fault.kind, MAKERS, n=1)
            raise fault.error("is no known kind of fault; " + (f"did you mean {like[0]}?" if like else "see the docs"))
    with Patches(model) as patches:
        # Edits of the config come first, since they may replace a module that another fault then edits.
        for fault in faults:
            if fault.kind.startswith(("user", "config")):
                MAKERS[fault.kind](patches, fault)
        patches.part(ConfigEdits).make()
        for fault in faults:
            if not fault.kind.startswith(("user", "config")):
                MAKERS[fault.kind](patches, fault)
        if early or late:
            with applied(model, early), applied(model, late):  # one that names nothing is refused now
                pass
            patches.wrap(model.language, partial(_by_phase, model, early, late))
        yield


def _by_phase(model: Model, early: list[Fault], late: list[Fault], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_given_a_cache = any(kwargs.get(name) is not None for name in CACHE_NAMES)
    with applied(model, late if is_given_a_cache else early):
        return forward(*args, **kwargs)
