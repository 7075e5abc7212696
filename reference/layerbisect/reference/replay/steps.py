"""Cuts a port's forward into steps, and checks each on the reference before anything is claimed about it."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from ..edits.places import places_of
from ..errors import InputError
from .channel import Message
from .choices import Choice, Choices, by_row
from .dumps import Taps
from .noise import Draw
from .plan import is_of_pictures, plans
from .run import Mistakes, Stage, Tokens, pixels_input

# Two f32 runs of one step differ by about 1e-6 in a row, and by more only where the step is very steep.
_SAME_ROW = 1e-3
# What running the forward's own Python and the stubs costs, in the operations that would take as long.
_OVERHEAD = 2e8
_COSTLY = 25 * _OVERHEAD
_HEALTHY = Mistakes()


@dataclass(frozen=True, eq=False)
class Truth:
    """The reference's taps, and our own healthy run's where it lacks them."""

    stage: Stage
    reference: Taps | None

    def size(self, tap: str) -> int:
        return self.stage.trace.recording.size(tap)

    def rows(self, tap: str) -> Tensor:
        if tap == "pixels":
            return self.stage.course.prompt.inputs[pixels_input(self.stage.course.prompt)]  # type: ignore[no-any-return]
        own = self.stage.trace.recording
        if self.reference is None or self.reference.size(tap) < own.size(tap):
            return own.rows(tap)
        return self.reference.rows(tap).flatten()[: own.size(tap)].view(-1, own.widths[tap])

    def agrees_at(self, tap: str) -> bool:
        """Whether our own run of the whole model has the reference's rows there."""
        return _are_same(self.stage.trace.recording.rows(tap).cpu(), self.rows(tap).cpu())


