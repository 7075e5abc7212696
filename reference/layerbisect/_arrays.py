"""What we need of an engine's arrays, be they torch's, MLX's or NumPy's. Imports neither engine."""

import sys
from typing import Any

import numpy as np

_NUMPY_FLOATS = ("float16", "float32", "float64")


def is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "reshape")


def type_name(values: Any) -> str:
    """Such as `bfloat16`."""
    return str(values.dtype).rpartition(".")[2]


def is_float(values: Any) -> bool:
    return "float" in type_name(values)


def as_f32(values: Any) -> Any:
    """Stays on its device."""
    if hasattr(values, "detach"):
        return values.float()
    return values.astype(sys.modules["mlx.core"].float32 if is_mlx(values) else np.float32)


def copied(values: Any) -> Any:
    """A copy that the engine can't overwrite."""
    return values.detach().cpu().clone() if hasattr(values, "detach") else np.array(to_numpy(values))


def to_numpy(values: Any) -> np.ndarray:
    """A float type that NumPy lacks becomes float32. The result may share the engine's memory."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    if is_array(values) and is_float(values) and type_name(values) not in _NUMPY_FLOATS:
        values = as_f32(values)
    return np.asarray(values.numpy() if hasattr(values, "detach") else values)


def is_mlx(value: Any) -> bool:
    """Whether it is one of MLX's arrays or modules."""
    return any(kind.__module__.startswith("mlx.") for kind in type(value).__mro__)
