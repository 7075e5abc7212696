"""Recognises a simple quantiser from the port's dump, so that replays can use the port's very weights.

Rounding errors are as good as random, so no bug and no other quantiser makes the same ones.
"""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median_high, median_low

from torch import Tensor

from ..edits.places import places_of
from .quantisers import QUANTISERS, Quantiser
from .run import Mistakes
from .steps import Step

# A like quantiser makes about half of the same errors, and the right one all of them. A bug may enlarge them.
_LEAST_SIZE = 0.85
_LEAST_SIZE_ELSEWHERE = 0.75  # halfway between those, since a bug blurs the other steps more
_SPREAD = 0.25
_TESTED_STEPS = 5


def recognised(steps: Iterable[Step]) -> tuple[Quantiser, set[Tensor]] | None:
    """The quantiser, and the matrices that show its errors. Engines may give some more bits, or leave them alone."""
    trials = [trial for trial in map(_Trial, steps) if trial.wanted is not None]
    if not trials:
        return None
    # A bug hides the rounding least in the step with the least error.
    quietest, *others = sorted(trials, key=lambda trial: trial.loss(None, set()))
    quantiser = min(QUANTISERS, key=lambda quantiser: quietest.loss(quantiser, quietest.all_that_fit(quantiser)))
    showing = quietest.showing(quantiser)
    if quietest.size(quantiser, showing) < _LEAST_SIZE:
        return None
    # The best of so many choices can fit one step by chance, so the same matrices of the next steps must fit too.
    names = [name for name, role in quietest.roles.items() if role & showing]
    alike = [(trial, trial.named(names) & trial.all_that_fit(quantiser)) for trial in others]
    tests = [(trial, matrices) for trial, matrices in alike if matrices - showing][:_TESTED_STEPS]
    if tests and not _agree([trial.size(quantiser, matrices) for trial, matrices in tests]):
        return None
    return quantiser, showing.union(*(trial.showing(quantiser) for trial in others))


def _agree(sizes: list[float]) -> bool:
    """Whether most steps have the errors, and at one size. Errors that fit by chance have any size."""
    typical = median_high(sizes)
    return typical >= _LEAST_SIZE_ELSEWHERE and median_low(abs(size / typical - 1) for size in sizes) <= _SPREAD


class _Trial:
    def __init__(self, step: Step) -> None:
        self._step, self._weights = step, step.stage.weights
        # The matrices of the step's layers, by their names within a layer.
        self.roles: dict[str, set[Tensor]] = defaultdict(set)
        for layer in step.modules():
            for name, weight in layer.named_parameters():
                if self._weights.input_width(weight) and places_of(step.stage.model).of[layer].stack == "text":
                    self.roles[".".join(part for part in name.split(".") if not part.isdigit())].add(weight)
        self.wanted = step.observed() if self.roles else None
        # A layer may also be given what the text model's other matrices make, such as Gemma's per-layer inputs.
        model = step.stage.model
        for name, module in model.decoder.named_modules():
            weight = getattr(module, "weight", None)
            if places_of(model).of[module].stack is None and weight is not None and self._weights.input_width(weight):
                self.roles[f"/{name}"].add(weight)

    def named(self, roles: Iterable[str]) -> set[Tensor]:
        return {weight for name in roles for weight in self.roles.get(name, ())}

    def all_that_fit(self, quantiser: Quantiser) -> set[Tensor]:
        return {weight for weight in self.named(self.roles) if quantiser.fits(self._weights.input_width(weight))}

    def showing(self, quantiser: Quantiser) -> set[Tensor]:
        """The matrices whose rounding brings the replay nearer to the port."""
        kept = self.all_that_fit(quantiser)
        loss = self.loss(quantiser, kept)
        for role in self.roles.values():
            if role & kept and (without := self.loss(quantiser, kept - role)) <= loss:
                kept, loss = kept - role, without
        return kept

    def loss(self, quantiser: Quantiser | None, matrices: set[Tensor]) -> float:
        """The mean logarithm of the rows' relative errors, which a few flipped routes hardly move."""
        assert self.wanted is not None
        errors = (self.wanted - self._replay(quantiser, matrices)).norm(dim=1) / self.wanted.norm(dim=1)
        return float(errors.clamp(1e-6, 1e6).log().nan_to_num().mean())

    def size(self, quantiser: Quantiser, matrices: set[Tensor]) -> float:
        """How much of the rounding's effect the typical row of the port has."""
        assert self.wanted is not None
        exact = self._replay(None, set())
        effect = self._replay(quantiser, matrices) - exact
        return float((((self.wanted - exact) * effect).sum(1) / effect.square().sum(1)).nan_to_num().median())

    def _replay(self, quantiser: Quantiser | None, matrices: set[Tensor]) -> Tensor:
        with self._weights.rounded_by(quantiser, matrices):
            return self._step.run(Mistakes()).cpu()
