"""Answers `probe`'s requests. `probe/src/backend/worker/protocol.rs` lists them."""

import io
from contextlib import redirect_stderr
from functools import cache, cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from .. import builtin
from ..checkpoint import find_checkpoint
from ..edits.kinds.positions import fault_that_gives
from ..errors import InputError, blame
from ..options import Options
from ..record import decode
from ..session import Session
from . import products
from .channel import Channel, Message
from .dumps import Dump
from .gains import GainFitter
from .hypotheses import Hypotheses
from .noise import Draw
from .optimiser import Optimiser
from .plan import is_of_pictures
from .prompts import Course, courses
from .quantisers import Quantiser
from .recognition import recognised
from .run import Stage
from .steps import Step, Truth, tap_of_plan
from .trace import trace
from .weights import Weights

PROTOCOL = 5
# The interpreter, the weights outside the layers and a replay's own tensors need the rest of --weight-budget.
_SHARE_FOR_LAYERS = 1 / 3
# So many layers of a kind show that it can run alone. One would not, since the first layer is often special.
_CHECKED_PEERS = 2


def serve(channel: Channel) -> None:
    """Goes on until `probe` hangs up. An error that the user can mend is sent to it, and ends the work."""
    try:
        worker = Worker(channel, channel.receive())
        channel.send(
            {"opened": {"steps": [step.describe() for step in worker.steps], "users": worker.hypotheses.users}}
        )
        while True:
            channel.send(worker.answer(channel.receive()))
    except (InputError, OSError, MemoryError) as error:
        channel.send({"error": str(error) or "out of memory; try a lower --weight-budget"})


class Worker:
    def __init__(self, channel: Channel, opening: Message) -> None:
        if opening.get("protocol") != PROTOCOL:
            raise InputError("`probe` and `reference` are of different releases; install layerbisect again")
        self._channel, self._opening = channel, opening
        self._port, self._reference = (
            Dump(opening[side], partial(self._fetch, side)) for side in ("ours", "reference")
        )
        budget = max(1, int(opening["weight_budget"] * _SHARE_FOR_LAYERS))
        options = Options(
            weights=list(map(Path, opening["weights"])),
            reports_weights=opening["reports_weights"],
            device=opening["device"],
            weight_budget=budget,
            trust_remote_code=opening["trust_remote_code"],
        )
        name = None if opening["model"] == builtin.NAME else opening["model"]
        with redirect_stderr(io.StringIO()):  # `probe` has said which model it is
            checkpoint = find_checkpoint(name, options.trust_remote_code, opening["revision"])
        self._session = Session(checkpoint, options)
        if not all(0 <= token < self._session.family.vocabulary for token in opening["reference_ids"]):
            raise InputError(f"REF is not a dump of {opening['model']}; pass the checkpoint that made it as MODEL")
        self._kernels = products.install() if products.would_gain(self._session.model.module) else None
        self._weights = Weights(self._session.model, budget << 20)
        self.hypotheses = Hypotheses(self._session.model, list(map(Path, opening["hypotheses"])))

        tower, text = courses(self._session, opening, [self._port, self._reference])
        text_stage = self._stage(text)
        tower_stage = text_stage if tower is text else self._stage(tower)
        self.steps: list[Step] = []
        self._checked: list[Step] = []  # those that were replayed on the reference's input, and gave its output
        self._reproduces = cache(self._check)
        for tap in opening["ends"]:
            stage = tower_stage if is_of_pictures(tap) else text_stage
            tokens = opening["tokens"].get(tap, [])
            if stage and stage.trace.recording.size(tap_of_plan(tap, tokens)):
                self.steps.append(Step(tap, stage, self._port, tokens))

    def answer(self, request: Message) -> Message:
        if request["ask"] == "text":
            known = all(0 <= token < self._session.family.vocabulary for token in request["ids"])
            return {"text": decode(self._session.family.tokenizer, request["ids"]) if known else ""}
        if request["ask"] == "positions":
            expected, found = (torch.tensor(request[side]).T for side in ("expected", "found"))
            fault = fault_that_gives(self._session.model, expected, found, len(self._opening["ids"]))
            return {"fault": fault and str(fault)}
        if request["ask"] == "round_weights":
            return {"quantiser": self._round_weights(request["is_wanted"])}
        step = self.steps[request["step"]]
        if request["ask"] == "check":
            return {"reproduces": self._reproduces(step)}
        try:
            with blame(f"the replay of {step.plan.tap} failed"):
                if request["ask"] == "hypotheses":
                    return {"hypotheses": self.hypotheses.of(step)}
                mistakes = self.hypotheses.mistakes(tuple(request["mistakes"]))
                if request["ask"] == "gains":
                    gains, rows = GainFitter(Optimiser(step, mistakes, request["rows"])).best(request["pattern"])
                    return {"gains": gains | self._matrix(rows)}
                if request["ask"] == "fit":
                    return {"fitted": self.hypotheses.fitted(request["key"], step, mistakes, request["rows"])}
                draw = request["draw"] and Draw(**request["draw"])
                if request["ask"] == "first_rows":
                    return self._matrix(step.first_rows(mistakes, draw, request["rows"]))
                if request["ask"] == "near_ties":
                    return self._matrix(step.near_ties(mistakes, draw, request["reach"]))
                return self._matrix(step.replay(mistakes, draw))
        except InputError as error:
            return {"failed": str(error)}

    def _stage(self, course: Course | None) -> Stage | None:
        if course is None:
            return None
        model, opening = self._session.model, self._opening
        keeps_logits = any(tap.endswith("logits") and tap not in opening["tokens"] for tap in opening["ends"])
        with blame(f"{self._opening['model']}: its forward failed"):
            return Stage(model, self._weights, course, trace(model, self._weights, course, keeps_logits))

    def _round_weights(self, is_wanted: bool) -> str | None:
        found = self._recognised if is_wanted else None
        self._weights.rounded = dict.fromkeys(found[1], found[0]) if found else {}
        for step in self.steps:
            step.forget_replays()
        return found[0].name if found else None

    @cached_property
    def _recognised(self) -> tuple[Quantiser, set[Tensor]] | None:
        """Every step is checked first, since the reference's weights are not rounded."""
        steps = [step for step in self.steps if step.plan.is_text and self._reproduces(step)]
        with blame("the replays with rounded weights failed"):
            return recognised(step for step in steps if not step.plan.decode)

    def _check(self, step: Step) -> bool:
        """The reference says nothing about other ids or positions than its own, nor about tokens that it wasn't fed."""
        opening, course = self._opening, step.stage.course
        is_fed_alike = (
            not step.plan.decode or opening["reference_decode_ids"][: len(course.decode_ids)] == course.decode_ids
        )
        if not (course.is_the_references and is_fed_alike and opening["reference_is_f32"]):
            return step.reproduces(Truth(step.stage, None), None)
        truth = Truth(step.stage, self._reference)
        if sum(map(step.is_replayed_like, self._checked)) >= _CHECKED_PEERS and truth.agrees_at(step.plan.tap):
            return True
        reproduces = step.reproduces(truth, opening["expected"].get(step.plan.tap))
        self._checked += [step] * reproduces
        return reproduces

    def _fetch(self, side: str, tap: str) -> Tensor:
        with torch._C.DisableTorchFunction():
            self._channel.send({"fetch": {"is_ours": side == "ours", "tap": tap}})
            return torch.from_numpy(self._channel.read_matrix(self._channel.receive()["shape"]))

    def _matrix(self, rows: Tensor) -> Message:
        return {"matrix": self._channel.write_matrix(rows.cpu().numpy())}
