"""A text-only transformers model, and the base of every other family."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from copy import deepcopy
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from ..._words import some
from .. import template
from ..checkpoint import Checkpoint
from ..errors import InputError, blame, notice
from ..prompt import Prompt
from ..request import Request


class Family:
    auto_model: ClassVar[str] = "AutoModelForCausalLM"
    auto_processor: ClassVar[str] = "AutoTokenizer"

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool, known: bool) -> None:
        self.checkpoint = checkpoint
        # Of the families that we know, every tensor is used, and the logits are the head's output and nothing more.
        self.known = known
        self.local = {"local_files_only": True, "trust_remote_code": trust_remote_code}
        with blame(f"{checkpoint.folder / 'config.json'}: is not a valid config"):
            self.config = self.read_config()
        with blame(f"{checkpoint.folder}: its tokenizer or processor can't be loaded"):
            self.processor = self.read_processor()
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.text_config = self.config.get_text_config()

    @property
    def vocabulary(self) -> int:
        return int(self.text_config.vocab_size)

    @property
    def width(self) -> int:
        """Of one residual stream."""
        return int(self.text_config.hidden_size)

    def read_config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.checkpoint.folder, **self.local)

    def read_processor(self) -> Any:
        return getattr(transformers, self.auto_processor).from_pretrained(self.checkpoint.folder, **self.local)

    def prepare(self, request: Request) -> Prompt:
        if request.pictures or request.video:
            raise InputError(f"{self.checkpoint.name}: has no processor for pictures; --none runs it on text alone")
        chat, text = request.chat(), request.text
        if not request.options.raw:
            text = template.render(self.tokenizer, chat, template.as_text(chat), self.checkpoint.name)
        ids = torch.tensor(self.tokenizer.encode(text, add_special_tokens=False), dtype=torch.long)
        return Prompt(ids, torch.zeros_like(ids, dtype=torch.bool))

    def placeholder_ids(self) -> list[int]:
        """The tokens that image rows replace."""
        return []

    def image_rows(self, ids: Tensor) -> Tensor:
        """For each id, whether an image row replaces it."""
        return torch.isin(ids, torch.tensor(self.placeholder_ids(), dtype=torch.long))

    def deepstack_sets(self) -> int:
        return 0

    def image_row_inputs(self, is_image: Tensor) -> dict[str, Any]:
        """What the forward must be told about image rows that come from a dump, where the processor would have."""
        return {}

    def decode_inputs(self, prompt: Prompt, earlier_rows: int, rows: int) -> dict[str, Any]:
        """What a decode step must be told, besides its ids and the cache."""
        return {}

    def model_class(self) -> Any:
        return getattr(transformers, self.auto_model)

    def skeleton(self) -> Any:
        """The model without any weights."""
        with blame(f"{self.checkpoint.folder / 'config.json'}: describes no valid model"), torch.device("meta"):
            return self.model_class().from_config(
                deepcopy(self.config), trust_remote_code=self.local["trust_remote_code"]
            )

    def check_shapes(self, stored: Mapping[str, Sequence[int]]) -> None:
        """Catches a config that disagrees with the weights, before transformers allocates whatever sizes it claims."""
        wanted = {name: weight.shape for name, weight in self.skeleton().named_parameters() if name in stored}
        # By size, since transformers rearranges some tensors as it loads them.
        differing = [name for name, shape in wanted.items() if math.prod(stored[name]) != math.prod(shape)]
        self.check_tensors([(name, stored[name], wanted[name]) for name in differing], set(), set())

    def load(self, dtype: torch.dtype, device_map: str | None) -> Any:
        folder = self.checkpoint.folder
        with blame(f"{folder}: its weights can't be loaded"):
            model, report = self.model_class().from_pretrained(
                folder,
                config=self.config,
                dtype=dtype,
                device_map=device_map,
                use_safetensors=True,
                ignore_mismatched_sizes=True,  # reported below, by name
                output_loading_info=True,
                **self.local,
            )
        self.check_tensors(report["mismatched_keys"], report["missing_keys"], report["unexpected_keys"])
        return model

    def check_tensors(self, misshapen: Iterable[tuple[str, Any, Any]], missing: Set[str], unused: Set[str]) -> None:
        """Left alone, transformers would fill the gaps with random weights."""
        folder = self.checkpoint.folder
        if first := min(misshapen, default=None):
            name, found, wanted = first
            raise InputError(f"{folder}: {name} has shape {list(found)}, but the config wants {list(wanted)}")
        if missing:
            raise InputError(f"{folder}: lacks {some(sorted(missing))}")
        if unused and self.known:
            raise InputError(f"{folder}: nothing in the model that its config describes reads {some(sorted(unused))}")
        if unused:
            notice(f"the model does not read {some(sorted(unused))}")

    def language_model(self, model: Any) -> Any:
        """The module that takes ids and a cache, and gives logits."""
        return model

    def prefill(self, model: Any, inputs: dict[str, Any]) -> Any:
        return model(**inputs)

    def positions(self, prompt: Prompt) -> Tensor:
        """The positions that the forward would use, without loading any weights."""
        return torch.arange(len(prompt.ids)).expand(3, -1)


def accepted(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of `arguments` that `function` names in its signature."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}
