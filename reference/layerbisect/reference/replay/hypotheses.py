"""The edits of a model as hypotheses for the search, and the search's candidates as edits."""

from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path

from ..edits import Choice, Edit, Fault, Offset, Rows, Scale, applied, derive, user_edit
from ..model import Model
from .channel import Message
from .run import Mistakes
from .steps import Step


class Hypotheses:
    def __init__(self, model: Model, users: list[Path]) -> None:
        self._model = model
        self._edits: dict[str, Edit] = {}
        self._tried: dict[tuple[str, bool], dict[Fault, bool]] = {}
        # The same text must give the same object, by which a step remembers its last exact run.
        self.mistakes = lru_cache(8)(self._mistakes)
        self.users = [self._offer(user_edit(path), frozenset()) for path in users]
        for offer in self.users:
            with applied(model, [Fault(offer["key"])]):  # one that can't be made is the user's to mend, now
                pass

    def of(self, step: Step) -> list[Message]:
        """Plainest first."""
        known = self._tried.setdefault((step.kind, step.plan.decode), {})
        found = derive(self._model, step.rehearse, lambda: step.stage.is_inside, step.plan.decode, known)
        return [*self.users, *(self._offer(*each) for each in sorted(found, key=lambda each: each[0].plainness))]

    def _offer(self, edit: Edit, layers: frozenset[int]) -> Message:
        """Each is described once: after that, its key and layers will do."""
        message: Message = {"key": edit.key, "layers": sorted(layers) if edit.stack else None}
        if self._edits.setdefault(edit.key, edit) is edit:
            message["described"] = _described(edit)
        return message

    def _mistakes(self, texts: tuple[str, ...]) -> Mistakes:
        faults = list(map(Fault.parse, texts))
        if not faults:
            return Mistakes()
        before_text = tuple(fault for fault in faults if self._edits[fault.key].stack != "text")
        return Mistakes(partial(applied, self._model, faults), before_text)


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
        case None:
            parameter = "none"
    return asdict(edit) | {"parameter": parameter}
