"""Finds the values with which a `Fit` brings a step's replay nearest to the port's output."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import InputError
from .fits import Fit
from .run import Mistakes
from .steps import Step

GLANCE, THOROUGH = 8, 40  # iterations

_Fit = TypeVar("_Fit", bound=Fit)
_Mode = Callable[[], AbstractContextManager[Any]]


class Optimiser:
    """Fits to the port's output in `rows` alone, so that the other rows can test the result."""

    def __init__(self, step: Step, mistakes: Mistakes, rows: list[int]) -> None:
        self.step, self._mistakes, self.rows = step, mistakes, rows
        if (observed := step.observed()) is None:
            raise InputError("the port has only a part of its output")
        healthy = step.replay(mistakes, None)
        self.output_shape = healthy.shape
        self._wanted = observed[rows].to(healthy)
        self.residual = self._wanted - healthy[rows]
        self.errors = self.residual.norm(dim=1, keepdim=True)  # so that each row counts alike
        self.fitted_values = self._wanted.numel()

    def is_judged(self) -> bool:
        """Whether a replay is now making the step's own rows. A decode step runs the prompt first, which is right."""
        return self.step.stage.is_inside and self.step.stage.is_decoding == self.step.plan.decode

    def optimised(self, fit: _Fit, iterations: int) -> _Fit:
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

    def measured(self, fit: _Fit) -> _Fit:
        return replace(fit, loss=float(self._loss(fit, torch.no_grad)))

    def score(self, fit: Fit) -> float:
        """The Bayesian information criterion, for each value that was fitted to."""
        count = self.fitted_values
        return math.log(max(fit.loss, 1e-12)) + len(fit.values) * math.log(count) / count

    def replay(self, fit: Fit, mode: _Mode = torch.no_grad) -> Tensor:
        @contextmanager
        def applied() -> Iterator[None]:
            with self._mistakes.applied(), fit.applied(self.step.stage.model, self.is_judged), mode():
                yield

        # No other replay may share this one's output of the tower.
        return self.step.replay(Mistakes(applied, object()), None)

    def _loss(self, fit: Fit, mode: _Mode) -> Tensor:
        """From the mean of the rows' norms, which a few flipped routes move less than they would a sum of squares."""
        return torch.square(((self.replay(fit, mode)[self.rows] - self._wanted) / self.errors).norm(dim=1).mean())


@contextmanager
def _with_gradients() -> Iterator[None]:
    """A layer's weights go back to their stored type once it has run, so the backward pass must keep its own."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        yield
