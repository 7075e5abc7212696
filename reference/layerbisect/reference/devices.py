"""Checks `--device`, and readies it for exact arithmetic."""

import torch

from .errors import InputError, notice


def device_map(device: str) -> str | None:
    """What transformers should load the model onto; None for the CPU."""
    if device == "auto" and not torch.accelerator.is_available():
        notice("--device auto: found no GPU, so running on the CPU")
        return None
    if device == "cpu":
        return None
    kind, _, index = device.partition(":")
    if device != "auto" and int(index or 0) >= (count := getattr(torch, kind).device_count()):
        raise InputError(f"--device {device}: torch {torch.__version__} finds {count} {kind} devices; try --device cpu")
    # By default, convolutions on a GPU round their f32 inputs to 10 bits.
    torch.backends.fp32_precision = "ieee"  # type: ignore[attr-defined]
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    return device


def settle_vector_math() -> None:
    """MKL learns the CPU at its first `sin`, `exp` or the like, which one thread must therefore call alone.

    A second thread that calls meanwhile may get a kernel that is right to 11 bits.
    """
    torch.ones(1).exp()
