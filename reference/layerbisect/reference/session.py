"""Runs requests on one model, which is loaded when the first of them needs it."""

import os
import re
import subprocess
from contextlib import nullcontext
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers

from .._taps import all_taps
from .._version import __version__
from . import builtin, forward
from .checkpoint import Checkpoint
from .devices import device_map, settle_vector_math
from .errors import InputError, blame, notice
from .families import open_family
from .faults import making
from .floors import measure_floors
from .forward import Rows
from .given import Given
from .model import Model
from .options import Options
from .prompt import Prompt
from .record import Record, decode, refuse_non_finite
from .request import Request

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f]")  # all control characters but white space


class Session:
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        if "TRANSFORMERS_VERBOSITY" not in os.environ:  # it warns of slow kernels, and repeats our own errors
            transformers.logging.set_verbosity_error()
        self.checkpoint, self.options = checkpoint, options
        self.device_map = device_map(options.device)
        settle_vector_math()
        self.family = open_family(checkpoint, options.trust_remote_code)

    @cached_property
    def model(self) -> Model:
        model = Model(self.family, self.device_map, self.options.weight_budget)
        if self.options.weights:
            from .weights import adopt_weights

            findings = adopt_weights(model, self.options.weights)
            if self.options.reports_weights:
                findings.report()
        return model

    def prepare(self, request: Request) -> Prompt:
        """Makes the model's inputs, and refuses those that it can't run."""
        with blame(f"{self.checkpoint.name}: can't make its inputs"):
            prompt = self._given_prompt(request.given) if request.given else self.family.prepare(request)
        rows, steps, config = len(prompt.ids), request.options.decode, self.family.text_config
        if rows == 0:
            raise InputError("--prompt gives no tokens")
        if 0 < (context := getattr(config, "max_position_embeddings", None) or 0) < rows + steps:
            asked = f"{rows} rows" + (f" and --decode {steps}" if steps else "")
            raise InputError(f"the prompt's {asked} are past the model's context length of {context}; shorten it")
        if (largest := int(prompt.ids.max())) >= self.family.vocabulary:
            raise InputError(f"{self.checkpoint.name}: its tokenizer gives id {largest}, past the config's vocab_size")
        if request.options.tower_mask != "auto" and self.checkpoint.generation is None:
            notice("--tower-mask has no effect: this model's tower never pads a crop")
        if request.options.no_slices and request.pictures and not self.family.known:
            notice(f"--no-slices has no effect: {self.checkpoint.architecture}'s processor keeps its own settings")
        return prompt

    def run(self, request: Request, prompt: Prompt) -> list[str]:
        """Gives the lines for stdout."""
        options = request.options
        with making(self.model, options, prompt) if options.fault else nullcontext():
            calls = self._dump(request, prompt, Path(options.dump)) if options.dump else self._forward(options, prompt)
        lines = []
        if options.rows_argmax:
            lines.append("rows-argmax: " + " ".join(map(str, calls[0].argmax.tolist())))
        if options.decode:
            lines.append(_TERMINAL_CONTROLS.sub("\ufffd", decode(self.family.tokenizer, calls[1].ids.tolist())))
        rows = len(prompt.ids)
        values = int(prompt.is_image.sum()) * self.family.width if calls else 0
        if options.dump:
            lines.append(f"dumped {rows} ids, 3 x {rows} positions and {values} row values to {options.dump}")
        if not lines:
            token = int(calls[0].argmax[-1])
            lines.append(f"ran {rows} rows; the next token is {token} {decode(self.family.tokenizer, [token])!r}")
        return lines

    def _given_prompt(self, given: Given) -> Prompt:
        vocabulary, width = self.family.vocabulary, self.family.width
        ids = torch.tensor(given.ids("ids", vocabulary))
        is_image = self.family.image_rows(ids)
        rows = int(is_image.sum())
        pooled = given.image_rows("pooled", rows, width) if rows else None
        if rows and pooled is None:
            notice(f"{given.path} has no pooled, so its {rows} placeholders keep their token embedding")
        deepstack = [] if pooled is None else given.deepstack(self.family.deepstack_sets(), rows, width)
        return Prompt(
            ids,
            is_image & (pooled is not None),
            self.family.image_row_inputs(is_image),
            positions=torch.from_numpy(given.positions(len(ids))),
            pooled=None if pooled is None else torch.tensor(pooled),
            deepstack=list(map(torch.tensor, deepstack)),
            decode_ids=given.ids("decode.ids", vocabulary),
        )

    def _forward(self, options: Options, prompt: Prompt, record: Record | None = None) -> list[Rows]:
        with blame(f"{self.checkpoint.name}: its forward failed"):
            calls = forward.run(self.model, prompt, options.decode, record.take if record else lambda *_: None)
        for call in calls:
            refuse_non_finite("final_norm", call.final_norm)
        return calls

    def _dump(self, request: Request, prompt: Prompt, folder: Path) -> list[Rows]:
        options = request.options
        needs_weights = (
            options.rows_argmax
            or options.decode
            or options.weights
            or not options.taps.only_from("ids", "positions", "pixels")
        )
        # Whatever can fail on bad input comes before the writer, which removes the earlier dump.
        model = self.model if needs_weights else None
        if model:
            self._check_taps(options, len(model.passes), len(model.tower))
        known_early = {} if model else self._without_forward(prompt)
        with Record(folder, options.taps) as record:
            for tap, values in known_early.items():
                record.take(tap, values)
            calls = self._forward(options, prompt, record) if model else []
            record.manifest |= self._describe(request, prompt, record)
            record.manifest["floors"] = self._floors(options, prompt, calls, record) if model else {}
        return calls

    def _check_taps(self, options: Options, layers: int, blocks: int) -> None:
        if not any(tap in options.taps for tap in all_taps(layers, blocks, self.family.deepstack_sets())):
            has = f"{layers} text layers and {blocks} in its tower, counted from 0"
            raise InputError(f"--taps names no tap of this model, which has {has}")

    def _without_forward(self, prompt: Prompt) -> dict[str, torch.Tensor]:
        with blame(f"{self.checkpoint.name}: can't work out the positions"):
            positions = self.family.positions(prompt) if prompt.positions is None else prompt.positions
        taps = {"ids": prompt.ids, "positions": positions}
        return taps if prompt.pixels is None else taps | {"pixels": prompt.pixels}

    def _floors(self, options: Options, prompt: Prompt, calls: list[Rows], record: Record) -> dict[str, Any]:
        if options.floor and self.model.is_offloaded:
            notice("part of the model is offloaded from the GPUs, so no floor is measured")
            return {}
        with blame(f"{self.checkpoint.name}: its forward failed at low precision", "--floor none skips that run"):
            # With the engine's own weights, several precisions may come to the same, and one run serves them all.
            ways = {low: self.model.arithmetic(low) for low in options.floor}
            runs = {low: next(first for first in ways if ways[first].is_like(way)) for low, way in ways.items()}
            floors = {
                low: measure_floors(self.model, prompt, calls, record, low) for low in dict.fromkeys(runs.values())
            }
        return {low + suffix: taps for low, run in runs.items() for suffix, taps in floors[run].items()}

    def _describe(self, request: Request, prompt: Prompt, record: Record) -> dict[str, Any]:
        libraries = {name: version(name) for name in ("torch", "transformers", "torchvision", "pillow")}
        libraries |= {"model": self.checkpoint.revision} if self.checkpoint.revision else {}
        return {
            "program": "reference",
            "versions": {"layerbisect": __version__} | libraries,
            "commit": _commit(),
            "model": self.checkpoint.name,
            "architecture": self.checkpoint.architecture,
            "request": request.describe(record.keep_pictures(request.pictures + request.frames)),
            "chunk": 0,
            "device": self.options.device if self.device_map else "cpu",
            "weights": os.pathsep.join(str(path.resolve()) for path in self.options.weights) or None,
            "tokens": record.token_texts(self.family.tokenizer),
            "image_spans": prompt.image_spans(),
        }


def _commit() -> str | None:
    """The checkout's commit, where the package runs from one."""
    if builtin.CHECKOUT is None or not (builtin.CHECKOUT / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(builtin.CHECKOUT), "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
