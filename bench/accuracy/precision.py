"""A port's own arithmetic. None of it is shared with `reference` or `probe`, so its rounding is not theirs."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = 32
_LEVELS = {"q8": 255, "q4": 15}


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
    if precision in _LEVELS:
        matrices = [inner for part in text for inner in part.modules() if isinstance(inner, nn.Linear | nn.Embedding)]
        for weight in {matrix.weight for matrix in matrices}:
            for rows in weight.data.split(1024):
                rows.copy_(_affine(rows, _LEVELS[precision]))
        for matrix in matrices:
            if isinstance(matrix, nn.Linear):
                matrix.register_forward_pre_hook(lambda _, inputs: _in_8_bits(inputs[0]))
    return model


def _affine(weights: Tensor, levels: int) -> Tensor:
    """Even steps from each block's least to its greatest weight, as in Q4_1 and MLX. Our floors use Q8_0 and Q4_0."""
    blocks = weights.reshape(len(weights), -1, _BLOCK)
    least, greatest = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    step = ((greatest - least) / levels).clamp(min=1e-20)
    return (blocks - least).div_(step).round_().mul_(step).add_(least).flatten(-2)


def _in_8_bits(rows: Tensor) -> Tensor:
    blocks = rows.unflatten(-1, (-1, _BLOCK))
    step = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-20)
    return torch.round(blocks / step).mul_(step).flatten(-2)
