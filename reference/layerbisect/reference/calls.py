"""Calls a model as transformers wants it called: the prompt first, then further tokens on its cache."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .errors import InputError
from .families.base import accepted
from .model import Model
from .prompt import Prompt

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Calls:
    """Feeds one request to the model, until `stack` closes. Each call gives the model's own output.

    Without `all_logits`, a family that we know makes them for the last row only: all rows can take gigabytes.
    """

    def __init__(self, model: Model, prompt: Prompt, stack: ExitStack, all_logits: bool = False) -> None:
        self.model, self.prompt, self.all_logits = model, prompt, all_logits
        self.decoding = False
        self.fed = torch.zeros(0, dtype=torch.long)  # every id so far, those of the running call included
        self.earlier_rows = 0  # that the running call is fed again, because the model has no cache
        self.positions = torch.zeros(3, 0, dtype=torch.long)  # of the latest call's new rows
        self._caches: dict[str, Any] = {}
        self._used_positions: Tensor | None = None
        stack.enter_context(model.decoder.register_forward_pre_hook(self._enter_decoder, with_kwargs=True))

    def prefill(self) -> Any:
        model, prompt = self.model, self.prompt
        for part in model.position_keepers:
            part.rope_deltas = None  # M-RoPE models would carry the last prompt's offset into this one's decode
        self.fed = prompt.ids
        inputs = prompt.inputs | self._inputs(prompt.ids, prompt.positions)
        return self._finish(len(prompt.ids), model.family.prefill(model.module, self._on_device(inputs)))

    def decode(self, tokens: Sequence[int], positions: Tensor | None = None) -> Any:
        """Feeds further tokens in one call."""
        model, prompt, ids, before = self.model, self.prompt, torch.tensor(tokens), len(self.fed)
        self.decoding, self.fed = True, torch.cat([self.fed, ids])
        if (name := self._cache_name) is None:
            if prompt.pixels is not None or prompt.positions is not None:
                raise InputError("--decode: this model returns no known cache, so it can only go on from a text prompt")
            self.earlier_rows = before
            return self._finish(len(ids), model.language(**self._on_device(self._inputs(self.fed, None))))
        # The model works out its own positions, unless it never saw how the prompt's came about.
        if positions is None and prompt.positions is not None:
            positions = self._counting_on(len(ids))
        inputs = self._inputs(ids, positions) | model.family.decode_inputs(prompt, before, len(ids))
        return self._finish(len(ids), model.language(**self._on_device(inputs), **{name: self._caches[name]}))

    @cached_property
    def _cache_name(self) -> str | None:
        """Under which the model takes back what the prompt's call returned."""
        return next(iter(accepted(self.model.language.forward, self._caches)), None)

    def _inputs(self, ids: Tensor, positions: Tensor | None) -> dict[str, Any]:
        inputs = {"input_ids": ids[None], "use_cache": True}
        if self.model.family.known and not self.all_logits:
            inputs["logits_to_keep"] = 1
        if positions is not None:
            inputs["position_ids"] = positions[:, None] if self.model.has_position_planes else positions[:1]
        return inputs

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        device = self.model.device
        return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()}

    def _counting_on(self, rows: int) -> Tensor:
        first = int(self.positions.max()) + 1 if self.positions.numel() else 0
        return torch.arange(first, first + rows).expand(3, -1)

    def _finish(self, rows: int, output: Any) -> Any:
        if not self.earlier_rows:
            self._caches = {name: output[name] for name in CACHE_NAMES if name in output}
        used = None if self.earlier_rows else self._used_positions
        self.positions = self._counting_on(rows) if used is None else used.reshape(-1, rows)[-3:].expand(3, -1)
        return output

    def _enter_decoder(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self.prompt.pooled is not None and not self.decoding:
            kwargs = kwargs | self._given_image_rows(kwargs["inputs_embeds"], self.prompt.pooled)
        self._used_positions = kwargs.get("position_ids")
        return args, kwargs

    def _given_image_rows(self, embeddings: Tensor, pooled: Tensor) -> dict[str, Any]:
        """The arguments that the model would have given its text model, had its tower made these rows."""
        is_image = self.prompt.is_image[None].to(embeddings.device)
        given: dict[str, Any] = {"inputs_embeds": embeddings.masked_scatter(is_image[..., None], pooled.to(embeddings))}
        if self.prompt.deepstack:
            given["visual_pos_masks"] = is_image
            given["deepstack_visual_embeds"] = [rows.to(embeddings) for rows in self.prompt.deepstack]
        return given
