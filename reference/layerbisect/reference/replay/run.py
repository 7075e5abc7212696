"""Replays one step by the model's own forward."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count, cycle
from typing import Any

import torch
from torch import Tensor

from ..calls import Calls
from ..model import Model
from ..prompt import Prompt
from ..sites import with_first
from .choices import Choices
from .dumps import Taps
from .logits import summary
from .noise import Draw
from .plan import Plan
from .points import Point, feeder, points
from .prompts import Course
from .stubs import Wrapper, copied, stubbable, wrapped
from .trace import Trace
from .weights import Weights

Tokens = list[int] | list[list[int]]  # for each row

_KEPT_VISION_RUNS = 8  # the exact one, and each draw


class _Done(Exception):
    """The step's output is whole, so the rest of the forward needn't run."""


@dataclass(frozen=True)
class Mistakes:
    """Changes to the model, which hold while `applied()` is entered."""

    applied: Callable[[], AbstractContextManager[Any]] = nullcontext
    before_text: Hashable = ()  # names those that may act before the text layers
    need_all_rows: bool = False


@dataclass(eq=False)
class Stage:
    """One course through the model, with what its healthy run showed."""

    model: Model
    weights: Weights
    course: Course
    trace: Trace
    is_inside: bool = False  # whether a replay is now between its step's two taps
    is_decoding: bool = False  # whether it is now in a decode step
    # What the tower and the projector gave. Many replays of a text step share it.
    vision_outputs: OrderedDict[Hashable, dict[Any, list[Any]]] = field(default_factory=OrderedDict)

    def __post_init__(self) -> None:
        self.stubbable = stubbable(self.model)
        self.cut_short = cache(self._cut_short)

    def _cut_short(self, rows: int) -> "Stage":
        """The same stage for the prompt's first rows alone."""
        return replace(self, course=Course(self.course.prompt.first(rows), []))

    def replay(
        self,
        plan: Plan,
        taps: Taps,
        chosen: Tokens,
        mistakes: Mistakes,
        draw: Draw | None = None,
        choices: Choices | None = None,
    ) -> Tensor:
        """The step's rows, on the given `taps`. `chosen` are the tokens that a step to `argmax` is asked about."""
        try:
            with ExitStack() as stack:
                return _Replay(self, plan, taps, stack).run(chosen, mistakes, draw, choices)
        finally:
            self.is_inside = self.is_decoding = False


