"""Hypotheses about a port's bug, derived from the model's own config, code, modules, weights and inputs."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..model import Model
from .edit import Choice, Edit, Fault, Offset, Rows, Scale, Source
from .kinds import MAKERS, OFFERS
from .kinds.config import ConfigEdits
from .kinds.user import user_edit
from .offers import Offers
from .patches import Patches
from .trace import Trace
from .trials import without_failing_values

__all__ = ["Choice", "Edit", "Fault", "Offset", "Rows", "Scale", "Source", "applied", "derive", "user_edit"]


def derive(model: Model, run: Callable[[], None], is_inside: Callable[[], bool]) -> list[tuple[Edit, frozenset[int]]]:
    """Each edit that can act in a step, with the step's layers in which it can.

    `run` replays the step, and `is_inside` says whether it is now between the step's taps. The first and last replays
    are healthy. Those between try out a few edits, and may end in an exception.
    """

    def runs(fault: Fault) -> bool:
        try:
            with applied(model, [fault]):
                run()
        except Exception:  # whatever the model's code raises
            return False
        return True

    offers = Offers(Trace(model, run, is_inside))
    for offer in OFFERS:
        offer(offers)
    tried = [(without_failing_values(edit, layers, runs), layers) for edit, layers in offers.found.values()]
    run()
    return [(edit, layers) for edit, layers in tried if edit]


@contextmanager
def applied(model: Model, faults: Sequence[Fault]) -> Iterator[None]:
    """The model makes these mistakes in every forward within the block. Enter it after `Model.at`, unless in f32."""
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
        yield
