"""One run of the model: the prompt, then decode steps."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .calls import Calls
from .hooks import Hooks, Sink
from .model import Model
from .prompt import Prompt

TOP_K = 8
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
    """Feeds rows to the model, and hands every tap to `sink`."""

    def __init__(
        self, model: Model, prompt: Prompt, sink: Sink, stack: ExitStack, forced: Sequence[Tensor] | None = None
    ) -> None:
        self.model, self.calls = model, Calls(model, prompt, stack)
        self.hooks = Hooks(self.calls, sink, stack, forced)

    def prefill(self, label: str) -> Rows:
        model, prompt = self.model, self.calls.prompt
        if prompt.pixels is not None:
            self.hooks.emit("pixels", prompt.pixels)
        layers = (model.tower if prompt.pixels is not None else []) + model.layers
        with tqdm(desc=label, total=len(layers), unit="layer", leave=False, disable=None) as bar, ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(lambda *_: _advance(bar)))
            return self._finish(prompt.ids, self.calls.prefill())

    def decode(self, tokens: Sequence[int]) -> Rows:
        """Feeds further tokens in one call."""
        return self._finish(torch.tensor(tokens), self.calls.decode(tokens))

    def _finish(self, ids: Tensor, output: Any) -> Rows:
        self.hooks.emit("ids", ids)
        self.hooks.emit("positions", self.calls.positions)
        logits = None if self.model.family.known else output.logits[0, self.calls.earlier_rows :]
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


def _advance(bar: Any) -> None:
    bar.update()  # returns a value, which torch would take for the layer's new output
