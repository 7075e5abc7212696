"""Which ports to make of one model."""

from dataclasses import dataclass
from random import Random

from .bugs import BUGS

_PAIRS = [
    ("pixel-bgr", "rope-theta"),
    ("tower-activation", "gqa-tiled"),
    ("positions-1d", "norm-offset-missing"),
    ("qk-norm-missing", "activation"),
    ("rope-pairs", "gate-up-swapped"),
    ("attn-scale", "final-norm-missing"),
]
# It needs the picture of an earlier request, which no dump holds, so it must be located and get no name.
_UNPROVABLE = {"prefix-cache-ignores-image"}
# Views besides the default one, and the share of broken ports that are also scored in each.
_SHARE_OF_VIEWS = {"argmax": 1.0, "blocks": 0.12, "some-layers": 0.2, "no-tower": 0.2}


@dataclass(frozen=True)
class Recipe:
    name: str
    kind: str
    source: str
    bugs: tuple[str, ...]  # names in BUGS, or ids for probe --fault
    chunk: int
    views: tuple[str, ...]


def plan(model: str, seed: int, probe_faults: list[str]) -> list[Recipe]:
    """`probe_faults` are the ids that probe can inject into this model."""
    if model == "smolvlm-picture":  # its text layers are those of "smolvlm"
        of_tower = [bug for bug in BUGS.values() if model in bug.models]
        ports = [("healthy", ()), *(("fault" if bug.in_catalogue else "outside", (bug.id,)) for bug in of_tower)]
        return [Recipe("".join(bugs) or kind, kind, "transformers", bugs, 0, ("default",)) for kind, bugs in ports]
    is_real = model == "smolvlm"  # a run costs ten times as much, so there are fewer of the optional ones
    views = {view: share for view, share in _SHARE_OF_VIEWS.items() if not (is_real and view == "no-tower")}

    def healthy(source: str, chunk: int) -> Recipe:
        return Recipe(f"{source}-chunk-{chunk}", "healthy", source, (), chunk, ("default", *(() if chunk else views)))

    def broken(kind: str, source: str, *bugs: str) -> Recipe:
        name = "+".join(bugs) + (".probe" if source == "probe" else "")
        random = Random(f"{seed} {model} {name} plan")
        extra = [view for view, share in views.items() if kind != "pair" and random.random() < share]
        return Recipe(name, kind, source, bugs, random.choice([0, 0, 0, 64]), ("default", *extra))

    patched = {name: bug for name, bug in BUGS.items() if model in bug.models}
    # The real model gets no picture, and probe refuses a fault of the cache's key without one.
    unwritten = [fault for fault in probe_faults if fault not in BUGS and not (is_real and fault in _UNPROVABLE)]
    # A few faults come from probe as well, in forms and with values that the patches may lack.
    twice = Random(f"{seed} {model}").sample([fault for fault in probe_faults if fault in patched], 1 if is_real else 5)
    return [
        *(healthy("transformers", chunk) for chunk in (0, 37)),
        *(healthy("probe", chunk) for chunk in (() if is_real else (64,))),
        *(broken("fault" if bug.in_catalogue else "outside", "transformers", name) for name, bug in patched.items()),
        *(broken("outside" if fault in _UNPROVABLE else "fault", "probe", fault) for fault in unwritten + twice),
        *(broken("pair", "transformers", *pair) for pair in _PAIRS if all(name in patched for name in pair)),
    ]
