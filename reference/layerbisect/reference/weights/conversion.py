"""What llama.cpp's converter does to a tensor besides quantising it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .entry import Slot

_PAIRED_ROPE = ("llama", "minicpm", "granite", "granitemoe")
_TILED_HEADS = ("qwen35", "qwen35moe")
_NORMS_FROM_ZERO = ("gemma", "gemma2", "gemma3", *_TILED_HEADS)
# The architectures of which this file has every step. In any other, a step that can be undone is taken as meant.
KNOWN_ARCHITECTURES = (*_PAIRED_ROPE, *_NORMS_FROM_ZERO, "qwen2", "qwen3", "qwen3moe", "qwen3vl")


@dataclass(frozen=True)
class Change:
    undo: Callable[[Tensor], Tensor]
    if_skipped: str


def changes_of(slot: Slot, architecture: str | None, config: Any) -> list[Change]:
    """In the order in which they are undone."""
    changes, name = [], slot.name
    if architecture in _PAIRED_ROPE and (size := rotated_head_size(slot, config)):
        problem = (
            "is permuted: its rows are in the checkpoint's order, but llama.cpp wants each head's halves interleaved"
        )
        changes.append(Change(partial(to_halves, size=size), problem))
    if architecture in _TILED_HEADS and "linear_attn" in name:
        if not name.endswith("norm.weight"):
            problem = "is permuted: its value heads are in the checkpoint's order, but llama.cpp wants them tiled"
            changes.append(Change(partial(_group_value_heads, name=name, config=config), problem))
    elif architecture in _NORMS_FROM_ZERO and slot.is_text and name.endswith("norm.weight"):
        changes.append(Change(lambda values: values - 1, "is shifted by 1: it lacks the 1 that llama.cpp wants added"))
    if architecture is not None and name.endswith("A_log"):
        changes.append(Change(lambda values: (-values).log(), "holds A_log, but llama.cpp wants -exp(A_log)"))
    return changes


def rotated_head_size(slot: Slot, config: Any) -> int | None:
    """The size of a head, for the tensors that make the text model's q and k."""
    if not slot.is_text or not (".q_proj." in slot.name or ".k_proj." in slot.name):
        return None
    size = int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
    return size if size % 2 == 0 and len(slot.weight) % size == 0 else None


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
