"""Low-precision arithmetic, computed in f32 so that it is fast on any CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .grids import Grid

HALF_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
# The products that an engine has quantised kernels for, each with the place of the rows. The matrix comes next.
_LINEAR_INPUTS = {
    functional.linear: 0,
    functional.grouped_mm: 0,
    torch._grouped_mm: 0,
    torch.addmm: 1,
    torch.bmm: 0,
    torch.matmul: 0,
    Tensor.matmul: 0,
    Tensor.__matmul__: 0,
}
PRODUCTS = {
    *_LINEAR_INPUTS,
    functional.conv1d,
    functional.conv2d,
    functional.conv3d,
    functional.scaled_dot_product_attention,
    torch.mm,
    torch.baddbmm,
    Tensor.baddbmm,
}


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


class RoundedInputs(TorchFunctionMode):
    """Rounds the rows that a matrix multiplies to the grid that `grid_of` gives for it."""

    def __init__(self, grid_of: Callable[[Tensor], Grid | None]) -> None:
        super().__init__()
        self._grid_of = grid_of

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return function(*with_rounded_input(function, args, self._grid_of, Grid.rounded), **(kwargs or {}))


def with_rounded_input(
    function: Callable[..., Any],
    args: Any,
    grid_of: Callable[[Tensor], Grid | None],
    to_grid: Callable[[Grid, Tensor], Tensor],
) -> Any:
    """The arguments of a call as a quantised kernel sees them."""
    place = _LINEAR_INPUTS.get(function)
    if place is None or len(args) < place + 2 or (grid := grid_of(args[place + 1])) is None:
        return args
    rows = args[place]
    # The rounding counts as a constant, since the margins of routes need the gradient.
    rounded = to_grid(grid, rows.detach()).to(rows.dtype)
    return (*args[:place], rounded + (rows - rows.detach()) if rows.requires_grad else rounded, *args[place + 1 :])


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
