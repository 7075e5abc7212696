"""What `mlx_lm.convert -q` and `mlx_vlm.convert -q` write. MLX itself dequantises it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..entry import FP8, Entry, Type
from .shards import Shards


def entries(shards: Shards, settings: dict[str, Any]) -> Iterator[Entry]:
    if "bits" not in settings:
        raise InputError(f"{shards.folder}: has packed weights, but no config.json that gives their `quantization`")
    for stem in shards.stems(".scales"):
        own = settings[stem] if isinstance(settings.get(stem), dict) else settings
        bits, mode = own["bits"], own.get("mode", "affine")
        *outer, words = shards.shape(f"{stem}.weight")
        shape = (*outer, words * 32 // bits)
        block = shape[-1] // shards.shape(f"{stem}.scales")[-1]
        name = f"{bits}-bit rounding" if mode == "affine" else mode
        kind = FP8["F8_E4M3"] if mode == "mxfp8" else Type(name, bits=bits, block=block)
        parts = [f"{stem}.{part}" for part in ("weight", "scales", "biases")]
        yield shards.entry(parts[0], parts, shape, kind, partial(_dequantise, shards, parts, block, bits, mode))


def _dequantise(shards: Shards, parts: list[str], block: int, bits: int, mode: str) -> Tensor:
    try:
        import mlx.core as mx
    except ImportError as error:
        raise InputError(f"{shards.folder}: MLX is needed to read it; run pip install 'layerbisect[mlx]'") from error
    stored = [shards[part] for part in parts if part in shards]
    packed, scales, *biases = (mx.array((own.float() if own.is_floating_point() else own).numpy()) for own in stored)
    values = mx.dequantize(packed, scales, biases[0] if biases else None, block, bits, mode, stream=mx.cpu)
    return torch.from_numpy(np.array(values.astype(mx.float32, stream=mx.cpu)))
