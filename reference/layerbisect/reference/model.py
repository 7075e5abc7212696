"""A loaded model: its parts, and its weights at the precision of each run."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from torch import Tensor, nn

from .._layers import text_layers, tower_layers
from .arithmetic import Arithmetic, Kernel
from .errors import InputError, blame, notice
from .families.base import Family
from .files import regular_file
from .matrices import matrices, projector, quantised
from .rounding import ProductsInF32, RoundedInputs
from .sites import find_sites
from .trial import layers_that_run

_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_SHARE_OF_MEMORY = 0.6  # what the weights may take of the free memory; the rest is for activations and floors


class Model:
    """Holds the weights in f32. If those would pass the budget, text layers stay mapped in their stored type."""

    def __init__(self, family: Family, device_map: str | None, budget_mb: int | None) -> None:
        self.family = family
        self.module = _load(family, device_map, budget_mb)
        self.language = family.language_model(self.module)
        self.layers = text_layers(self.module)
        self.tower = tower_layers(self.module)
        self.head = _head(self.language, family.vocabulary)
        self.device = _device(self.language)
        # Under --weights: the weights that are not to be quantised again, each with its kernel if the files name one.
        self.engines: dict[Tensor, Kernel | None] = {}
        self.is_offloaded = any(weight.is_meta for weight in self.module.parameters())
        # The text layers as they run, which is how taps count them. A looped model has a layer here more than once.
        self.passes = (not family.known and self._try_out()) or self.layers
        self.layers = list(dict.fromkeys(self.passes))
        if not self.layers or self.head is None:
            raise InputError(f"{family.checkpoint.name}: has no text layers and head, so it is not a language model")
        # The innermost transformers model around the layers: it takes embeddings and ends with the final norm.
        holders = [part for part in self.module.modules() if hasattr(part, "get_decoder")]
        self.decoder = [part for part in holders if set(self.layers) <= set(part.modules())][-1]
        self.sites = find_sites(self.tower, self.passes, self.decoder, self.head)
        self.width = family.width

    @cached_property
    def has_position_planes(self) -> bool:
        return any(hasattr(part, "mrope_section") or hasattr(part, "get_rope_index") for part in self.module.modules())

    @cached_property
    def position_keepers(self) -> list[Any]:
        """The modules that remember where a prompt's positions ended."""
        return [
            part for part in self.module.modules() if hasattr(part, "rope_deltas") or hasattr(part, "get_rope_index")
        ]

    def text_weights(self) -> set[Tensor]:
        return {*self.decoder.parameters(), *self.head.parameters()}

    def quantisable(self) -> dict[Tensor, int]:
        """The matrices that an engine quantises, each with its input axis: the text model's and the projector's."""
        axes = matrices(self.decoder, self.width) | matrices(self.head, self.width)
        in_tower = {weight for layer in self.tower for weight in layer.parameters()}
        return axes | projector(self.module, in_tower | self.text_weights())

    def arithmetic(self, precision: str, spares_projector: bool = False) -> Arithmetic:
        weights = list(self.module.parameters())
        if precision == "f32":  # which is wanted before the model's parts are known
            return Arithmetic(precision, weights, set(), {}, {})
        text = self.text_weights()
        axes = {weight: axis for weight, axis in self.quantisable().items() if weight in text or not spares_projector}
        return Arithmetic(precision, weights, text, axes, self.engines)

    @contextmanager
    def at(self, precision: str, spares_projector: bool = False) -> Iterator[None]:
        """Runs the model at that precision within the block."""
        arithmetic = self.arithmetic(precision, spares_projector)
        in_layers = {weight for layer in self.layers for weight in layer.parameters()}
        with ExitStack() as stack:
            # A text layer is converted only while it runs, so there is never a second copy of the whole model.
            _convert([weight for weight in self.module.parameters() if weight not in in_layers], arithmetic, stack)
            for layer in self.layers:
                _convert_while_running(layer, arithmetic, stack)
            if precision != "f32":
                stack.enter_context(ProductsInF32())
            if arithmetic.rounds_inputs:
                stack.enter_context(RoundedInputs(arithmetic.inputs_of))
            stack.enter_context(torch.no_grad())
            yield

    def _try_out(self) -> list[Any]:
        """The layers that a few tokens go through; none if the model can't run on text alone."""
        ids = torch.arange(1, 4, device=self.device)[None]
        with suppress(Exception), self.at("f32"):  # a real fault shows again in the run itself, with its message
            return layers_that_run(self.module, lambda: self.language(input_ids=ids, use_cache=False))
        return []


