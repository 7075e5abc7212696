"""Faster matrix products on the CPU for a few rows, which is all that a search on a prompt's first rows has.

torch hands MKL the weights as the second operand, which MKL repacks. For four rows that takes three times as long as
the product itself. These kernels take the place of torch's own, so modes and autograd see the same operations.
"""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_Kernel = Callable[..., Tensor | None]  # None leaves the call to torch's own

_FEW_WEIGHTS = 1 << 16  # under this many, a detour through Python costs more than it saves
_FEW_ROWS = 32


def would_gain(model: torch.nn.Module) -> bool:
    """In a tiny model every product would only pay for the detour."""
    return any(map(_are_many, model.parameters()))


def install() -> torch.library.Library:
    """They hold for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    kernels: dict[str, _Kernel] = {"mm": _product, "addmm": _product_with_bias, "_grouped_mm": _product_by_expert}
    for name, kernel in kernels.items():
        usual = torch.library.get_kernel(f"aten::{name}", "CPU")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            library.impl(name, partial(_or_usual, kernel, usual), "CPU", with_keyset=True, allow_override=True)
    return library


def _or_usual(kernel: _Kernel, usual: Any, keys: Any, *args: Any, **options: Any) -> Any:
    output = None if options else kernel(*args)
    return usual.call_boxed(keys, *args, **options) if output is None else output


def _product(rows: Tensor, weights: Tensor) -> Tensor | None:
    if _would_gain_on(weights) and rows.ndim == weights.ndim == 2 and len(rows) <= _FEW_ROWS:
        return _with_weights_first(rows, weights).contiguous()
    return None


def _product_with_bias(bias: Tensor, rows: Tensor, weights: Tensor) -> Tensor | None:
    output = _product(rows, weights)
    return None if output is None else output.add_(bias)


def _product_by_expert(rows: Tensor, experts: Tensor, ends: Tensor | None = None, *others: Any) -> Tensor | None:
    if ends is None or others or (rows.ndim, experts.ndim) != (2, 3) or not _would_gain_on(experts):
        return None
    output = rows.new_zeros(len(rows), experts.shape[2])
    for weights, (first, end) in zip(experts, pairwise([0, *ends.tolist()]), strict=True):
        if end > first:
            output[first:end] = _with_weights_first(rows[first:end], weights)
    return output


def _with_weights_first(rows: Tensor, weights: Tensor) -> Tensor:
    """With `out` it is another operation to torch, which still has its own kernel."""
    return torch.mm(weights.T, rows.T, out=rows.new_empty(weights.shape[1], len(rows))).T


def _would_gain_on(weights: Tensor) -> bool:
    return weights.dtype == torch.float32 and _are_many(weights)


def _are_many(weights: Tensor) -> bool:
    return weights.shape[-2:].numel() >= _FEW_WEIGHTS
