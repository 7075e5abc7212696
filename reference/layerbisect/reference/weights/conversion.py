"""What llama.cpp's converter does to a tensor besides quantising it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .names import is_text

_PAIRED_ROPE = ("llama", "minicpm")
_NORMS_FROM_ZERO = ("gemma", "qwen35")


@dataclass(frozen=True)
class Change:
    undo: Callable[[Tensor], Tensor]
    if_skipped: str


def changes_of(name: str, architecture: str, config: Any) -> list[Change]:
    """In the order in which they are undone."""
    changes = []
    if architecture in _PAIRED_ROPE and (size := rotated_head_size(name, config)):
        problem = (
            "is permuted: its rows are in the checkpoint's order, but llama.cpp wants each head's halves interleaved"
        )
        changes.append(Change(partial(to_halves, size=size), problem))
    if architecture.startswith("qwen35") and "linear_attn" in name:
        if not name.endswith("norm.weight"):
            problem = "is permuted: its value heads are in the checkpoint's order, but llama.cpp wants them tiled"
            changes.append(Change(partial(_group_value_heads, name=name, config=config), problem))
        if name.endswith("A_log"):
            changes.append(Change(lambda values: (-values).log(), "holds A_log, but llama.cpp wants -exp(A_log)"))
    elif architecture.startswith(_NORMS_FROM_ZERO) and is_text(name) and name.endswith("norm.weight"):
        changes.append(Change(lambda values: values - 1, "is shifted by 1: it lacks the 1 that llama.cpp wants added"))
    return changes


def rotated_head_size(name: str, config: Any) -> int | None:
    """The size of a head, for the tensors that make the text model's q and k."""
    if not is_text(name) or not (".q_proj." in name or ".k_proj." in name):
        return None
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def to_halves(values: Tensor, size: int) -> Tensor:
    """Takes each head's even rows, then its odd ones."""
    return values.reshape(len(values) // size, size // 2, 2, -1).transpose(1, 2).reshape(values.shape)


def _group_value_heads(values: Tensor, name: str, config: Any) -> Tensor:
    """The checkpoint keeps the value heads of one key head together; llama.cpp takes one of each in turn."""
    groups, axis = config.linear_num_key_heads, int("out_proj" in name)
    first = 2 * groups * config.linear_key_head_dim if "in_proj_qkv" in name or "conv1d" in name else 0
    order = torch.arange(values.shape[axis])
    tiled = order[first:].view(config.linear_num_value_heads // groups, groups, -1)
    return values.index_select(axis, torch.cat([order[:first], tiled.transpose(0, 1).flatten()]))
