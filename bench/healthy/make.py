"""Dumps the references and the ports that are not there yet."""

import contextlib
import io
import shutil
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Any

import layerbisect
import numpy as np
import torch
from layerbisect.reference.checkpoint import find_checkpoint
from layerbisect.reference.cli import main as reference
from tqdm import tqdm

from fixtures.make.pictures import landscape

from ..accuracy.subjects import random_prompt
from . import engines
from .plan import DECODE_STEPS, ENGINES, MODELS, Run

_BEST = 8
_CHUNK = 128


def make(runs: list[Run], seed: int) -> None:
    for run in tqdm({run.reference: run for run in runs}.values(), desc="references", disable=None):
        if not (run.reference / "manifest.json").exists():
            _make_reference(run, seed, {ENGINES[each.engine] for each in runs})
    missing = sorted((run for run in runs if not run.served.exists()), key=_engine_of)
    for (model, engine), group in groupby(tqdm(missing, desc="ports", disable=None), key=_engine_of):
        port = engines.load(_checkpoint(model), engine)
        for run in group:
            _make_port(run, port)
        del port  # before the next is loaded, since two of Granite's may not fit


def _engine_of(run: Run) -> tuple[str, str]:
    return run.model, run.engine


def _checkpoint(model: str) -> Path:
    return find_checkpoint(MODELS[model], False).folder


def _make_reference(run: Run, seed: int, precisions: set[str]) -> None:
    random = Random(f"{seed} {run.model} {run.prompt}")
    prompt = {
        "short": random_prompt(random, 6),
        "prose": random_prompt(random, 70),
        "long": random_prompt(random, 400),
        "one-word": " the" * 120,
        "one-sentence": f"{random_prompt(random, 9)}. " * 12,
        "numbers": ", ".join(str(random.randint(0, 9999)) for _ in range(12)),
    }[run.prompt]
    flags = ["--prompt", prompt, "--decode", str(DECODE_STEPS), "--floor", ",".join(sorted(precisions))]
    run.reference.parent.mkdir(parents=True, exist_ok=True)
    if run.model == "gpt2":
        flags.append("--raw")
    elif (run.model, run.prompt) == ("smolvlm", "prose"):
        landscape(300, 400).save(picture := run.reference.with_name("picture.png"))
        flags += ["--image", str(picture), "--no-slices"]
    with contextlib.redirect_stdout(io.StringIO()):
        if reference([MODELS[run.model], *flags, "--dump", str(run.reference)]) != 0:
            raise RuntimeError(f"reference failed on {run.reference}")


@torch.no_grad()
def _make_port(run: Run, port: Any) -> None:
    """Prefills in chunks, and decodes the port's own choices."""
    ids = torch.from_numpy(np.fromfile(run.reference / "ids.i32", "<i4")).long()
    pictures = {}
    if (file := run.reference / "pixels.f32").exists():
        edge = port.config.vision_config.image_size
        pictures["pixel_values"] = torch.from_numpy(np.fromfile(file, "<f4")).view(1, -1, 3, edge, edge).to(port.dtype)
    cache, chunks, best = engines.cache(port, run.engine), ids.split(len(ids) if pictures else _CHUNK), []
    shutil.rmtree(run.ours, ignore_errors=True)
    with layerbisect.capture(port, run.ours, prompt_rows=len(ids), precision=ENGINES[run.engine]):
        for rows in chunks:
            logits = port(rows[None], cache=cache, use_cache=True, **pictures).logits[0]
            best.append(logits.float().log_softmax(-1).topk(_BEST))
        for _ in range(DECODE_STEPS):
            logits = port(logits[-1:].argmax(-1)[None], cache=cache, use_cache=True).logits[0]
    with layerbisect.Writer(run.served, precision=ENGINES[run.engine]) as served:
        served.append("ids", ids)
        for values, tokens in best:
            for name, rows in {"argmax": tokens[:, 0], "topk.ids": tokens, "topk.logits": values}.items():
                served.append(name, rows)
