"""--weights: runs the model with an engine's own dequantised weights, each checked against the checkpoint's.

A wrong tensor is reported and never run as it is: a reference that shared the engine's mistake would hide it.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..arithmetic import Kernel
from ..errors import InputError, blame
from ..matrices import matrices
from ..model import Model
from .entry import Entry, Outcome, Slot
from .findings import Findings
from .formats import open_files
from .placement import Placement
from .rescaling import Rescaling


def adopt_weights(model: Model, paths: list[Path]) -> Findings:
    if model.is_offloaded:
        raise InputError("--weights can't be used while part of the model is offloaded; try --device cpu")
    files = open_files(paths)
    placement, rescaling = Placement(files, model.family.text_config), Rescaling(model)
    tied_table = _untie_head(model)
    slots, findings = _slots(model), Findings()
    found: dict[Slot, Entry] = {}

    def adopt(slot: Slot, outcome: Outcome) -> None:
        found[slot] = outcome.entry
        findings.add(outcome)
        if outcome.fits and outcome.values is not None:
            slot.weight.data = _kept(outcome.values, slot.weight)
            findings.adopted.add(slot.weight)
        if not outcome.lacks_rows:
            model.engines[slot.weight] = outcome.entry.kernel

    with (
        blame(f"{paths[0]}: can't be compared with the checkpoint"),
        tqdm(desc="weights", total=len(slots), unit="tensor", leave=False, disable=None) as bar,
    ):
        for outcomes in placement.place(slots):
            rescaling.mend(outcomes)
            for slot, outcome in outcomes.items():
                adopt(slot, outcome)
            bar.update(len(outcomes))
        head = next(slot for slot in slots if slot.weight is model.head.weight)
        table = next((slot for slot in slots if slot.weight is tied_table), None)
        if table and not (head in found and table in found):  # the engine has tied them too
            spare, used = (table, head) if head in found else (head, table)
            _retie(model, spare.weight, used.weight)
            slots.remove(spare)
        elif head not in found:
            # Without a head, llama.cpp uses the embedding table, which is right if the checkpoint's two are equal.
            entry = next((entry for entry in found.values() if entry.name == "token_embd.weight"), None)
            if entry and not (outcome := placement.checked(head, entry)).problem:
                adopt(head, outcome)
    if not findings.adopted:
        raise InputError(f"{paths[0]}: holds none of the weights of {model.family.checkpoint.name}")

    sides = {slot.is_text for slot in found}
    if all(sides):  # The files hold only the text model. A separate tower is rarely quantised, so no floor does that.
        model.engines |= dict.fromkeys(model.quantisable().keys() - model.text_weights(), Kernel(None))
    absent = [slot for slot in slots if slot not in found and isinstance(slot.weight, nn.Parameter)]
    findings.lacking += [slot.name for slot in absent if slot.is_text in sides]
    findings.unused, findings.rescaled_layers = [entry.name for entry in placement.unused], rescaling.layers
    return findings


def _slots(model: Model) -> list[Slot]:
    axes = matrices(model.module, model.width) | model.quantisable()
    text = {*model.text_weights(), *model.decoder.buffers()}
    names: dict[Tensor, str] = {}
    for name, weight in model.module.state_dict(keep_vars=True).items():
        if weight.is_floating_point() and weight.numel():
            names.setdefault(weight, name)
    tables = {part.weight for part in model.decoder.modules() if isinstance(part, nn.Embedding)} | {model.head.weight}
    return [
        Slot(name, weight, axes.get(weight, -1 if weight.ndim == 2 else None), weight in text, weight in tables)
        for weight, name in names.items()
    ]


def _untie_head(model: Model) -> Tensor | None:
    """An engine may quantise a tied head apart from the embedding table. Gives the table, if they were tied."""
    weight: Tensor = model.head.weight
    if not any(isinstance(part, nn.Embedding) and part.weight is weight for part in model.module.modules()):
        return None
    model.head.weight = nn.Parameter(weight.data, requires_grad=False)
    return weight


def _retie(model: Model, spare: Tensor, used: Tensor) -> None:
    for part in model.module.modules():
        if getattr(part, "weight", None) is spare:
            part.weight = used


def _kept(values: Tensor, weight: Tensor) -> Tensor:
    """A model that is too large for f32 keeps its matrices in f16, which rounds far less than quantised kernels do."""
    if weight.dtype == torch.float32 or values.ndim == 1:
        return values.to(weight.device)
    return weight.data if torch.equal(values, weight.data.cpu().float()) else values.to(weight.device, torch.float16)
