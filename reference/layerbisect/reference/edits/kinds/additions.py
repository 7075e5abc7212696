"""Something that other families have, and this model does not: an activation or a norm after a module."""

from collections.abc import Callable

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..edit import Choice, Fault, Plainness
from ..helpers import FUNCTIONS
from ..offers import Offers, Wording
from ..patches import Patches
from .modules import edit_output

_ADDED = Wording(
    "function-added",
    Plainness.MODULE + 8,
    "applies {value} to the output of {site}, which the model does not",
    "Take the output of {site} as it is.",
    is_rare=True,
)
_FUNCTIONS = {name: FUNCTIONS[name] for name in ("silu", "gelu", "relu", "sigmoid")} | {
    "rms_norm": lambda rows: nn.functional.rms_norm(rows, rows.shape[-1:], eps=1e-6)
}


def offer(offers: Offers) -> None:
    for module in offers.trace.calls:
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding) and module is not offers.trace.model.head:
            offers.add(_ADDED, module, "", Choice(tuple(_FUNCTIONS)))


def _add(patches: Patches, fault: Fault) -> None:
    function = _FUNCTIONS[fault.choice(tuple(_FUNCTIONS))]
    edit_output(patches, fault, lambda _, __, output: function(output))


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {_ADDED.kind: _add}
