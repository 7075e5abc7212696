"""Gives `probe --weights` the engine's weights, so that one program reads and checks every format.

They go to stdout as one safetensors file under the checkpoint's names. `probe/src/weights/engine.rs` is the other side.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..checkpoint import find_checkpoint
from ..errors import blame
from ..model import stored_tensors
from ..options import Options
from ..session import Session
from . import adopt_weights
from .names import unwrapped

_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def hand_over(folder: str | None, paths: Sequence[str], budget_mb: int, file: BinaryIO) -> None:
    checkpoint = find_checkpoint(folder, with_code=False)
    model = Session(checkpoint, Options(weight_budget=budget_mb)).model
    findings = adopt_weights(model, list(map(Path, paths)))
    stored = {unwrapped(name): (name, shape) for name, (_, _, shape) in stored_tensors(checkpoint.folder).items()}
    tensors, kernels = {}, {}
    for own_name, weight in model.module.named_parameters(remove_duplicate=False):
        is_tied = weight is model.head.weight and weight is model.language.get_input_embeddings().weight
        if weight not in model.engines or (is_tied and unwrapped(own_name) not in stored):
            continue
        name, shape = stored.get(unwrapped(own_name), (own_name, weight.shape))
        kernel = model.engines[weight]
        kernels[name] = kernel and asdict(kernel)
        if weight in findings.adopted or unwrapped(name) not in stored:
            tensors[name] = weight.data.reshape(shape)
    account = {"kernels": kernels, "findings": findings.warnings(), "notes": findings.notes()}
    with blame("--weights: can't write a temporary file", "check TMPDIR"):
        _write(tensors, json.dumps(account), file)
        file.flush()


def _write(tensors: dict[str, Tensor], account: str, file: BinaryIO) -> None:
    """A tensor at a time. The library wants a path, or else builds the whole file in memory."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # which keeps each aligned
    header: dict[str, Any] = {"__metadata__": {"account": account}}
    end = 0
    for name, values in ordered:
        offsets = [end, end := end + values.nbytes]
        header[name] = {"dtype": _TYPES[values.dtype], "shape": list(values.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, values in ordered:
        file.write(values.flatten().view(torch.uint8).numpy().data)
