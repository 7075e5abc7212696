"""Pins an error to one module, by fitting gains or offsets to the channels or the rows that pass it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..edits.attention_calls import AttentionCalls
from ..edits.kinds.experts import mixing_weights
from ..edits.kinds.layouts import head_width
from ..edits.patches import Patches, named_arguments
from ..edits.places import is_norm, places_of
from ..errors import InputError
from .channel import Message
from .fits import ChannelGains, ChannelOffsets, Fit, RowGains, Spot
from .keys import KeyGains
from .run import Mistakes
from .shapes import groupings
from .steps import Step

_MOST_SPOTS = 80  # a step with more spans several layers, and the user is told to dump those
_FINALISTS = 3
_GLANCE, _THOROUGH, _FOR_KEYS = 8, 40, 120  # iterations
# The outputs of one matrix are often the inputs of the next. Fits this near, in the logarithm of the loss, are a tie.
_TIE = 0.05
# Gains on rows can't be tested on other rows, so each must answer for this many values of the output.
_VALUES_PER_ROW_GAIN = 8
_VALUES_PER_KEY_GAIN = 1.5  # these must explain nearly all of the error, which chance can't

_Fit = TypeVar("_Fit", bound=Fit)


class GainFitter:
    """Fits to the port's output in `rows` alone, so that the other rows can test the result."""

    def __init__(self, step: Step, mistakes: Mistakes, rows: list[int]) -> None:
        self._step, self._mistakes, self._rows = step, mistakes, rows
        if (observed := step.observed()) is None:
            raise InputError("the port has only a part of its output")
        healthy = step.replay(mistakes, None)
        self._wanted = observed[rows].to(healthy)
        self._output_size = healthy.numel()
        self._errors = (self._wanted - healthy[rows]).norm(dim=1, keepdim=True)  # so that each row counts alike

    def best(self, pattern: str) -> tuple[Message, Tensor]:
        """What was found, and the step's output with it. `pattern` is one of `Pattern` in explain/src/backend.rs."""
        fits = {"channel_gains": self._channel_gains, "channel_offsets": self._offsets, "row_gains": self._row_gains}
        passing = self._passing()
        if pattern == "key_gains":
            candidates: list[Fit] = list(self._key_gains())
        else:
            candidates = [fit for spot, tensors in passing.items() for fit in fits[pattern](spot, tensors)]
        if not 0 < len(candidates) <= _MOST_SPOTS:
            raise InputError("it has no matrix, or too many to try each")
        glanced = sorted((self._optimised(fit, _GLANCE) for fit in candidates), key=lambda fit: fit.loss)
        iterations = _FOR_KEYS if pattern == "key_gains" else _THOROUGH
        finalists = [self._optimised(fit, iterations) for fit in glanced[:_FINALISTS]]
        finalists = [self._simplified(fit) if isinstance(fit, ChannelGains) else fit for fit in finalists]
        least = min(map(self._score, finalists))
        tied = [fit for fit in finalists if self._score(fit) <= least + _TIE]
        fit = max(tied, key=lambda fit: [each.spot for each in candidates].index(fit.spot))
        places = places_of(self._step.stage.model)
        site, head = places.of[fit.spot.module].path, head_width(places.parent.get(fit.spot.module))
        values = fit.gains.tolist() if isinstance(fit, ChannelGains) else []
        others = sorted({places.of[other.spot.module].path for other in tied} - {site})
        found = {"site": site, "shape": fit.in_words(site, head), "alternatives": others, "values": values}
        return found, self._replay(fit, torch.no_grad)

    def _passing(self) -> dict[Spot, list[Tensor]]:
        """The tensors that pass each matrix and norm of the step, in the order in which they run."""
        stage, found = self._step.stage, defaultdict(list)

        def note(module: Any, args: Any, kwargs: Any, output: Any) -> None:
            if stage.is_inside and isinstance(output, Tensor):
                given = named_arguments(module, args, kwargs)
                names = list(given)[:1] if isinstance(module, nn.Linear | Conv1D) else mixing_weights(given)
                for name, tensor in [*((name, given[name]) for name in names), (None, output)]:
                    found[Spot(module, name)].append(tensor)

        with ExitStack() as stack:
            for module in stage.model.module.modules():
                if _holds_matrices(module) or is_norm(module):
                    stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self._step.rehearse()
        return found

    def _channel_gains(self, spot: Spot, tensors: list[Tensor]) -> Iterator[Fit]:
        if _holds_matrices(spot.module) and (spot.argument is None or isinstance(spot.module, nn.Linear | Conv1D)):
            yield ChannelGains(spot, torch.ones(tensors[0].shape[-1]), torch.arange(tensors[0].shape[-1]))

    def _offsets(self, spot: Spot, tensors: list[Tensor]) -> Iterator[Fit]:
        if _holds_matrices(spot.module) and spot.argument is None:
            yield ChannelOffsets(spot, torch.zeros(tensors[0].shape[-1]), float(tensors[0].std()))

    def _row_gains(self, spot: Spot, tensors: list[Tensor]) -> Iterator[Fit]:
        parent = places_of(self._step.stage.model).parent.get(spot.module)
        width, head = tensors[0].shape[-1], head_width(parent)
        if spot.argument is None:
            size, part = width, "each row's output of {site}"
        elif not isinstance(spot.module, nn.Linear | Conv1D):
            size, part = 1, "the weight of each expert that a row takes in {site}"
        elif head and width % head == 0:
            size, part = head, "each head of each row that enters {site}"
        else:
            return
        first = self._first_call(len(tensors))
        counts = tuple(tensor.numel() // size * (index >= first) for index, tensor in enumerate(tensors))
        if 0 < sum(counts) * _VALUES_PER_ROW_GAIN <= self._output_size:
            yield RowGains(spot, torch.ones(sum(counts)), counts, part)

    def _key_gains(self) -> Iterator[Fit]:
        stage, found = self._step.stage, defaultdict(list)
        with Patches(stage.model) as patches:
            patches.part(AttentionCalls).watch(lambda call: found[call.module].extend([call] * stage.is_inside))
            self._step.rehearse()
        for module, calls in found.items():
            first = self._first_call(len(calls))
            sizes = [call.query.shape[2] * call.key.shape[2] for call in calls[first:]]
            if 0 < sum(sizes) * _VALUES_PER_KEY_GAIN <= self._output_size:
                yield KeyGains.of(module, [*[None] * first, *calls[first:]])

    def _first_call(self, calls: int) -> int:
        """In a decode step, the calls before the last ones are the prompt's."""
        return max(0, calls - len(self._step.stage.course.decode_ids)) if self._step.plan.decode else 0

    def _simplified(self, fit: ChannelGains) -> ChannelGains:
        """The fit with as few different gains as the data call for."""
        fits = [fit]
        for groups in groupings(fit.gains):
            values = torch.stack([fit.gains[groups == group].median() for group in range(int(groups.max()) + 1)])
            fits.append(self._measured(replace(fit, groups=groups, values=values)))
        best = [self._optimised(each, _GLANCE) for each in sorted(fits, key=self._score)[:2]]
        runs = [each for each in fits if len(each.values) == 2 and int(each.groups.diff().abs().sum()) <= 2]
        best += map(self._with_best_edges, sorted(runs, key=self._score)[:1])
        return min(best, key=self._score)

    def _with_best_edges(self, fit: ChannelGains) -> ChannelGains:
        """Few rows leave single gains uncertain, but still tell where a run of equal ones begins and ends."""
        channels = torch.arange(len(fit.groups))
        for _ in range(2):
            fit = self._optimised(fit, _GLANCE)
            for stride in (2**power for power in reversed(range(max(1, len(channels).bit_length() - 2)))):
                for moves in ((stride, 0), (-stride, 0), (0, stride), (0, -stride)):
                    inside = fit.groups.nonzero()
                    run = (channels >= inside[0] + moves[0]) & (channels <= inside[-1] + moves[1])
                    if run.any() and not run.all():
                        fit = min(fit, self._measured(replace(fit, groups=run.long())), key=self._score)
        return self._optimised(fit, _GLANCE)

    def _measured(self, fit: _Fit) -> _Fit:
        return replace(fit, loss=float(self._loss(fit, torch.no_grad)))

    def _score(self, fit: Fit) -> float:
        """The Bayesian information criterion, for each value that was fitted to."""
        count = self._wanted.numel()
        return math.log(max(fit.loss, 1e-12)) + len(fit.values) * math.log(count) / count

    def _optimised(self, fit: _Fit, iterations: int) -> _Fit:
        values = fit.values.clone().requires_grad_()
        optimiser = torch.optim.LBFGS([values], max_iter=iterations, line_search_fn="strong_wolfe")
        best = fit

        def evaluate() -> Tensor:
            nonlocal best
            loss = self._loss(replace(fit, values=values), _with_gradients)
            if loss < best.loss:
                best = replace(fit, values=values.detach().clone(), loss=float(loss.detach()))
            # A matrix may feed only a choice, as a router's can.
            values.grad = torch.autograd.grad(loss, values)[0] if loss.requires_grad else torch.zeros_like(values)
            return loss.detach()

        optimiser.step(evaluate)
        return best

    def _loss(self, fit: Fit, mode: Callable[[], AbstractContextManager[Any]]) -> Tensor:
        """From the mean of the rows' norms, which a few flipped routes move less than they would a sum of squares."""
        return torch.square(((self._replay(fit, mode)[self._rows] - self._wanted) / self._errors).norm(dim=1).mean())

    def _replay(self, fit: Fit, mode: Callable[[], AbstractContextManager[Any]]) -> Tensor:
        @contextmanager
        def applied() -> Iterator[None]:
            stage = self._step.stage
            with self._mistakes.applied(), fit.applied(stage.model, lambda: stage.is_inside), mode():
                yield

        # No other replay may share this one's output of the tower.
        return self._step.replay(Mistakes(applied, object()), None)


@contextmanager
def _with_gradients() -> Iterator[None]:
    """A layer's weights go back to their stored type once it has run, so the backward pass must keep its own."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        yield


def _holds_matrices(module: Any) -> bool:
    is_table = isinstance(module, nn.Embedding | nn.modules.conv._ConvNd)
    return not is_table and any(weight.ndim > 1 for weight in module.parameters(recurse=False))
