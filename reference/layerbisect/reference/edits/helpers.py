"""What rewritten source calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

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
    """Pairs the channels the other way. The ways are neighbours (2i, 2i + 1) and halves (i, i + n/2)."""
    call = _RopeCall.of(rope, args, kwargs)
    turned = call.channels_reached(args[0], lambda table: table * torch.nan)
    first_unknown = args[0].index_fill(-1, turned[0], torch.nan)
    pairs_neighbours = turned[1] in call.channels_reached(first_unknown, lambda table: table)
    return call.turning(turned, (turned.view(2, -1) if pairs_neighbours else turned.view(-1, 2)).T.flatten())


def rope_with_other_span(rope: Any, *args: Any, **kwargs: Any) -> Any:
    """A rope that turns a part of each head takes its start, or the start of each half. This takes the other."""
    call, width = _RopeCall.of(rope, args, kwargs), args[0].shape[-1]
    turned = call.channels_reached(args[0], lambda table: table.where((table == 0) | (table == 1), torch.nan))
    run = torch.arange(len(turned), device=turned.device)
    in_halves = run + (run >= len(run) // 2) * (width - len(run)) // 2
    return call.turning(turned, in_halves if torch.equal(turned, run) else run)


def rope_along_heads(rope: Any, *args: Any, **kwargs: Any) -> Any:
    """The tables must have a row for each head."""
    call = _RopeCall(rope, 2 if args[1].ndim == args[0].ndim else 1, args, kwargs)

    def turned(heads: Tensor) -> Tensor:
        count = heads.shape[kwargs.get("unsqueeze_dim", 1)]
        return call.on(heads.transpose(1, 2), lambda table: table[..., :count, :]).transpose(1, 2)

    return turned(args[0]) if call.count == 1 else tuple(map(turned, args[:2]))


@dataclass(frozen=True)
class _RopeCall:
    """A call of a function that rotates its first one or two arguments. What it does is found by following NaNs."""

    rope: Any
    count: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, rope: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        return cls(rope, 1 if isinstance(rope(*args, **kwargs), Tensor) else 2, args, kwargs)

    def on(self, heads: Tensor, edit_table: Callable[[Tensor], Tensor]) -> Tensor:
        def edited(value: Any) -> Any:
            return edit_table(value) if _is_table(value) else value

        named = {name: edited(value) for name, value in self.kwargs.items()}
        result = self.rope(*[heads] * self.count, *map(edited, self.args[self.count :]), **named)
        return result if isinstance(result, Tensor) else result[0]

    def channels_reached(self, heads: Tensor, edit_table: Callable[[Tensor], Tensor]) -> Tensor:
        return self.on(heads, edit_table).isnan().flatten(0, -2).any(0).nonzero()[:, 0]

    def turning(self, own: Tensor, others: Tensor) -> Any:
        """Turns the `others` channels in place of the rope's `own`."""
        channels = torch.arange(self.args[0].shape[-1], device=own.device)
        order = channels.index_copy(0, own, others)
        order[~torch.isin(channels, own)] = channels[~torch.isin(channels, others)]
        heads = (each[..., order] for each in self.args[: self.count])
        outputs, back = self.rope(*heads, *self.args[self.count :], **self.kwargs), order.argsort()
        return outputs[..., back] if self.count == 1 else tuple(each[..., back] for each in outputs)


def _is_table(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
