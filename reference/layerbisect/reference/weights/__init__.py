"""--weights: runs the model with an engine's own dequantised weights, each checked against the checkpoint's.

A wrong tensor is reported and never run as it is: a reference that shared the engine's mistake would hide it.
"""

import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..arithmetic import Kernel
from ..errors import InputError, notice, write
from ..grids import Grid
from ..model import Model
from .check import Outcome, Target, check
from .conversion import changes_of, rotated_head_size
from .findings import Findings
from .pack import Entry, Pack


def adopt_weights(model: Model, paths: list[Path]) -> None:
    if model.is_offloaded:
        raise InputError("--weights can't be used while part of the model is offloaded; try --device cpu")
    tower = getattr(model.family.config, "vision_config", None)
    pack = Pack(paths, list(getattr(tower, "deepstack_visual_indexes", None) or []))
    weights, findings, input_blocks = _weights(model, pack), Findings(), {}
    for name, weight in tqdm(weights.items(), desc="weights", unit="tensor", leave=False, disable=None):
        entry, outcome = _examine(pack, name, weight, model.family.text_config)
        if outcome.problem:
            remedy = "the run uses the checkpoint's" if outcome.values is None else "the run undoes that"
            findings.add(entry.name if entry else name, f"{outcome.problem}; {remedy}")
        if entry and outcome.values is not None:
            weight.data = _kept(outcome.values, weight)
            input_blocks[weight] = _input_block(entry)
    _report(findings, len(weights), sorted(pack.entries[key].name for key in pack.unread))
    if not input_blocks:
        raise InputError(f"{paths[0]}: holds none of the weights of {model.family.checkpoint.name}")
    is_text_given = any(weight.ndim > 1 and weight in input_blocks for weight in model.text_weights())
    model.engines = dict.fromkeys(model.quantisable() if is_text_given else input_blocks)
    model.engines |= {weight: Kernel(Grid(127, block=size)) for weight, size in input_blocks.items() if size > 32}


def _weights(model: Model, pack: Pack) -> dict[str, Tensor]:
    """Those that the files should hold. An engine may quantise a tied head apart from the embedding table."""
    head = next(f"{name}.weight" for name, module in model.module.named_modules() if module is model.head)
    if head not in dict(model.module.named_parameters()) and pack.take(head, tuple(model.head.weight.shape)):
        model.head.weight = nn.Parameter(model.head.weight.data, requires_grad=False)
    return {name: weight for name, weight in model.module.named_parameters() if pack.covers(name)}


def _examine(pack: Pack, name: str, weight: Tensor, config: Any) -> tuple[Entry | None, Outcome]:
    def checked(entry: Entry) -> Outcome:
        changes, head_size = changes_of(name, pack.architecture, config), rotated_head_size(name, config)
        return check(entry.read(), Target(weight.data.cpu(), entry.kind), changes, head_size)

    if entry := pack.take(name, tuple(weight.shape)):
        return entry, checked(entry)
    # Without a head, llama.cpp uses the embedding table, which is right if the checkpoint's two are equal.
    table = pack.entries.get("token_embd.weight") if name.endswith("lm_head.weight") else None
    if table and not (outcome := checked(table)).problem:
        return table, outcome
    return None, Outcome(None, "is missing")


def _kept(values: Tensor, weight: Tensor) -> Tensor:
    """A model that is too large for f32 keeps its matrices in f16, which rounds far less than quantised kernels do."""
    if weight.dtype == torch.float32 or values.ndim == 1:
        return values.to(weight.device)
    return weight.data if torch.equal(values, weight.data.cpu().float()) else values.to(weight.device, torch.float16)


def _input_block(entry: Entry) -> int:
    """How many of a row's activations share one 8-bit scale in the kernel for this type."""
    return max(32, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.kind or "F32"]][0])


def _report(findings: Findings, count: int, unread: list[str]) -> None:
    for line in findings.lines():
        write(sys.stderr, f"warning: --weights: {line}\n")
    notice(
        f"--weights: {count - len(findings)} of {count} tensors are the checkpoint's, within what their types explain"
    )
    if unread:
        more = f" and {len(unread) - 3} more" if len(unread) > 3 else ""
        notice(f"--weights: neither checked nor used: {', '.join(unread[:3])}{more}")
