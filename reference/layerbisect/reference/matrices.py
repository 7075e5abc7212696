"""Which weights of a model are the matrices that an engine quantises, and along which axis they take their input."""

import re
from collections.abc import Callable, Set

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_VALUES_AT_ONCE = 1 << 18  # which stay in the CPU's cache through all of a quantiser's passes
_OUTPUT_NAMES = ("down", "w2", "output")  # of the matrix that leads from an expert back to the residual
# Outside the layers and the text model, these belong to the tower itself or never see a picture.
_NO_PROJECTOR = re.compile(r"patch_emb|\.embeddings\.|vit_merger|audio|speech|apm|tts")
_BARE_AXES = {"in_proj_weight": -1, "proj": -2}  # of torch's own attention, and of a resampler


def matrices(module: nn.Module, hidden_size: int) -> dict[Tensor, int]:
    """The input axis of each linear layer's weight, embedding table and stack of experts in `module`.

    A router's bare weight, convolutions, norms and biases are not among them: engines keep those unquantised.
    """
    axes: dict[Tensor, int] = {}
    for path, part in module.named_modules():
        if isinstance(part, nn.Linear | nn.Embedding):
            axes[part.weight] = -1
        elif isinstance(part, Conv1D):
            axes[part.weight] = -2
        elif "expert" in f"{path} {type(part).__name__}".lower():
            axes |= _experts(part, hidden_size)
    return axes


def projector(model: nn.Module, others: Set[Tensor]) -> dict[Tensor, int]:
    """The input axis of each matrix between the tower and the text model. `others` are the weights of those two."""
    linears = {part.weight for part in model.modules() if isinstance(part, nn.Linear)}
    axes: dict[Tensor, int] = {}
    for name, weight in model.named_parameters():
        axis = -1 if weight in linears else _BARE_AXES.get(name.rpartition(".")[2])
        if axis and weight.ndim == 2 and weight not in others and not _NO_PROJECTOR.search(name):
            axes[weight] = axis
    return axes


def quantised(weight: Tensor, axis: int, quantise: Callable[[Tensor], Tensor]) -> Tensor:
    """`weight` in f32 after a round trip through `quantise`, whose blocks lie along `axis`."""
    by_output = weight.detach().movedim(axis, -1)
    rows, count = by_output.flatten(0, -2), max(1, _VALUES_AT_ONCE // by_output.shape[-1])
    rounded = rows.new_empty(rows.shape, dtype=torch.float32)
    for part, place in zip(rows.split(count), rounded.split(count), strict=True):
        place.copy_(quantise(part))
    return rounded.view(by_output.shape).movedim(-1, axis).contiguous()


def _experts(part: nn.Module, hidden_size: int) -> dict[Tensor, int]:
    weights = {
        name: weight for name, weight in part.named_parameters(recurse=False) if weight.ndim > 1 and "bias" not in name
    }
    stacks = {name: weight for name, weight in weights.items() if weight.ndim == 3}
    is_transposed = getattr(part, "is_transposed", None)
    if is_transposed is None:
        is_transposed = any(_takes_input_first(name, weight, hidden_size) for name, weight in stacks.items())
    if stacks:
        return dict.fromkeys(stacks.values(), -2 if is_transposed else -1)
    # All experts one below the other in one matrix, whose rows are as long as the residual.
    return {weight: -2 if name.startswith(_OUTPUT_NAMES) else -1 for name, weight in weights.items()}


def _takes_input_first(name: str, weight: Tensor, hidden_size: int) -> bool:
    """Whether a stack is plainly experts x inputs x outputs, going by which side has the residual's width."""
    first, second = (size == hidden_size for size in weight.shape[1:])
    if name.startswith(_OUTPUT_NAMES):
        return second and not first
    return name != "weight" and first and not second
