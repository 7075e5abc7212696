"""One run of the model: the prompt, then decode steps."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .errors import InputError
from .families.base import accepted
from .hooks import Hooks, Sink
from .model import Model
from .prompt import Prompt

TOP_K = 8
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_LOGITS_PER_BLOCK = 1 << 25  # 128 MB


@dataclass(frozen=True)
class Rows:
    """What one forward leaves for the floors to be measured against."""

    ids: Tensor
    argmax: Tensor
    final_norm: Tensor
    logits: Tensor | None  # kept only where the head alone can't make them again
    routes: list[Tensor]  # the experts of each call of a router, in the whole run


class Forward:
    """Feeds rows to the model, keeping its cache between calls, and hands every tap to `sink`."""

    def __init__(
        self, model: Model, prompt: Prompt, sink: Sink, stack: ExitStack, forced: Sequence[Tensor] | None = None
    ) -> None:
        self.model, self.prompt = model, prompt
        self.hooks = Hooks(model, prompt, sink, stack, forced)
        self.cache: Any = None
        self.next_position = 0
        self._fed = torch.zeros(0, dtype=torch.long)

    def prefill(self, label: str) -> Rows:
        model, prompt = self.model, self.prompt
        for part in model.module.modules():
            if getattr(part, "rope_deltas", None) is not None:
                part.rope_deltas = None  # M-RoPE models would carry the last prompt's offset into this one's decode
        if prompt.pixels is not None:
            self.hooks.emit("pixels", prompt.pixels)
        inputs = {name: _to(value, model.device) for name, value in prompt.inputs.items()}
        inputs |= self._inputs(prompt.ids, prompt.positions)
        layers = (model.tower if prompt.pixels is not None else []) + model.layers
        with tqdm(desc=label, total=len(layers), unit="layer", leave=False, disable=None) as bar, ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(lambda *_: _advance(bar)))
            return self._finish(prompt.ids, model.family.prefill(model.module, inputs))

    def decode(self, tokens: Sequence[int]) -> Rows:
        """Feeds further tokens in one call."""
        self.hooks.decoding = True
        ids = torch.tensor(tokens)
        if not self.cache:
            return self._feed_all_again(ids)
        # The model works out its own positions, unless it never saw how the prompt's came about.
        positions = None if self.prompt.positions is None else self._counting_on(len(ids))
        inputs = self._inputs(ids, positions) | self.model.family.decode_inputs(self.prompt, len(self._fed), len(ids))
        inputs = {name: _to(value, self.model.device) for name, value in inputs.items()}
        return self._finish(ids, self.model.language(**inputs, **self.cache))

    def _feed_all_again(self, ids: Tensor) -> Rows:
        """A model without a cache is given every row so far, and only the new ones are tapped."""
        if self.prompt.pixels is not None or self.prompt.positions is not None:
            raise InputError("--decode: this model returns no known cache, so it can only go on from a text prompt")
        self.hooks.earlier_rows = len(self._fed)
        return self._finish(ids, self.model.language(**self._inputs(torch.cat([self._fed, ids]), None)))

    def _inputs(self, ids: Tensor, positions: Tensor | None) -> dict[str, Any]:
        inputs = {"input_ids": ids[None].to(self.model.device), "use_cache": True}
        if self.model.family.known:
            inputs["logits_to_keep"] = 1  # all rows at once can take gigabytes, so _choose makes them in blocks
        if positions is not None:
            has_planes = any(
                hasattr(part, "mrope_section") or hasattr(part, "get_rope_index")
                for part in self.model.module.modules()
            )
            inputs["position_ids"] = (positions[:, None] if has_planes else positions[:1]).to(self.model.device)
        return inputs

    def _counting_on(self, rows: int) -> Tensor:
        return torch.arange(self.next_position, self.next_position + rows).expand(3, -1)

    def _finish(self, ids: Tensor, output: Any) -> Rows:
        caches = {name: output[name] for name in _CACHE_NAMES if name in output}
        self.cache = dict(list(accepted(self.model.language.forward, caches).items())[:1])
        self._fed = torch.cat([self._fed, ids])
        used = None if self.hooks.earlier_rows else self.hooks.positions
        positions = self._counting_on(len(ids)) if used is None else used.reshape(-1, len(ids))[-3:].expand(3, -1)
        self.next_position = int(positions.max()) + 1
        self.hooks.emit("ids", ids)
        self.hooks.emit("positions", positions)
        logits = None if self.model.family.known else output.logits[0, self.hooks.earlier_rows :]
        argmax = self._choose(self.hooks.final_norm, logits)
        return Rows(ids, argmax, self.hooks.final_norm, logits, self.hooks.routes)

    def _choose(self, final_norm: Tensor, whole: Tensor | None) -> Tensor:
        choices = []
        for rows in blocks_of_rows(self.model, torch.arange(len(final_norm))):
            logits = self.model.head(final_norm[rows]) if whole is None else whole[rows]
            best = logits.topk(TOP_K)
            choices.append(logits.argmax(-1).cpu())
            self.hooks.emit("logits", logits)
            self.hooks.emit("topk.ids", best.indices)
            self.hooks.emit("topk.logits", best.values)
        self.hooks.emit("argmax", argmax := torch.cat(choices))
        return argmax


def blocks_of_rows(model: Model, rows: Tensor) -> Sequence[Tensor]:
    """Splits row numbers into blocks whose logits fit in a modest buffer."""
    blocks: Sequence[Tensor] = rows.split(max(1, _LOGITS_PER_BLOCK // model.family.vocabulary))
    return blocks


def run(model: Model, prompt: Prompt, steps: int, sink: Sink) -> list[Rows]:
    """Runs the prompt and `steps` greedy steps in f32. Gives the prompt's rows, then all steps' if there are any."""
    with model.at("f32"), ExitStack() as stack:
        forward = Forward(model, prompt, sink, stack)
        calls = [forward.prefill("f32")]
        for step in tqdm(range(steps), desc="decode", unit="token", leave=False, disable=None if steps else True):
            given = prompt.decode_ids[step : step + 1]
            calls.append(forward.decode(given or [int(calls[-1].argmax[-1])]))
    return [calls[0], joined(calls[1:])] if steps else calls


def joined(calls: list[Rows]) -> Rows:
    logits = [call.logits for call in calls if call.logits is not None]
    ids, argmax, final_norm = (
        torch.cat([getattr(call, name) for call in calls]) for name in ("ids", "argmax", "final_norm")
    )
    return Rows(ids, argmax, final_norm, torch.cat(logits) if logits else None, calls[0].routes)


def _to(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def _advance(bar: Any) -> None:
    bar.update()  # returns a value, which torch would take for the layer's new output
