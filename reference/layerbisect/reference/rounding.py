"""Low-precision arithmetic, computed in f32 so that it is fast on any CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

BLOCK = 32
HALF_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
_GROUPED_PRODUCTS = {functional.grouped_mm, torch._grouped_mm}
PRODUCTS = {
    *_GROUPED_PRODUCTS,
    functional.linear,
    functional.conv1d,
    functional.conv2d,
    functional.conv3d,
    functional.scaled_dot_product_attention,
    torch.matmul,
    torch.mm,
    torch.bmm,
    torch.addmm,
    torch.baddbmm,
    Tensor.baddbmm,
    Tensor.matmul,
    Tensor.__matmul__,
}


def q8(values: Tensor, block: int = BLOCK) -> Tensor:
    """A round trip through llama.cpp's Q8_0: each block has an f16 scale, and its largest value becomes ±127."""
    blocks = values.float().unflatten(-1, (-1, block))
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    scaled = blocks * _inverse(scale)
    steps = scaled.abs().add_(0.5).floor_().copysign_(scaled)  # halves go away from zero
    return _restored(steps, scale)


def q4(values: Tensor) -> Tensor:
    """A round trip through Q4_0: the value that is furthest from zero becomes -8, and the others -8 to 7."""
    blocks = values.float().unflatten(-1, (-1, BLOCK))
    scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    steps = (blocks * _inverse(scale)).add_(8.5).floor_().clamp_(max=15).sub_(8)
    return _restored(steps, scale)


QUANTISERS: dict[str, Callable[[Tensor], Tensor]] = {"q8": q8, "q4": q4}


def _restored(steps: Tensor, scale: Tensor) -> Tensor:
    return steps.mul_(scale.half().float()).flatten(-2)


def _inverse(scale: Tensor) -> Tensor:
    return torch.where(scale == 0, 0, 1 / scale)


class ProductsInF32(TorchFunctionMode):
    """Computes each half-precision matrix product in f32 and rounds the result.

    That is what GPU kernels do. The CPU's own half-precision kernels can be ten times slower than f32.
    It also lets a product or a norm mix the types, as it must where a table that the model makes itself stays f32.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        half = half_type(function, args, kwargs)
        return function(*args, **kwargs) if half is None else in_f32(function, args, kwargs).to(half)


class GroupedInputsInQ8(TorchFunctionMode):
    """Rounds the rows that stacked experts multiply, as a hook does for the input of a linear layer."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _GROUPED_PRODUCTS and args[0].dtype == torch.float32 and args[0].shape[-1] % BLOCK == 0:
            args = (q8(args[0]), *args[1:])
        return function(*args, **(kwargs or {}))


def half_type(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    """The type that this call's result is rounded to, if it is one that must be computed in f32."""
    if (function not in PRODUCTS and function is not functional.layer_norm) or "out" in kwargs:
        return None
    floats = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point()]
    half = next((each for each in floats if each.dtype in HALF_TYPES.values()), None)
    is_mixed = any(each.dtype == torch.float32 for each in floats)
    return half.dtype if half is not None and (is_mixed or function in PRODUCTS) else None


def in_f32(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], widen: Callable[[Tensor], Tensor] = Tensor.float
) -> Tensor:
    def wide(value: Any) -> Any:
        return widen(value) if isinstance(value, Tensor) and value.dtype in HALF_TYPES.values() else value

    result: Tensor = function(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()})
    return result
