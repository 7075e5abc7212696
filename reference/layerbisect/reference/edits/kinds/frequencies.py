"""The frequencies of the text model's rope: rounded, or any others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..edit import Choice, Fault, Fitted, Plainness
from ..offers import Offers, Wording
from ..patches import Patches
from ..rotaries import frequencies_of, rotaries, with_frequencies, with_positions
from .positions import edit_tables

FITTED = Wording(
    "rope-frequencies",
    Plainness.CONSTANT + 8,
    "turns the rope at other frequencies than the model",
    "Compare the port's frequencies with the model's `inv_freq`, and check how it applies `rope_parameters`.",
)
_ROUNDED = Wording(
    "rope-rounded",
    Plainness.MODULE + 6,
    "rounds a part of the rope's arithmetic ({value})",
    "Keep the positions, the frequencies and their products in f32, and round only the cosines and sines.",
    is_rare=True,
)
_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
_ROUNDINGS = tuple(f"{part}-{name}" for part in ("frequencies", "positions", "angles", "all") for name in _TYPES)
_OF_ANGLES = (Tensor.cos, Tensor.sin, torch.cos, torch.sin)


def offer(offers: Offers) -> None:
    trace = offers.trace
    if any(map(frequencies_of, rotaries(trace.model))):
        for layer in trace.layers:
            if layer in trace.layers_with_rope and layer in trace.model.layers:
                offers.add(_ROUNDED, layer, "", Choice(_ROUNDINGS))
                offers.add(FITTED, layer, "", Fitted())


def replace_frequencies(patches: Patches, fault: Fault, frequencies: Tensor) -> None:
    def replaced(own: Tensor) -> Tensor:
        """A table of another length is for another type of layer."""
        return frequencies.to(own.device, copy=True) if own.shape == frequencies.shape else own

    edit_tables(patches, fault, with_frequencies(patches.model, replaced))


def _set(patches: Patches, fault: Fault) -> None:
    frequencies = torch.tensor(fault.numbers())
    counts = {len(table) for rotary in rotaries(patches.model) for table in frequencies_of(rotary).values()}
    if counts and len(frequencies) not in counts:
        raise fault.error(f"wants {' or '.join(map(str, sorted(counts)))} numbers, one for each pair of channels")
    replace_frequencies(patches, fault, frequencies)


class _RoundedAngles(torch.overrides.TorchFunctionMode):
    def __init__(self, rounded: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._rounded = rounded

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(self._rounded(args[0])) if function in _OF_ANGLES else function(*args, **(kwargs or {}))


def _round(patches: Patches, fault: Fault) -> None:
    part, _, name = fault.choice(_ROUNDINGS).partition("-")

    def rounded(values: Tensor) -> Tensor:
        return values.to(_TYPES[name]).to(values.dtype)

    def with_rounded_angles(_: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _RoundedAngles(rounded):
            return forward(*args, **kwargs)

    ways = {
        "frequencies": with_frequencies(patches.model, rounded),
        "positions": with_positions(rounded),
        "angles": with_rounded_angles,
    }
    for around in ways.values() if part == "all" else [ways[part]]:
        edit_tables(patches, fault, around)


MAKERS = {FITTED.kind: _set, _ROUNDED.kind: _round}
