"""Runs the planned ports at each precision, and works out the truth of each from its f32 run."""

import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

from . import taps
from .bugs import BUGS, Draw
from .cases import Case, CaseSet, Injected
from .plan import Recipe, plan
from .port import Port
from .precision import converted
from .subjects import TAPS_WITH_BLOCKS, Input, Subject, make_subject

# A real model's run costs ten times as much. A quantised port has the bf16 port's tower.
_PRECISIONS_OF_REAL = {"smolvlm": ("bf16", "q4"), "smolvlm-picture": ("bf16",)}


@dataclass(frozen=True)
class _Made:
    """What the f32 run of a recipe turned out to be."""

    given: Input
    chunk: int
    injected: list[Injected]
    wrong_taps: list[str]


def make(
    folder: Path,
    seed: int,
    probe: Path,
    models: Sequence[str],
    precisions: Sequence[str],
    wanted: Callable[[Recipe], bool] = lambda _: True,
) -> CaseSet:
    """Writes a set of cases into `folder`, which must hold none of `models` yet."""
    made = CaseSet(seed)
    for model in models:
        own = [low for low in precisions if low in _PRECISIONS_OF_REAL.get(model, precisions)]
        workshop = _Workshop(make_subject(model, folder / model, seed, own), folder, seed, probe, own)
        recipes = list(filter(wanted, plan(model, seed, workshop.probe_faults())))
        for recipe in tqdm(recipes, desc=model, unit="port", disable=None):
            cases = list(workshop.cases(recipe))
            made.cases += cases
            if not cases:
                made.inapplicable.setdefault(model, []).append(recipe.name)
    made.save(folder)
    return made


class _Workshop:
    """Makes the ports of one model."""

    def __init__(self, subject: Subject, root: Path, seed: int, probe: Path, precisions: Sequence[str]) -> None:
        self.subject, self.root, self.seed, self.probe, self.precisions = subject, root, seed, probe, precisions
        self.processor = AutoProcessor.from_pretrained(subject.folder)
        exact = AutoModelForImageTextToText.from_pretrained(subject.folder, dtype=torch.float32)
        self.models = {precision: converted(exact, precision) for precision in {"f32", *precisions}}

    def probe_faults(self) -> list[str]:
        listing = self._probe("--list-faults")
        return re.findall(r"^ +([a-z0-9-]+) ", listing, re.MULTILINE)

    def cases(self, recipe: Recipe) -> Iterator[Case]:
        made = self._in_f32(recipe)
        if made is None:
            return
        for precision in self.precisions:
            source = self._folder(recipe, precision, "all")
            if precision != "f32":
                self._run(recipe, made.given, precision)
            for view in recipe.views:
                if _is_a_case(view, precision, made.wrong_taps):
                    taps.link_view(source, self._folder(recipe, precision, view), view)
                    yield self._case(recipe, made, precision, view)
        for precision in self.models:
            shutil.rmtree(self._folder(recipe, precision, "all"))

    def _in_f32(self, recipe: Recipe) -> _Made | None:
        """Tries the inputs in a seeded order until the bug shows on one."""
        inputs = self.subject.inputs
        for given in Random(self._seed(recipe, "input")).sample(inputs, len(inputs)):
            chunk, injected = self._run(recipe, given, "f32")
            folder = self._folder(recipe, "f32", "all")
            wrong = taps.wrong_taps(given.reference, folder)
            if wrong and not recipe.bugs:
                raise RuntimeError(f"{folder} should be healthy, but its {wrong[0]} is not the reference's")
            if not recipe.bugs or any(taps.in_view(tap, "default") for tap in wrong):
                return _Made(given, chunk, injected, wrong)
            shutil.rmtree(folder)
        return None

    def _run(self, recipe: Recipe, given: Input, precision: str) -> tuple[int, list[Injected]]:
        """Dumps one port, and gives its chunk size and its bugs."""
        folder = self._folder(recipe, precision, "all")
        folder.mkdir(parents=True)
        if recipe.source == "probe":
            flags = [f"--fault={fault}" for fault in recipe.bugs] + [f"--dtype={precision}", f"--dump={folder}"]
            chunk = 0 if recipe.bugs else recipe.chunk  # a fault of chunks brings its own size
            self._probe(*given.flags(), *flags, f"--taps={TAPS_WITH_BLOCKS}", *([f"--chunk={chunk}"] if chunk else []))
            taps.strip(folder)
            return chunk, [Injected(fault) for fault in recipe.bugs]
        with ExitStack() as stack:
            port = Port(self.models[precision], self.processor, stack)
            port.chunk = recipe.chunk
            injected = []
            for name in recipe.bugs:
                BUGS[name].patch(port, draw := Draw(port, self._seed(recipe, name)))
                injected.append(draw.truth(BUGS[name].id))
            for tap, values in port.run(given).items():
                if any(taps.in_view(tap, view) for view in recipe.views):
                    taps.write(folder, tap, (values.float() if values.is_floating_point() else values).numpy())
            return port.chunk, injected

    def _probe(self, *flags: str) -> str:
        command = [str(self.probe), str(self.subject.folder), *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"{' '.join(command)} failed: {done.stderr}")
        return done.stdout

    def _case(self, recipe: Recipe, made: _Made, precision: str, view: str) -> Case:
        return Case(
            model=self.subject.name,
            name=recipe.name,
            kind=recipe.kind,
            source=recipe.source,
            precision=precision,
            view=view,
            chunk=made.chunk,
            reference=str(made.given.reference.relative_to(self.root)),
            ours=str(self._folder(recipe, precision, view).relative_to(self.root)),
            injected=made.injected,
            first_tap=next((tap for tap in made.wrong_taps if taps.in_view(tap, view)), None),
        )

    def _folder(self, recipe: Recipe, precision: str, view: str) -> Path:
        return self.root / self.subject.name / recipe.name / (precision if view == "default" else f"{precision}-{view}")

    def _seed(self, recipe: Recipe, purpose: str) -> str:
        return f"{self.seed} {self.subject.name} {recipe.name} {purpose}"


def _is_a_case(view: str, precision: str, wrong_taps: list[str]) -> bool:
    """The argmax view is for bf16, and for healthy ports and bugs that start in the prompt's text layers or head."""
    if view != "argmax":
        return True
    return precision == "bf16" and (not wrong_taps or wrong_taps[0].startswith(("layer.", "final_norm", "argmax")))
