"""The edits of a model as hypotheses for the search, and the search's candidates as edits."""

from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path

from ..edits import (
    IN_PROMPT,
    Choice,
    Edit,
    Fault,
    Fitted,
    Offset,
    Rows,
    Scale,
    applied,
    derive,
    derive_early,
    user_edit,
)
from ..edits.edit import Stack
from ..edits.places import places_of
from ..model import Model
from .channel import Message
from .frequencies import with_fitted_frequencies
from .run import Mistakes
from .steps import Step


class Hypotheses:
    def __init__(self, model: Model, users: list[Path]) -> None:
        self._model = model
        self._edits: dict[str, Edit] = {}
        self._early: dict[tuple[Stack, bool], list[tuple[Edit, frozenset[int]]]] = {}
        # The same text must give the same object, by which a step remembers its last exact run.
        self.mistakes = lru_cache(1024)(self._mistakes)
        self.users = [self._offer(user_edit(path), frozenset()) for path in users]
        for offer in self.users:
            with applied(model, [Fault(offer["key"])]):  # one that can't be made is the user's to mend, now
                pass

    def of(self, step: Step) -> list[Message]:
        """Plainest first."""
        found = derive(self._model, step.rehearse, lambda: step.stage.is_inside, step.plan.decode)
        if stack := self._stack_of(step):
            if (stack, step.plan.decode) not in self._early:
                self._early[stack, step.plan.decode] = derive_early(self._model, stack, step.rehearse, step.plan.decode)
            own = {edit.key for edit, _ in found}
            found += [each for each in self._early[stack, step.plan.decode] if each[0].key not in own]
        return [*self.users, *(self._offer(*each) for each in sorted(found, key=lambda each: each[0].plainness))]

    def fitted(self, key: str, step: Step, mistakes: Mistakes, wrong_rows: list[int]) -> Message:
        """An edit whose parameter is `Fitted`, with the values that fit these rows best as its one choice."""
        return _described(with_fitted_frequencies(self._edits[key], step, mistakes, wrong_rows))

    def _stack_of(self, step: Step) -> Stack | None:
        places = places_of(self._model)
        return next(filter(None, (places.of[module].stack for module in step.modules())), None)

    def _offer(self, edit: Edit, layers: frozenset[int]) -> Message:
        """Each is described once: after that, its key and layers will do."""
        message: Message = {"key": edit.key, "layers": sorted(layers) if edit.stack else None}
        if edit.key not in self._edits:
            self._edits[edit.key] = edit
            message["described"] = _described(edit)
        return message

    def _mistakes(self, texts: tuple[str, ...]) -> Mistakes:
        faults = list(map(Fault.parse, texts))
        if not faults:
            return Mistakes()
        edits = {fault: self._edits[fault.key.removeprefix(f"{IN_PROMPT}:")] for fault in faults}
        before_text = tuple(fault for fault, edit in edits.items() if edit.stack != "text")
        need_all_rows = any(edit.needs_all_rows for edit in edits.values())
        return Mistakes(partial(applied, self._model, faults), before_text, need_all_rows)


def _described(edit: Edit) -> Message:
    parameter: Message | str
    match edit.parameter:
        case Choice(names):
            parameter = {"choice": names}
        case Scale():
            parameter = {"scale": asdict(edit.parameter)}
        case Rows():
            parameter = {"rows": asdict(edit.parameter)}
        case Offset():
            parameter = "offset"
        case Fitted():
            parameter = "fitted"
        case None:
            parameter = "none"
    return asdict(edit) | {"parameter": parameter}
