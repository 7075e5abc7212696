"""Engines of each precision, made of transformers' modules. They share no rounding with `reference` or `probe`."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache
from transformers.pytorch_utils import Conv1D

from ..accuracy.precision import Rounding, affine, in_8_bits, quantise

_TYPES = {"f16": torch.float16, "q8": torch.float32, "q4": torch.float32, "f16-cache": torch.float32}
_CACHES: dict[str, Rounding] = {"f16-cache": Tensor.half, "8-bit-cache": in_8_bits}
_MLX_GROUP = 64


def load(checkpoint: Path, engine: str) -> Any:
    has_tower = hasattr(AutoConfig.from_pretrained(checkpoint), "vision_config")
    kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    # Granite's unscaled scores overflow f16, so there they stay inside one kernel, as they do in engines.
    kernels = {"attn_implementation": "sdpa" if engine == "f16" else "eager", "experts_implementation": "eager"}
    model: Any = kind.from_pretrained(checkpoint, dtype=_TYPES.get(engine, torch.bfloat16), **kernels)
    model.requires_grad_(False)
    decoder = model.get_decoder() if has_tower else model.base_model
    layers = [part for part in decoder.children() if isinstance(part, nn.ModuleList)]
    levels = 255 if "8" in engine else 15
    if engine in ("fp8", "int8"):
        rounding = _fp8 if engine == "fp8" else _int8
        quantise(layers, rounding, rounding)
    elif engine in ("q8", "q4"):
        quantise([decoder, model.lm_head], partial(affine, levels=levels), in_8_bits)
    elif engine in ("bf16-8-bit", "bf16-4-bit"):
        quantise([decoder, model.lm_head], partial(affine, levels=levels, block=_MLX_GROUP), None)
    if model.dtype != torch.float32:
        for module in model.modules():
            if isinstance(module, nn.Linear | Conv1D):
                vars(module)["forward"] = partial(_summed_in_f32, module)
    return model


def cache(model: Any, engine: str) -> Any:
    rounding = _CACHES.get(engine, lambda values: values)

    class Rounded(DynamicCache):
        def update(self, key_states: Tensor, value_states: Tensor, *others: Any, **named: Any) -> Any:
            keys, values = (rounding(each.float()).type_as(each) for each in (key_states, value_states))
            return super().update(keys, values, *others, **named)

    return Rounded(config=model.config)


def _summed_in_f32(module: Any, rows: Tensor) -> Tensor:
    """As a GPU does. Most CPUs have no fast kernel for 16 bits."""
    product = rows.float() @ (module.weight if isinstance(module, Conv1D) else module.weight.T).float()
    return (product if module.bias is None else product + module.bias).type_as(rows)


def _fp8(rows: Tensor) -> Tensor:
    scale = (rows.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-20)
    return (rows / scale).to(torch.float8_e4m3fn).float() * scale


def _int8(rows: Tensor) -> Tensor:
    scale = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-20)
    return (rows / scale).round() * scale
