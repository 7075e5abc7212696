"""What rewritten source calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": lambda x: x.float().softmax(-1).to(x.dtype),
    "softplus": functional.softplus,
    "exp": torch.exp,
}


def function(name: str, values: Tensor) -> Tensor:
    return FUNCTIONS[name](values)


def exchanged(parts: Any, first: int, second: int) -> list[Any]:
    others = list(parts)
    others[first], others[second] = parts[second], parts[first]
    return others


def reshaped(values: Tensor, method: str, /, *args: Any, **kwargs: Any) -> Tensor:
    return values.reshape(getattr(values, method)(*args, **kwargs).shape)


def tiled(values: Tensor, method: str, /, *args: Any, **kwargs: Any) -> Tensor:
    shape = getattr(values, method)(*args, **kwargs).shape
    return values.repeat([new // old for new, old in zip(shape, values.shape, strict=True)])


def with_axes_in_order(values: Tensor, order: str) -> Tensor:
    return values.permute(list(map(int, order))).reshape(values.shape)


def mirrored(values: Tensor) -> Tensor:
    return values.flip(list(range(values.ndim)))


def rope_with_other_pairs(rope: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that rotates its first one or two arguments, with channels paired the other way.

    The ways are neighbours (2i, 2i + 1) and halves (i, i + n/2). What the function does is found by following NaNs.
    """
    unknown = torch.full_like(args[0], torch.nan)
    outputs = rope(*args, **kwargs)
    count = 1 if isinstance(outputs, Tensor) else 2

    def spread(rows: Tensor, tables: Callable[[Any], Any]) -> Tensor:
        named = {name: tables(value) for name, value in kwargs.items()}
        result = rope(rows, *args[1:count], *map(tables, args[count:]), **named)
        return torch.isnan(result if count == 1 else result[0]).flatten(0, -2).any(0)

    rotated = spread(args[0], _as_nan).nonzero()[:, 0]
    first_unknown = torch.where(torch.arange(unknown.shape[-1], device=unknown.device) == rotated[0], unknown, args[0])
    pairs_neighbours = bool(spread(first_unknown, lambda table: table)[rotated[1]])
    order = torch.arange(args[0].shape[-1], device=rotated.device)
    order[rotated] = (rotated.view(2, -1) if pairs_neighbours else rotated.view(-1, 2)).T.flatten()
    outputs = rope(*(rows[..., order] for rows in args[:count]), *args[count:], **kwargs)
    back = order.argsort()
    return outputs[..., back] if count == 1 else tuple(rows[..., back] for rows in outputs)


def _as_nan(table: Any) -> Any:
    is_table = isinstance(table, Tensor) and (table.is_floating_point() or table.is_complex())
    return table * torch.nan if is_table else table
