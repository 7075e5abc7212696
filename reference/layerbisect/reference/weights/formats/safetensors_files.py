"""A quantised checkpoint in any of the usual schemes, or dequantised floats under the checkpoint's names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...arithmetic import Kernel
from ...errors import InputError, blame
from ...grids import E4M3
from ..entry import FLOATS, FP8, Entry, Files, Type
from .shards import Shards

_NO_WEIGHT = re.compile(r"\.([kvq]_(scale|zero_point)|inv_freq|position_ids)$")


def read(paths: list[Path]) -> Files:
    shards = Shards(paths)
    packed = []
    if not all(shards.type(name) in FLOATS or _NO_WEIGHT.search(name) for name in shards.unread):
        with blame(f"{shards.folder}: its quantised weights can't be read", "check its config.json"):
            packed = list(_packed(shards, shards.settings()))
    # MLX's converters rename, transpose and shift tensors as each of its models wants them.
    is_mlx = any(shards.metadata(path).get("format") == "mlx" for path in paths)
    entries = [*packed, *_floats(shards, is_rounding_known=bool(packed) or is_mlx)]
    return Files([replace(entry, is_layout_known=not is_mlx) for entry in entries])


def _packed(shards: Shards, settings: dict[str, Any]) -> Iterator[Entry]:
    if any(shards.type(name) == "U32" for name in shards.unread):
        from .mlx_files import entries

        yield from entries(shards, settings)
    elif settings.get("quant_method") == "compressed-tensors" or shards.stems(".qweight"):
        from . import packed_files

        yield from packed_files.gptq_or_awq(shards, settings)
        yield from packed_files.compressed_tensors(shards, settings)
    yield from _mxfp4(shards)
    yield from _fp8(shards, settings)


def _floats(shards: Shards, is_rounding_known: bool) -> Iterator[Entry]:
    for name in shards.unread:
        if (stored := shards.type(name)) in FLOATS and not _NO_WEIGHT.search(name):
            kind, kernel = (FLOATS[stored], Kernel(None, is_half=True)) if is_rounding_known else (None, None)
            yield Entry(name, shards.shape(name), kind, partial(_widened, shards, name), kernel)
        elif name.endswith(("weight", "weight_packed")):
            advice = "--weights wants dequantised values, or the folder of an MLX, fp8, compressed-tensors, AWQ, GPTQ"
            raise InputError(f"{shards.path(name)}: {name} is stored as {stored}; {advice} or MXFP4 checkpoint")


def _widened(shards: Shards, name: str) -> Tensor:
    return shards[name].float()


def _mxfp4(shards: Shards) -> Iterator[Entry]:
    """Stacked experts, as gpt-oss has them."""

    def dequantise(stem: str) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(shards[f"{stem}_blocks"], shards[f"{stem}_scales"], dtype=torch.float32)

    for stem in shards.stems("_blocks"):
        experts, outputs, blocks, size = shards.shape(f"{stem}_blocks")
        parts, kind = [f"{stem}_blocks", f"{stem}_scales"], Type("MXFP4", bits=4, block=2 * size)
        yield shards.entry(stem, parts, (experts, 2 * size * blocks, outputs), kind, partial(dequantise, stem))


def _fp8(shards: Shards, settings: dict[str, Any]) -> Iterator[Entry]:
    """With a scale for the tensor, for each row or for each block. Both names of the scale multiply."""
    block = settings.get("weight_block_size")
    for name in [name for name in shards.unread if shards.type(name) in FP8]:
        if name.endswith(("_scale", "_scale_inv")):  # of a scheme that we don't know
            continue
        stem = name.removesuffix("weight")
        scales = [scale for scale in (f"{name}_scale_inv", f"{name}_scale", f"{stem}scale") if scale in shards]
        fixed = [scale for scale in (f"{stem}input_scale", f"{stem}activation_scale") if scale in shards]
        step = float(shards[fixed[0]].max()) * 448 / E4M3.levels if fixed else None
        inputs = replace(E4M3, block=block[-1] if block else None, step=step)
        values = partial(_scaled, shards, name, scales, block)
        yield shards.entry(name, [name, *scales, *fixed], shards.shape(name), FP8[shards.type(name)], values, inputs)


def _scaled(shards: Shards, name: str, scales: list[str], block: list[int] | None) -> Tensor:
    values = shards[name].float()
    if not scales:
        return values
    scale = shards[scales[0]]
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
    scale = scale.reshape(*scale.shape, *[1] * (values.ndim - scale.ndim))
    for axis in (-2, -1):
        if (count := scale.shape[axis]) not in (1, size := values.shape[axis]):
            scale = scale.repeat_interleave(block[axis] if block else -(-size // count), axis).narrow(axis, 0, size)
    return values * scale
