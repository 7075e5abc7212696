"""compressed-tensors, which its own library dequantises, and GPTQ and AWQ, whose bits it unpacks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.utils.match import match_name
from torch import Tensor

from ...errors import InputError
from ...grids import E2M1, E4M3, Grid
from ..entry import FP8, Entry, Type
from .shards import Shards

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbouring outputs lies in their word
_OF_WEIGHT = ("weight_packed", "weight", "weight_scale", "weight_global_scale", "weight_zero_point", "weight_shape")
_OF_INPUT = ("input_scale", "input_global_scale", "input_zero_point")


def gptq_or_awq(shards: Shards, settings: dict[str, Any]) -> Iterator[Entry]:
    for stem in shards.stems(".qweight"):
        parts = [f"{stem}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")]
        (words, columns), (_, zero_words), (groups, outputs) = map(shards.shape, parts[:3])
        bits, is_gptq = 32 * zero_words // outputs, columns == outputs  # AWQ packs the outputs, and GPTQ the inputs
        if not is_gptq and (bits != 4 or str(settings.get("version", "gemm")).lower() != "gemm"):
            raise InputError(f"{shards.folder}: of AWQ's layouts, only the usual 4-bit `gemm` can be read")
        inputs = 32 * words // bits if is_gptq else words
        block = settings["group_size"] if settings.get("group_size", 0) > 0 else inputs
        block = block if -(-inputs // block) == groups else inputs // groups  # a layer may have settings of its own
        read = partial(_gptq, has_low_zeros=_has_low_zeros(settings)) if is_gptq else _awq
        kind = Type.of_bits(bits, block, is_calibrated=True)
        values = partial(read, shards, parts, (inputs, outputs), bits, block)
        yield shards.entry(f"{stem}.weight", parts, (outputs, inputs), kind, values)


def _has_low_zeros(settings: dict[str, Any]) -> bool:
    """GPTQ's first format stores each zero point less 1."""
    if settings.get("quant_method") == "auto-round":
        packing = settings.get("packing_format", "")
        return "gptq" in packing and "gptqmodel" not in packing
    return bool(settings.get("checkpoint_format", settings.get("format")) != "gptq_v2")


def _gptq(
    shards: Shards, parts: list[str], shape: tuple[int, int], bits: int, block: int, has_low_zeros: bool
) -> Tensor:
    scales = shards[parts[2]].float()
    levels = unpack_from_int32(shards[parts[0]], bits, torch.Size(shape), packed_dim=0).float()
    zeros = unpack_from_int32(shards[parts[1]], bits, scales.shape).float() + has_low_zeros
    groups = shards[parts[3]].long() if parts[3] in shards else torch.arange(shape[0]) // block
    values: Tensor = (levels - zeros[groups]) * scales[groups]
    return values.T


def _awq(shards: Shards, parts: list[str], shape: tuple[int, int], bits: int, block: int) -> Tensor:
    def unpacked(name: str) -> Tensor:
        levels: Tensor = unpack_from_int32(packed := shards[name], bits, torch.Size([len(packed), shape[1]]))
        return torch.unflatten(levels, 1, (-1, 8))[..., _AWQ_ORDER].flatten(1).float()

    groups = torch.arange(shape[0]) // block
    return ((unpacked(parts[0]) - unpacked(parts[1])[groups]) * shards[parts[2]].float()[groups]).T


def compressed_tensors(shards: Shards, settings: dict[str, Any]) -> Iterator[Entry]:
    groups = settings.get("config_groups") or {}
    schemes = [QuantizationScheme.model_validate(group) for group in groups.values() if group.get("weights")]
    for stem in shards.stems(".weight_scale") if schemes else []:
        # A target is a module's name, a pattern or a class, and the files don't show classes.
        by_name = [each for each in schemes if any(match_name(stem, target) for target in each.targets)]
        by_class = [each for each in schemes if ("Embedding" if "embed" in stem else "Linear") in each.targets]
        scheme = [*by_name, *by_class, *schemes][0]
        parts = [f"{stem}.{part}" for part in (*_OF_WEIGHT, "weight_g_idx", *_OF_INPUT) if f"{stem}.{part}" in shards]
        shape, values = _shape(shards, stem, scheme.weights.num_bits), partial(_decompress, shards, stem, scheme)
        inputs = _inputs(shards, stem, scheme.input_activations)
        yield shards.entry(f"{stem}.weight", parts, shape, _type(scheme.weights), values, inputs)


def _shape(shards: Shards, stem: str, bits: int) -> tuple[int, ...]:
    if f"{stem}.weight_packed" not in shards:
        return shards.shape(f"{stem}.weight")
    if f"{stem}.weight_shape" in shards:
        return tuple(shards[f"{stem}.weight_shape"].tolist())
    *outer, size = shards.shape(f"{stem}.weight_packed")
    return (*outer, size * 8 // bits)


def _decompress(shards: Shards, stem: str, scheme: Any) -> Tensor:
    state = {part: shards[f"{stem}.{part}"] for part in _OF_WEIGHT if f"{stem}.{part}" in shards}
    if state["weight_scale"].dtype in (torch.float16, torch.bfloat16):  # the result takes the type of the scales
        state["weight_scale"] = state["weight_scale"].float()
    is_packed_int = "weight_packed" in state and scheme.weights.type == "int"
    form = "pack-quantized" if is_packed_int else infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(form if "weight_packed" in state else "naive-quantized")
    if f"{stem}.weight_g_idx" not in shards:
        values: Tensor = compressor.decompress(state, scheme)["weight"]
        return values
    # Groups in the order of the activations, which the library no longer reads: each column becomes its own group.
    groups = shards[f"{stem}.weight_g_idx"].long()
    state |= {part: state[part][:, groups] for part in ("weight_scale", "weight_zero_point") if part in state}
    by_column = scheme.model_copy(update={"weights": scheme.weights.model_copy(update={"group_size": 1})})
    values = compressor.decompress(state, by_column)["weight"]
    return values


def _type(weights: Any) -> Type:
    if weights.type == "float" and weights.num_bits == 8:
        return FP8["F8_E4M3"]
    block = weights.group_size if "group" in weights.strategy else None if weights.strategy == "channel" else 0
    return Type.of_bits(weights.num_bits, block, is_calibrated=True)


def _inputs(shards: Shards, stem: str, rounding: Any) -> Grid | None:
    if rounding is None:
        return None
    if rounding.type == "float":
        grid, largest = (E4M3, 448) if rounding.num_bits > 4 else (E2M1, 6)
    else:
        grid = Grid(largest := 2 ** (rounding.num_bits - 1) - 1)
    if rounding.dynamic or f"{stem}.input_scale" not in shards:
        return replace(grid, block=rounding.group_size)
    step = float(shards[f"{stem}.input_scale"].max()) * largest / grid.levels
    # With a zero point, all of the levels may lie on one side.
    return replace(grid, step=step, levels=grid.levels * (1 if rounding.symmetric else 2))