class Step:
    """`chosen` are the port's tokens, if the step is judged by their logits. It then runs as a step to `argmax`."""

    def __init__(self, tap: str, stage: Stage, port: Taps, chosen: Tokens) -> None:
        self.end, self.stage, self.port, self.chosen = tap, stage, port, chosen
        self._decode = tap.startswith("decode.")
        self._plans = list(plans(tap_of_plan(tap, chosen), stage.trace, self._is_dumped, _first_of_each_kind(stage)))
        self.plan = self._plans[0]
        self._with_choices = lru_cache(4)(self._record_choices)

    @cached_property
    def kind(self) -> str:
        """The same for steps that run the same code on other weights."""
        part = self.plan.to.strip("0123456789").rpartition(".")[2]
        return repr((part, self.plan.is_text, *(_kind(self.stage, layer) for layer in self.modules())))

    @cached_property
    def _operations(self) -> float:
        own, calls = self.stage.trace.recording, 1 + self._decode * len(self.stage.course.decode_ids)
        weights = sum(weight.numel() for module in self.modules() for weight in module.parameters())
        return float(calls * _OVERHEAD + 2 * own.size(self.plan.to) // own.widths[self.plan.to] * weights)

    def describe(self) -> Message:
        plan, model = self.plan, self.stage.model
        start = plan.start(self.stage.trace)
        first = _layers_before(start, len(model.passes))
        return {
            "from": start,
            "to": self.end,
            "layers": [first, _layers_before(plan.to, len(model.passes))] if plan.is_text else [0, 0],
            "kind": self.kind,
            "cost": self._operations,
            "chooses": self._chooses,
            "blocks": {
                part: places_of(model).of[site.module].path
                for part in ("attn", "mlp")
                if (site := model.sites.get(f"{plan.to.rpartition('.')[0]}.{part}"))
            },
        }

    def reproduces(self, truth: Truth, expected: list[int] | None) -> bool:
        """Finds the cheapest plan that makes the reference's output of its input. `expected` is its `argmax`."""
        wanted = truth.rows(self.plan.tap)
        # The first column of a step to `argmax` is the logit of the reference's choice, which must be the best.
        columns = slice(1 if self.plan.to == "argmax" and not expected else 0, None)
        for plan in dict.fromkeys(self._plans):
            try:
                rows = self.stage.replay(plan, truth, expected or [0] * len(wanted), _HEALTHY).cpu()
            except Exception:  # the model missed something that a stubbed layer makes
                continue
            if rows.shape == wanted.shape and _are_same(rows[:, columns], wanted[:, columns]):
                self.plan = plan
                return True
        return False

    def is_replayed_like(self, other: "Step") -> bool:
        """Whether both run one layer of the same kind over the prompt, on nothing but its input."""
        plans = self.plan, other.plan
        are_plain = all(len(plan.layers) == len(plan.given) == 1 and not plan.also_running for plan in plans)
        return are_plain and not any(plan.decode for plan in plans) and self.kind == other.kind

    def replay(self, mistakes: Mistakes, draw: Draw | None) -> Tensor:
        # A draw needs the exact replay's choices. Noting them in advance slows only a cheap step noticeably.
        needs_choices = self._chooses and (draw is not None or mistakes == _HEALTHY or self._operations > _COSTLY)
        return self._with_choices(mistakes, draw)[1] if needs_choices else self.run(mistakes, draw, None)

    def first_rows(self, mistakes: Mistakes, draw: Draw | None, rows: int) -> Tensor:
        if mistakes.need_all_rows:
            raise InputError("a shorter prompt would have another error")
        return self.stage.cut_short(rows).replay(self.plan, self.port, self.chosen, mistakes, draw)

    def observed(self) -> Tensor | None:
        """The port's output, if that is floats and has every row."""
        tap, own = self.plan.tap, self.stage.trace.recording
        if not 0 < own.size(tap) <= self.port.size(tap):
            return None
        return self.port.rows(tap).flatten()[: own.size(tap)].view(-1, own.widths[tap])

    def forget_replays(self) -> None:
        self._with_choices.cache_clear()

    def rehearse(self) -> None:
        """A healthy replay in which everything that the step depends on really runs."""
        if any(tap.startswith("vision.") for tap in self.plan.given | self.plan.layers):
            self.stage.vision_outputs.clear()
        self.run(_HEALTHY)

    def near_ties(self, mistakes: Mistakes, draw: Draw, reach: float) -> Tensor:
        """For each row: its smallest margin, and the norm of the error that flipping all within `reach` gives it."""
        (exact_choices, exact), (noisy_choices, _) = (self._with_choices(mistakes, each) for each in (None, draw))
        margins = [choice.margins(other) for choice, other in zip(exact_choices, noisy_choices, strict=True)]
        flipped = self.run(mistakes, None, Choices.flipping([margin < reach for margin in margins]))
        errors, prompt_rows, rows = (flipped - exact).norm(dim=1).cpu(), len(self.stage.course.prompt.ids), len(exact)
        if not self.plan.is_text:
            smallest = torch.full([rows], min(float(margin.min()) for margin in margins))
        else:
            smallest = by_row(exact_choices, margins, prompt_rows, prompt_rows + self._decode * rows)
            # A later layer, or a convolution after the experts, passes a flip on to the rows after it.
            has_moved = errors > _SAME_ROW * exact.norm(dim=1).cpu()
            if len(self.plan.layers) > 1 or (has_moved & (smallest[-rows:] >= reach)).any():
                smallest = smallest.cummin(0).values
        return torch.stack([smallest[-rows:], errors], 1)

    @property
    def _chooses(self) -> bool:
        """Choices of tokens are judged with the flips of everything before them as a part of their noise."""
        is_before_choice = self.plan.to.endswith(".attn") and not self._with_choices(_HEALTHY, None)[0]
        return self.plan.to != "argmax" and bool(self.plan.layers & self.stage.trace.choosers) and not is_before_choice

    def _record_choices(self, mistakes: Mistakes, draw: Draw | None) -> tuple[list[Choice], Tensor]:
        """A draw of noise keeps the choices of the exact replay."""
        choices = Choices() if draw is None else Choices.keeping(self._with_choices(mistakes, None)[0])
        rows = self.run(mistakes, draw, choices)
        return choices.made, rows

    def run(self, mistakes: Mistakes, draw: Draw | None = None, choices: Choices | None = None) -> Tensor:
        """A replay that is not remembered."""
        return self.stage.replay(self.plan, self.port, self.chosen, mistakes, draw, choices)

    def _is_dumped(self, tap: str) -> bool:
        """Whether the port has every row of a tap, and so a replay can start there."""
        prompt, own = self.stage.course.prompt, self.stage.trace.recording
        if tap == "pixels":
            return bool(pixels_input(prompt)) and self.port.size(tap) == prompt.inputs[pixels_input(prompt)].numel()
        has_steps = (
            not self._decode or is_of_pictures(tap) or self.port.size(f"decode.{tap}") >= own.size(f"decode.{tap}")
        )
        return self.port.size(tap) == own.size(tap) and has_steps

    def modules(self) -> list[Any]:
        return [module for module, taps in self.stage.stubbable.items() for tap in taps if tap in self.plan.layers]


def tap_of_plan(tap: str, chosen: Tokens) -> str:
    return tap.replace("logits", "argmax") if chosen else tap


def _are_same(rows: Tensor, wanted: Tensor) -> bool:
    sizes = wanted.norm(dim=1)
    return bool(((rows - wanted).norm(dim=1) <= _SAME_ROW * sizes.clamp(min=_SAME_ROW * sizes.median())).all())


def _layers_before(tap: str | None, layers: int) -> int:
    if tap is None or not tap.startswith("layer."):
        return 0 if tap in (None, "embed") or is_of_pictures(tap) else layers
    return int(tap.split(".")[1]) + 1


def _kind(stage: Stage, layer: Any) -> Hashable:
    """Layers of one kind have the same classes, with weights of the same shapes, and attend in the same way."""
    types = getattr(stage.model.family.text_config, "layer_types", None) or []
    attention = [kind for kind, other in zip(types, stage.model.passes, strict=False) if other is layer]
    return hash((*map(type, layer.modules()), *(weight.shape for weight in layer.parameters()), *attention[:1]))


@lru_cache
def _first_of_each_kind(stage: Stage) -> list[str]:
    firsts: dict[Hashable, str] = {}
    for index, layer in enumerate(stage.model.passes):
        firsts.setdefault(_kind(stage, layer), f"layer.{index}.out")
    return list(firsts.values())