class _Replay:
    def __init__(self, stage: Stage, plan: Plan, taps: Taps, stack: ExitStack) -> None:
        self.stage, self.plan, self.taps, self.stack = stage, plan, taps, stack
        self.ends_in_head = plan.to in ("logits", "argmax")
        self.running = plan.layers | plan.also_running
        self.start = plan.start(stage.trace)
        self.calls = Calls(stage.model, self._prompt(), stack, all_logits=self.ends_in_head)
        self.points = points(self.calls)
        fed = plan.given | plan.at_hand
        self.feeders = {tap: self._feeder(tap, point) for tap, point in self.points.items() if tap in fed}
        self.caught: list[Tensor] = []
        self.has_passed_end = False  # in the running call

    def run(self, chosen: Tokens, mistakes: Mistakes, draw: Draw | None, choices: Choices | None) -> Tensor:
        stage, plan, stack = self.stage, self.plan, self.stack
        layers = [module for module, taps in stage.stubbable.items() if not self.running.isdisjoint(taps)]
        stage.weights.use(draw, [layer for layer in layers if layer is not stage.model.head], stack, self.ends_in_head)
        if choices is not None:
            choices.count_fed = lambda: len(self.calls.fed)
            stack.enter_context(choices)
        stack.enter_context(mistakes.applied())
        # Ours come last, so that a mistake's own hooks act before a tensor is replaced or caught.
        for module, taps in stage.stubbable.items():
            stack.enter_context(wrapped(module, self._stub(module, taps)))
        kept = self._reuse_vision(mistakes, draw)
        for tap, point in self.points.items():
            is_stubbed = tap.endswith(".out") and tap not in self.running
            if tap in plan.given and not is_stubbed:
                stack.enter_context(point.hook(self.feeders[tap]))
            if tap == plan.to:
                stack.enter_context(point.hook(self._catch))

        stage.is_inside = self.start in (None, "pixels")
        with suppress(_Done):
            for output in stage.course.run(self.calls, plan.decode):
                if self.ends_in_head and self.calls.decoding == plan.decode:
                    self.caught.append(output.logits[0, self.calls.earlier_rows :])
                stage.is_inside, self.has_passed_end = self.start is None, False
        kept()
        rows = torch.cat(self.caught).float()
        return summary(rows, torch.tensor(chosen[: len(rows)])) if plan.to == "argmax" else rows

    def _prompt(self) -> Prompt:
        prompt = self.stage.course.prompt
        if "pixels" not in self.plan.given:
            return prompt
        name = pixels_input(prompt)
        return replace(prompt, inputs=prompt.inputs | {name: self.taps.rows("pixels").view_as(prompt.inputs[name])})

    def _feeder(self, tap: str, point: Point) -> Callable[[Tensor], Tensor]:
        names = [tap, f"decode.{tap}"] if self.plan.decode and point.is_text else [tap]
        parts = [self.taps.rows(name).flatten()[: self.stage.trace.recording.size(name)] for name in names]
        feed = feeder(point, self.calls, parts[0] if len(parts) == 1 else torch.cat(parts))

        def feed_and_enter(tensor: Tensor) -> Tensor:
            was_inside, self.stage.is_inside = self.stage.is_inside, False
            fed = feed(tensor)
            self.stage.is_inside = was_inside or tap == self.start
            return fed

        return feed_and_enter

    def _catch(self, tensor: Tensor) -> None:
        self.stage.is_inside, self.has_passed_end = False, self.plan.is_text
        if self.calls.decoding == self.plan.decode:
            self.caught.append(self.points[self.plan.to].rows(tensor)[self.calls.earlier_rows :].clone())
            if len(self.caught) == self.stage.trace.visits[self.plan.tap]:
                raise _Done

    def _stub(self, module: Any, taps: list[str]) -> Wrapper:
        stage, numbers = self.stage, count()

        def stub(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            number = next(numbers)
            tap, was_inside = taps[number % len(taps)], stage.is_inside
            # An earlier layer that makes a side input is a part of the step, too.
            stage.is_inside, stage.is_decoding = tap in self.plan.layers, self.calls.decoding
            if tap in self.running:
                output = forward(*args, **kwargs)
            else:
                output = stage.trace.blanks[module][number].filled(args, kwargs)
            stage.is_inside = was_inside and not self.has_passed_end
            if tap in self.running or tap not in self.feeders:
                return output
            # Here and not in a hook, since transformers' own hooks collect the layers' outputs before ours would run.
            return with_first(output, self.feeders[tap](output if isinstance(output, Tensor) else output[0]))

        return stub

    def _reuse_vision(self, mistakes: Mistakes, draw: Draw | None) -> Callable[[], None]:
        """Gives what must be called after a whole run, to keep its outputs."""
        stage, plan = self.stage, self.plan
        if not plan.is_text or stage.course.prompt.pixels is None:
            return lambda: None
        needs = frozenset(tap for tap in plan.given | self.running if tap.startswith(("vision.", "pixels")))
        # Where nothing needs them, only their shapes and types matter.
        key: Any = (needs, self.taps, draw, mistakes.before_text) if needs else draw and draw.precision
        known = stage.vision_outputs.get(key)
        outputs: dict[Any, list[Any]] = {module: [] for module in stage.trace.vision}
        for module in stage.trace.vision:
            wrapper = self._keeper(outputs[module]) if known is None else self._giver(known[module])
            self.stack.enter_context(wrapped(module, wrapper))

        def keep() -> None:
            # An edit may rehearse the forward first, so the real calls are the last.
            last = {module: calls[-stage.trace.vision[module] :] for module, calls in outputs.items()}
            stage.vision_outputs.setdefault(key, last)
            stage.vision_outputs.move_to_end(key)
            if len(stage.vision_outputs) > _KEPT_VISION_RUNS:
                stage.vision_outputs.popitem(last=False)

        return keep

    def _keeper(self, outputs: list[Any]) -> Wrapper:
        def keep(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            output = forward(*args, **kwargs)
            outputs.extend([] if self.calls.decoding else [copied(output)])
            return output

        return keep

    def _giver(self, outputs: list[Any]) -> Wrapper:
        waiting = cycle(outputs)
        return lambda forward, args, kwargs: forward(*args, **kwargs) if self.calls.decoding else copied(next(waiting))


def pixels_input(prompt: Prompt) -> str:
    """The argument of the forward that the `pixels` tap is, or "" if it is made of several."""
    names = [
        name for name, value in prompt.inputs.items() if name.startswith("pixel_values") and isinstance(value, Tensor)
    ]
    return names[0] if len(names) == 1 else ""
