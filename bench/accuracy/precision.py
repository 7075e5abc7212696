"""A port's own arithmetic. None of it is shared with `reference` or `probe`, so its rounding is not theirs."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Rounding = Callable[[Tensor], Tensor]

_BLOCK = 32
_NEVER_QUANTISED = re.compile(r"\b(gate|router|shared_expert_gate|wpe)\b")  # routers, and learned positions


def converted(model: Any, precision: str) -> Any:
    """A copy of an f32 model that runs in torch's bf16 kernels, or with a bf16 tower and a quantised text model."""
    if precision == "f32":
        return model
    model = copy.deepcopy(model)
    text = [model.get_decoder(), model.lm_head]
    in_text = {weight for part in text for weight in part.parameters()}
    for weight in model.parameters():  # not the buffers: from_pretrained keeps the rope's frequencies in f32 too
        if precision == "bf16" or weight not in in_text:
            weight.data = weight.data.bfloat16()
    if precision in _QUANTISERS:
        quantise(text, _QUANTISERS[precision], in_8_bits)
    return model


def quantise(parts: list[Any], weights: Rounding, inputs: Rounding | None) -> None:
    """Rounds the rows of each matrix in place, and what they multiply in each call."""
    done: set[Tensor] = set()  # a head may be tied to the embedding table
    for path, module in (named for part in parts for named in part.named_modules()):
        matrices = {} if _NEVER_QUANTISED.search(path) else _matrices(module)
        for weight in matrices.keys() - done:
            done.add(weight)
            for matrix in matrices[weight].view(-1, *matrices[weight].shape[-2:]):
                for rows in matrix.split(1024):
                    rows.copy_(weights(rows.float()))
        if inputs and matrices and not isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(lambda _, given: (inputs(given[0].float()).type_as(given[0]), *given[1:]))


def _matrices(module: nn.Module) -> dict[Tensor, Tensor]:
    """A module's own matrices that split into whole blocks, each with a view whose last axis is the input's."""
    views: dict[Tensor, Tensor] = {}
    if isinstance(module, nn.Linear | nn.Embedding):
        views = {module.weight: module.weight.data}
    elif isinstance(module, Conv1D):
        views = {module.weight: module.weight.data.T}
    elif type(module).__name__.endswith("Experts"):
        is_transposed = getattr(module, "is_transposed", True)  # Llama 4's are, and don't say so
        stacks = [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]
        views = {weight: weight.data.mT if is_transposed else weight.data for weight in stacks}
    return {weight: view for weight, view in views.items() if view.shape[-1] % _BLOCK == 0}


def affine(weights: Tensor, levels: int, block: int = _BLOCK) -> Tensor:
    """Even steps from each block's least to its greatest weight, as in Q4_1 and MLX. Our floors use Q8_0 and Q4_0."""
    blocks = torch.unflatten(weights, -1, (-1, block))
    least, greatest = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    step = ((greatest - least) / levels).clamp(min=1e-20)
    return (blocks - least).div_(step).round_().mul_(step).add_(least).flatten(-2)


def _searched(weights: Tensor) -> Tensor:
    """4 bits with each block's range fitted by least squares, as in the K-quants. No simple rule gives these."""
    blocks = weights.reshape(len(weights), -1, _BLOCK)
    mean, lowest, highest = (of(blocks, -1, keepdim=True) for of in (torch.mean, torch.amin, torch.amax))
    step = ((highest - lowest) / 15.7).clamp(min=1e-20)
    least = (lowest + highest) / 2 - 7.5 * step
    for _ in range(3):
        levels = ((blocks - least) / step).round().clamp(0, 15)
        centred = levels - levels.mean(-1, keepdim=True)
        slope = (centred * blocks).sum(-1, keepdim=True) / centred.square().sum(-1, keepdim=True).clamp(min=1)
        step = slope.clamp(min=1e-20)
        least = mean - step * levels.mean(-1, keepdim=True)
    return (least + step * levels).flatten(-2)


def in_8_bits(rows: Tensor) -> Tensor:
    blocks = rows.unflatten(-1, (-1, _BLOCK))
    step = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-20)
    return torch.round(blocks / step).mul_(step).flatten(-2)


_QUANTISERS: dict[str, Rounding] = {
    "q8": partial(affine, levels=255),
    "q4": partial(affine, levels=15),
    "q4-searched": _searched,
}
