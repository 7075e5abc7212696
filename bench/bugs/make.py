"""Dumps the ports of one model at each precision, and works out the truth of each from its f32 run."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import layerbisect
import torch

from bench.accuracy.precision import converted
from bench.accuracy.taps import wrong_taps

from . import dumps, programs
from .cases import DECODE_STEPS, PRECISIONS, STATED, Case, Truth
from .patcher import Patcher
from .registry import Place
from .subjects import Request, Subject

_TAPS = "ids,positions,pixels,vision.*,pooled,embed,layer.*.out,final_norm,argmax"


def make(cases: Sequence[Case], seed: int) -> list[str]:
    """Makes cases of one model, and gives a line for each. A checkpoint and a reference that are there are kept."""
    workshop = _Workshop(cases[0], seed)
    exact = workshop.subject.load()
    truths = [workshop.truth(exact, case) for case in cases]
    for precision in PRECISIONS:
        model = converted(exact, precision)
        for case in (case for case in cases if precision in case.precisions):
            workshop.dump_port(model, case, precision)
        del model  # a real one takes gigabytes
    lines = []
    for case, truth in zip(cases, truths, strict=True):
        case.save("truth", truth)
        found = f"{len(truth.rows)} rows of {truth.first_tap} are off by {truth.error:.2%}"
        lines.append(f"{case.name}: {found if case.bug else 'equals the reference in f32'}")
    return lines


class _Workshop:
    def __init__(self, first: Case, seed: int) -> None:
        self.subject, self.seed = Subject(first.model, first.folder.parent, seed), seed
        if not (first.reference / "manifest.json").exists():
            floors = ",".join(sorted(set(STATED.values())))
            flags = [f"--floor={floors}", f"--decode={DECODE_STEPS}", f"--dump={first.reference}"]
            programs.reference(*self.subject.request.flags, *flags)
        self.tokens = dumps.ids(first.reference, "decode.ids")

    def truth(self, exact: Any, case: Case) -> Truth:
        shutil.rmtree(case.folder, ignore_errors=True)
        case.folder.mkdir()
        place = self.dump_port(exact, case, "f32")
        wrong, other_input = wrong_taps(case.reference, case.folder / "f32"), self.subject.other_request.flags
        if not (case.folder / "f32" / "final_norm.f32").exists():
            raise RuntimeError(f"{case.name}: names are tested at final_norm, which `capture` did not find")
        if not case.bug:
            if wrong:
                raise RuntimeError(f"{case.name}: its {wrong[0]} is not the reference's")
            return Truth(None, [], 0.0, None, other_input)
        if not wrong:
            raise RuntimeError(f"{case.name} changes nothing")
        rows, error = dumps.wrong_rows(case.reference, case.folder / "f32", wrong[0])
        if place and not _lies_at(place, wrong[0], rows):
            raise RuntimeError(f"{case.name} states {place}, but is wrong in the rows {rows} of {wrong[0]}")
        self._dump_other_prompt(exact, case)
        return Truth(wrong[0], rows, error, place, other_input)

    def dump_port(self, model: Any, case: Case, precision: str) -> Place | None:
        with ExitStack() as undo:
            place = self._patch(model, case, self.subject.request, undo)
            _dump(model, self.subject.request, self.tokens, case.folder / precision, _TAPS)
        return place

    def _dump_other_prompt(self, exact: Any, case: Case) -> None:
        """The bug chooses the tokens, as a program that makes the same mistake will."""
        request, buggy = self.subject.other_request, case.other_dump(with_bug=True)
        with ExitStack() as undo:
            self._patch(exact, case, request, undo)
            _dump(exact, request, None, buggy, "ids,final_norm")
        _dump(exact, request, dumps.ids(buggy, "decode.ids"), case.other_dump(with_bug=False), "ids,final_norm")

    def _patch(self, model: Any, case: Case, request: Request, undo: ExitStack) -> Place | None:
        patcher = Patcher(model, request.rows, f"{self.seed} {case.name}", undo)
        return case.bug.patch(patcher) if case.bug else None


@torch.no_grad()
def _dump(model: Any, request: Request, tokens: list[int] | None, folder: Path, taps: str) -> None:
    """Runs the prompt and the decode steps, which are greedy without `tokens`, and leaves bare files."""
    with layerbisect.capture(model, folder, taps=taps, prompt_rows=request.rows):
        output = model(**request.inputs, use_cache=True)
        for step in range(DECODE_STEPS):
            token = tokens[step] if tokens else int(output.logits[0, -1].argmax())
            output = model(input_ids=torch.tensor([[token]]), cache=output.cache, use_cache=True)
    dumps.make_bare(folder)


def _lies_at(place: Place, tap: str, rows: list[int]) -> bool:
    start = ("decode." if place.decode_only else "") + (f"layer.{place.layers[0]}." if place.layers else "layer.")
    return tap.startswith(start) and (rows[0] == place.first_row or bool(place.experts))
