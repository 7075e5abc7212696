"""Pins an error to the channels of one matrix, by fitting a gain for each of them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..edits.places import places_of
from ..errors import InputError
from ..sites import with_first
from .channel import Message
from .run import Mistakes
from .shapes import groupings, in_words
from .steps import Step

_MOST_MATRICES = 40  # a step with more spans several layers, and the user is told to dump those
_FINALISTS = 3
_GLANCE, _THOROUGH = 8, 40  # iterations
# The outputs of one matrix are often the inputs of the next. Fits this near, in the logarithm of the loss, are a tie.
_TIE = 0.05


@dataclass(frozen=True)
class _Fit:
    module: Any
    side: str  # "input" or "output"
    groups: Tensor  # for each channel, the number of its gain
    values: Tensor
    loss: float = math.inf

    @property
    def gains(self) -> Tensor:
        return self.values[self.groups]


class GainFitter:
    """Fits to the port's output in `rows` alone, so that the other rows can test the result."""

    def __init__(self, step: Step, mistakes: Mistakes, rows: list[int]) -> None:
        self._step, self._mistakes, self._rows = step, mistakes, rows
        healthy = step.replay(mistakes, None)
        self._wanted = step.port.rows(step.plan.tap).view(-1, healthy.shape[1])[rows].to(healthy)
        self._errors = (self._wanted - healthy[rows]).norm(dim=1, keepdim=True)  # so that each row counts alike

    def best(self) -> tuple[Message, Tensor]:
        """What was found, and the step's output with those gains."""
        candidates = self._candidates()
        if not 0 < len(candidates) <= 2 * _MOST_MATRICES:
            raise InputError("it has no matrix, or too many to try each")
        glanced = sorted((self._optimised(fit, _GLANCE) for fit in candidates), key=lambda fit: fit.loss)
        finalists = [self._simplified(self._optimised(fit, _THOROUGH)) for fit in glanced[:_FINALISTS]]
        fit = min(finalists, key=lambda fit: self._score(fit) - _TIE * (fit.side == "input"))
        places = places_of(self._step.stage.model)
        site, head = places.of[fit.module].path, getattr(places.parent.get(fit.module), "head_dim", None)
        shape = in_words(fit.gains, f"{fit.side} channels", site, head if isinstance(head, int) else None)
        return {"site": site, "shape": shape, "values": fit.gains.tolist()}, self._replay(fit, torch.no_grad)

    def _candidates(self) -> list[_Fit]:
        """Each side of each matrix that the step runs, with gains of one."""
        stage, found = self._step.stage, {}

        def note(module: Any, args: Any, output: Any) -> None:
            if stage.is_inside and isinstance(output, Tensor):
                sides = {"output": output} | ({"input": args[0]} if isinstance(module, nn.Linear | Conv1D) else {})
                found.update({(module, side): tensor.shape[-1] for side, tensor in sides.items()})

        with ExitStack() as stack:
            for module in filter(_holds_matrices, stage.model.module.modules()):
                stack.enter_context(module.register_forward_hook(note))
            self._step.rehearse()
        return [_Fit(module, side, torch.arange(width), torch.ones(width)) for (module, side), width in found.items()]

    def _simplified(self, fit: _Fit) -> _Fit:
        """The fit with as few different gains as the data call for."""
        fits = [fit]
        for groups in groupings(fit.gains):
            values = torch.stack([fit.gains[groups == group].median() for group in range(int(groups.max()) + 1)])
            grouped = replace(fit, groups=groups, values=values)
            fits.append(replace(grouped, loss=float(self._loss(grouped, torch.no_grad))))
        return min((self._optimised(each, _GLANCE) for each in sorted(fits, key=self._score)[:2]), key=self._score)

    def _score(self, fit: _Fit) -> float:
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

    def _loss(self, fit: _Fit, mode: Callable[[], AbstractContextManager[Any]]) -> Tensor:
        """From the mean of the rows' norms, which a few flipped routes move less than they would a sum of squares."""
        return torch.square(((self._replay(fit, mode)[self._rows] - self._wanted) / self._errors).norm(dim=1).mean())

    def _replay(self, fit: _Fit, mode: Callable[[], AbstractContextManager[Any]]) -> Tensor:
        def scaled(tensor: Tensor) -> Tensor:
            return tensor * fit.gains.to(tensor)

        @contextmanager
        def applied() -> Iterator[None]:
            if fit.side == "input":
                hook = fit.module.register_forward_pre_hook(lambda _, args: (scaled(args[0]), *args[1:]))
            else:
                hook = fit.module.register_forward_hook(lambda _, __, output: with_first(output, scaled(output)))
            with hook, self._mistakes.applied(), mode():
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
