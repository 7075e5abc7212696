"""Healthy bf16 ports of three mixtures of experts must pass, and one dead expert must be placed and named."""

import argparse
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random
from typing import Any

import layerbisect
import numpy as np
import torch
from layerbisect.reference.checkpoint import find_checkpoint
from layerbisect.reference.cli import main as reference
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from bench import GRANITE, ROOT
from fixtures.shrink import Architecture, shrink

from .accuracy.subjects import random_prompt
from .full_size import measure

# How many prompts each model gets, and on how many of them an expert also dies.
PROMPTS = {"mixtral": (40, 20), "deepseek_v3": (40, 20), GRANITE: (20, 5)}
DECODE_STEPS = 3
NAMED_GOAL = 0.9
_WITHOUT_ROUTES = "ids,positions,embed,layer.*.out,final_norm,argmax"


@dataclass(frozen=True)
class Case:
    model: str
    reference: str
    ours: str
    has_routes: bool
    dead: list[int] | None = None  # the layer and the expert


def make(model: str, folder: Path, seed: int, prompts: int, with_dead: int) -> list[Case]:
    """Each healthy run is dumped with and without its routes, and the broken ones take turns."""
    random = Random(f"{seed} {model}")
    is_real = model == GRANITE
    checkpoint = (
        find_checkpoint(model, False).folder if is_real else shrink(Architecture(model), folder / "model", seed)
    )
    texts = [random_prompt(random, random.randint(10, 80)) for _ in range(prompts)]
    suite = [{"name": str(index), "args": ["--prompt", text]} for index, text in enumerate(texts)]
    (folder / "suite.json").write_text(json.dumps({"cases": suite}))
    flags = ["--suite", str(folder / "suite.json"), "--decode", str(DECODE_STEPS), "--dump", str(folder / "ref")]
    with contextlib.redirect_stdout(io.StringIO()):
        if reference([str(checkpoint), *flags]) != 0:
            raise RuntimeError(f"reference failed on {checkpoint}")

    # Other kernels than the floor's, so that the rounding is other too.
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
    port = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16, **kernels)
    cases = []
    for index in range(prompts):
        ref = folder / "ref" / str(index)
        for has_routes in (False, True):
            ours = _dump(port, ref, folder / f"healthy-{index}-{int(has_routes)}", has_routes)
            cases.append(Case(model, str(ref), ours, has_routes))
        if index < with_dead:
            file = random.choice(sorted(ref.glob("layer.*.experts.i32")))
            layer, expert = int(file.name.split(".")[1]), random.choice(np.unique(np.fromfile(file, "<i4")).tolist())
            matrix = next(w for name, w in port.model.layers[layer].named_parameters() if "experts.down_proj" in name)
            kept, matrix.data = matrix.data, matrix.data.index_fill(0, torch.tensor(expert), 0)
            ours = _dump(port, ref, folder / f"dead-{index}", has_routes := index % 2 == 1)
            cases.append(Case(model, str(ref), ours, has_routes, [layer, expert]))
            matrix.data = kept
    return cases


def _dump(port: Any, ref: Path, folder: Path, has_routes: bool) -> str:
    ids, fed = (torch.from_numpy(np.fromfile(ref / f"{tap}.i32", "<i4")).long() for tap in ("ids", "decode.ids"))
    taps = "layers" if has_routes else _WITHOUT_ROUTES
    with torch.no_grad(), layerbisect.capture(port, folder, taps=taps, prompt_rows=len(ids), precision="bf16"):
        cache = None
        for rows in [ids, *fed.split(1)]:
            cache = port(rows[None], cache=cache, use_cache=True).cache
    return str(folder)


def judge(case: Case, program: list[str]) -> bool:
    command = [*program, case.reference, case.ours]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, env=environment)
    report = json.loads(done.stdout or "{}")
    if case.dead is None:
        is_right = done.returncode == 0
    else:
        named = [cause["value"] for cause in report.get("causes", []) if cause["id"] == "expert-dead"]
        experts = named if report.get("causes") else report.get("experts", {}).get("wrong")
        is_right = (report.get("layer"), experts) == (case.dead[0], case.dead[1:])
    if not is_right:
        tqdm.write(f"miss: {' '.join(command)}: {report.get('verdict')} at {report.get('tap')}; dead: {case.dead}")
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench experts", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="of the weights, prompts and dead experts; cases that are there are kept")
    add("--model", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    add("--tool", nargs="*", choices=["compare", "explain"], default=["compare", "explain"])
    add("--programs", type=Path, metavar="DIR", default=ROOT / "target" / "release", help="holds probe and compare")
    add("--jobs", type=int, default=os.cpu_count(), help="how many cases to judge at once")
    options = parser.parse_args()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    cases = [case for model in options.model for case in _cases(model, options.seed)]
    programs = {
        "compare": [str(options.programs / "compare")],
        "explain": [str(options.programs / "probe"), "--explain"],
    }

    is_met = True
    for tool in options.tool:
        # The replays don't read the port's routes, so `--explain` takes the two dumps of a run in turns.
        judged = [case for case in cases if tool == "compare" or case.has_routes == int(Path(case.reference).name) % 2]
        with ThreadPoolExecutor(options.jobs) as pool:
            results = pool.map(judge, judged, [programs[tool]] * len(judged))
            outcomes = list(zip(judged, tqdm(results, desc=tool, total=len(judged), disable=None), strict=True))
        healthy = [(case.model, is_right) for case, is_right in outcomes if not case.dead]
        dead = [(case.model, is_right) for case, is_right in outcomes if case.dead]
        for model in options.model:
            passed, named = ([is_right for name, is_right in kind if name == model] for kind in (healthy, dead))
            print(f"{tool}, {model}: {sum(passed)} of {len(passed)} healthy dumps pass", end="; ")
            print(f"{sum(named)} of {len(named)} dead experts are named")
        is_met &= all(is_right for _, is_right in healthy)
        is_met &= tool == "compare" or sum(is_right for _, is_right in dead) >= NAMED_GOAL * len(dead)
    if "explain" in options.tool and GRANITE in options.model:
        healthy_granite = next(case for case in cases if case.model == GRANITE)
        measure("--explain", [*programs["explain"], healthy_granite.reference, healthy_granite.ours])
    return int(not is_met)


def _cases(model: str, seed: int) -> list[Case]:
    folder = ROOT / "scratch" / "experts" / f"seed-{seed}" / Path(model).name
    if not (index := folder / "cases.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        index.write_text(json.dumps(list(map(asdict, make(model, folder, seed, *PROMPTS[model])))))
    return [Case(**case) for case in json.loads(index.read_text())]


if __name__ == "__main__":
    sys.exit(main())
