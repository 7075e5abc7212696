"""Times `--explain` and `layerbisect check` at real sizes, each beside its baseline, and prints a Markdown table."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from layerbisect.reference.prose import prose

from bench import GRANITE, ROOT, SMOLLM2

from .full_size import RELEASE, published_size
from .pages import write_between_marks
from .timing import Used, measured

FAULT = "rope-theta=10000"
REFERENCE, LAYERBISECT = (Path(sys.executable).with_name(name) for name in ("reference", "layerbisect"))

Line = tuple[str, str, str, str, str]  # the work, the baseline, ours, the ratio and the goal


class Case:
    """One request's reference, and a port of it in bf16."""

    def __init__(self, folder: Path, model: str, rows: int) -> None:
        from layerbisect.reference.checkpoint import find_checkpoint
        from transformers import AutoTokenizer

        self.model = find_checkpoint(model, with_code=False).folder  # so that nothing waits for the network
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        self.ids = prose(tokenizer, 0, rows)
        self.request = [self.model, "--raw", "--prompt", tokenizer.decode(self.ids)]
        self.reference, self.ours = folder / f"reference-{rows}", folder / f"ours-{rows}"
        self.reference_run = measured(REFERENCE, *self.request, "--dump", self.reference)

    def with_fault(self) -> "Case":
        measured(RELEASE / "probe", *self.request, "--dtype", "bf16", "--fault", FAULT, "--dump", self.ours)
        return self

    def explain(self, cause: str, *kept: str) -> Used:
        """`kept` are globs of the port's files, if it is to have only some."""
        ours = self.ours
        if kept:
            ours = Path(tempfile.mkdtemp(dir=self.ours.parent))
            for file in (file for glob in kept for file in self.ours.glob(glob)):
                (ours / file.name).hardlink_to(file)
        command = [RELEASE / "probe", "--explain", self.reference, ours, "--precision", "bf16"]
        return _naming(cause, *command)

    def line(self, work: str, used: Used, goal: str) -> Line:
        baseline, ratio = self.reference_run.seconds, used.seconds / self.reference_run.seconds
        ours = f"{used.seconds:.1f} s, {used.heap / 1e9:.1f} GB of heap"
        return f"`--explain`, {work}", f"a reference run, {baseline:.1f} s", ours, f"{ratio:.1f}x", goal


def _naming(cause: str, *command: object) -> Used:
    used = measured(*command, "--json", code=1)
    if (named := [one["id"] for one in json.loads(used.printed)["causes"]]) != [cause]:
        sys.exit(f"{named} were named in place of {cause}, so the time means nothing")
    return used


def _name(model: str) -> str:
    return Path(model).name.removesuffix("-Instruct")


def granite(folder: Path, _: str) -> Iterator[Line]:
    import layerbisect
    import torch
    from transformers import AutoModelForCausalLM

    case = Case(folder, GRANITE, 100)
    # 0.125 is 1/sqrt(head_dim): the scale of a port that never reads the key.
    model = AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.bfloat16, attention_multiplier=0.125)
    with torch.no_grad(), layerbisect.capture(model, case.ours):
        model(torch.tensor([case.ids]))
    del model
    yield case.line("Granite 3.1 1B, 100 rows, layer taps, a derived cause", case.explain("config-ignored"), "2x")


def rows(folder: Path, model: str) -> Iterator[Line]:
    cases = [Case(folder, model, count).with_fault() for count in (200, 2000)]
    few, many = (min(case.explain("rope-theta").seconds for _ in range(2)) for case in cases)
    work = f"`--explain`, {_name(model)}, 2,000 rows, layer taps"
    yield work, f"the same on 200 rows, {few:.1f} s", f"{many:.1f} s", f"{many / few:.1f}x", "4x"


def served(folder: Path, model: str) -> Iterator[Line]:
    case = Case(folder, model, 200).with_fault()
    for name, glob in {"the top-k files": "topk.*", "`argmax`": "argmax.*"}.items():
        used = case.explain("rope-theta", "ids.*", glob)
        yield case.line(f"{_name(model)}, 200 rows, from {name} alone", used, "4x and 2 GB")


def large(folder: Path, _: str) -> Iterator[Line]:
    case = Case(folder, str(published_size("minicpmv2_6")), 100).with_fault()
    yield case.line("a random checkpoint of 8B, 100 rows, layer taps", case.explain("rope-theta"), "3x and 4 GB")


def check(folder: Path, model: str) -> Iterator[Line]:
    case = Case(folder, model, 200).with_fault()
    os.environ["LAYERBISECT_CACHE"] = str(folder / "cache")
    command = [LAYERBISECT, "check", case.model, case.ours, *case.request[1:]]
    _naming("rope-theta", *command)
    pairs = [(case.explain("rope-theta").seconds, _naming("rope-theta", *command).seconds) for _ in range(3)]
    alone, whole = map(min, zip(*pairs, strict=True))
    work = f"`layerbisect check`, {_name(model)}, 200 rows, second run"
    yield work, f"`--explain` alone, {alone:.1f} s", f"{whole:.1f} s", f"{whole - alone:+.1f} s", "+1 s"


WORKS: dict[str, Callable[[Path, str], Iterator[Line]]] = {
    work.__name__: work for work in (granite, rows, served, large, check)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench explain_speed", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"some of {', '.join(WORKS)} (default: all)")
    parser.add_argument("--model", default=SMOLLM2, help="the small model, of one of probe's own families")
    options = parser.parse_args()
    names = options.works or list(WORKS)
    if not set(names) <= set(WORKS):
        parser.error(f"WORK is one of {', '.join(WORKS)}")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    table = ["| work | baseline | ours | ratio | goal |", "|---|---|---|---|---|"]
    print(*table, sep="\n", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for line in WORKS[name](Path(folder), options.model):
                table.append(f"| {' | '.join(line)} |")
                print(table[-1], flush=True)
    if names == list(WORKS):
        write_between_marks(ROOT / "docs" / "performance.md", "explain_speed", table)


if __name__ == "__main__":
    main()