def _convert(weights: list[Tensor], arithmetic: Arithmetic, stack: ExitStack) -> None:
    """Swaps in the converted weights until `stack` closes."""
    for weight in filter(torch.is_floating_point, weights):
        stack.callback(setattr, weight, "data", values := weight.data)
        if arithmetic.grid and weight in arithmetic.axes:
            values = quantised(weight, arithmetic.axes[weight], arithmetic.grid.rounded)
        weight.data = values.to(arithmetic.type_of(weight))


def _convert_while_running(layer: nn.Module, arithmetic: Arithmetic, stack: ExitStack) -> None:
    running = stack.enter_context(ExitStack())
    stack.enter_context(
        layer.register_forward_pre_hook(lambda *_: _convert(list(layer.parameters()), arithmetic, running))
    )
    stack.enter_context(layer.register_forward_hook(lambda *_: running.close()))


def _head(language: Any, vocabulary: int) -> Any:
    """The linear layer that gives the logits, or None."""
    wide = [part for part in language.modules() if isinstance(part, nn.Linear) and part.out_features == vocabulary]
    head = language.get_output_embeddings()
    return wide[-1] if head is None and wide else head


def _device(language: Any) -> torch.device:
    try:
        device: torch.device = language.get_input_embeddings().weight.device
    except (AttributeError, NotImplementedError):
        device = language.device
    return torch.device("cpu") if device.type == "meta" else device


def _load(family: Family, device_map: str | None, budget_mb: int | None) -> Any:
    stored = stored_tensors(family.checkpoint.folder)
    if "quantization_config" not in family.checkpoint.config:  # packed weights have other shapes
        family.check_shapes({name: shape for name, (_, _, shape) in stored.items()})
    counts: Counter[str] = Counter()
    for _, stored_type, shape in stored.values():
        counts[stored_type] += math.prod(shape)
    free = psutil.virtual_memory().available * _SHARE_OF_MEMORY if device_map is None else math.inf
    narrow = _STORED_TYPES.get(max(counts, key=counts.__getitem__), torch.float32)
    if (
        4 * counts.total() <= (budget_mb << 20 if budget_mb else free)
        or narrow == torch.float32
        or device_map == "auto"
    ):
        return family.load(torch.float32, device_map)
    notice(f"the weights take {4 * counts.total() >> 20:,} MB in f32, so text layers are widened one at a time")
    module = family.load(narrow, device_map)
    # transformers cast every tensor to one type. Give back their bits to the few that are stored in another.
    for name, weight in module.named_parameters():
        if name in stored and _STORED_TYPES.get(stored[name][1]) != weight.dtype:
            with safe_open(stored[name][0], "pt") as shard:
                weight.data = shard.get_tensor(name).to(weight.device)
    return module


def stored_tensors(folder: Path) -> dict[str, tuple[Path, str, list[int]]]:
    """The file, type and shape of each tensor."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        with blame(f"{file}: is damaged", "fetch it again"), safe_open(regular_file(file), "pt") as shard:
            for name in shard.keys():  # noqa: SIM118 (not a dict)
                tensor = shard.get_slice(name)
                tensors[name] = file, tensor.get_dtype(), tensor.get_shape()
    if not tensors:
        raise InputError(f"{folder}: has no weights in .safetensors files")
    return tensors
