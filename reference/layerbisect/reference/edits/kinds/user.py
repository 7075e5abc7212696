"""The user's own hypotheses: a Python file whose `apply(model)` changes the model, or an edited checkpoint."""

import re
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from ...checkpoint import find_checkpoint
from ...errors import InputError, blame
from ...files import regular_file
from ...model import Model
from ..edit import Edit, Fault, Plainness
from ..patches import Change, Patches
from ..places import kept_with_model
from ..rebuild import differences, rebuilder_of
from ..settings import configured
from ..undo import Recording, record
from .weights import weights_of

_KIND = "user"
# Only `user_edit` adds to this, so the text of a fault can never name code to be run.
_HYPOTHESES: dict[str, tuple[Path, Callable[[Model], Recording]]] = {}


def user_edit(path: Path) -> Edit:
    """Reads a hypothesis, which `applied` knows by the edit's key from then on. Runs a Python file's top level."""
    if path.is_dir():
        find_checkpoint(str(path), with_code=False)
        what, fix = f"computes what the checkpoint in {path} does", f"Undo in the port what was edited in {path}."
        load: Callable[[Model], Recording] = partial(_from_checkpoint, path)
    else:
        with blame(f"--hypothesis {path}"):
            apply = runpy.run_path(str(regular_file(path))).get("apply")
        if not callable(apply):
            raise InputError(f"--hypothesis {path}: defines no function apply(model)")
        what, fix = f"makes the mistake that {path} describes", f"Undo in the port what apply() in {path} does."
        load = partial(record, apply=apply)
    key = f"{_KIND}:" + re.sub(r"[^\w.-]", "_", path.resolve().name, flags=re.ASCII)
    while key in _HYPOTHESES:
        key += "+"
    _HYPOTHESES[key] = (path, load)
    return Edit(key, _KIND, None, None, what, fix, None, None, int(Plainness.USER))


def _from_checkpoint(folder: Path, model: Model) -> Recording:
    """Keeps only the tensors and attributes that differ."""
    family = model.family
    other = type(family)(find_checkpoint(str(folder), False), family.local["trust_remote_code"], family.known)
    stored_type = model.layers[0].parameters().__next__().dtype
    loaded = other.load(stored_type, None)
    edited = loaded if configured(model) is model.module else other.language_model(loaded)
    built = rebuilder_of(model).build(edited.config, None)
    changes = list(differences(configured(model), rebuilder_of(model).healthy, built, set()))
    weights: list[Change] = []
    for path, module in model.module.named_modules():
        theirs = dict(weights_of(loaded.get_submodule(path)))
        for name, weight in weights_of(module):
            if theirs[name].shape != weight.shape:
                raise InputError(f"--hypothesis {folder}: {path}.{name} has another shape than the model's")
            if not torch.equal(theirs[name].to(weight), weight):
                weights.append(Change(module, name, theirs[name].data.clone()))
    return Recording(changes, weights)


@kept_with_model
def _recordings(_: Model) -> dict[str, Recording]:
    return {}


def _make(patches: Patches, fault: Fault) -> None:
    if fault.key not in _HYPOTHESES:
        raise fault.error("names a --hypothesis, which --fault can't run; run the model with that edit yourself")
    fault.no_value()
    patches.places.check_layers(fault, None)
    recordings = _recordings(patches.model)
    if fault.key not in recordings:
        path, load = _HYPOTHESES[fault.key]
        with blame(f"--hypothesis {path}"):
            recordings[fault.key] = load(patches.model)
    recordings[fault.key].make(patches)


MAKERS = {_KIND: _make}
