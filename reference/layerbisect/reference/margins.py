"""How near each row of a mixture is to taking other experts, as a distance between router logits."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

CANNOT_FLIP = 1e30
# Scores rise at different rates with their logits, so the nearest pair of scores need not be the first to swap.
_RIVALS = 2


@dataclass
class Choice:
    """One call of `topk` or `max` over each row's experts, or over its groups of experts."""

    scores: Tensor
    indices: Tensor
    group_size: int  # how many experts a score stands for
    is_used: bool = False  # whether anything has read the indices


def margins(choices: list[Choice], logits: Tensor, raw_logits: Tensor | None) -> Tensor:
    """For each row, the smallest change of `logits` (L2 norm, to first order) that changes one of the choices.

    `raw_logits` stand in where the scores were not made from `logits`, because those are only a view of them.
    """
    rows = logits.shape[:-1].numel()
    smallest = torch.full((rows,), CANNOT_FLIP, device=logits.device)
    sources = [each for each in (logits, raw_logits) if each is not None and each.requires_grad]
    with torch.enable_grad():
        for choice in choices:
            for gap in _gaps(choice, rows) if sources and choice.scores.requires_grad else []:
                slopes = torch.autograd.grad(gap.sum(), sources, retain_graph=True, allow_unused=True)
                slope = next((each for each in slopes if each is not None), None)
                if slope is not None:
                    distance = gap.detach() / slope.reshape(rows, -1).norm(dim=-1)
                    smallest = smallest.minimum(torch.where(gap == 0, 0, distance).nan_to_num(CANNOT_FLIP))
    return smallest


def _gaps(choice: Choice, rows: int) -> list[Tensor]:
    """The gaps between the last scores that were taken and the first that were not."""
    scores = choice.scores.reshape(rows, -1).float()
    if choice.scores.grad_fn is not None and choice.scores.grad_fn.name().startswith("Softmax"):
        scores = scores.clamp(min=1e-37).log()  # linear in the logits, which makes wide margins exact too
    taken = choice.indices.numel() // rows
    best = scores.topk(min(taken + _RIVALS, scores.shape[-1])).values
    pairs = product(range(max(0, taken - _RIVALS), taken), range(taken, best.shape[-1]))
    return [best[:, inside] - best[:, outside] for inside, outside in pairs]
