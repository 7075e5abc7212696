"""Works out which layers a step must run, and at which taps the port's tensors go in."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from .trace import Label, Trace


@dataclass(frozen=True)
class Plan:
    to: str  # without `decode.`
    decode: bool
    given: frozenset[str]  # the taps at which the port's tensors go in
    layers: frozenset[str]  # that the output is computed by, each named by its output's tap
    also_running: frozenset[str] = frozenset()  # for what the model reads off their caches
    at_hand: frozenset[str] = frozenset()  # outputs of the tower that only a mistake may read in place of a given one

    @property
    def tap(self) -> str:
        return f"decode.{self.to}" if self.decode else self.to

    @property
    def is_text(self) -> bool:
        return not is_of_pictures(self.to)

    def start(self, trace: Trace) -> str | None:
        """The last of the given taps that lie on the main path. None is the request."""
        in_order = [tap for tap in ("pixels", *trace.sources) if tap in self.given]
        on_path = [tap for tap in in_order if tap.endswith(("pixels", "embed", ".out", "final_norm"))]
        return next((tap for tap in reversed(on_path) if is_of_pictures(tap) != self.is_text), None)


def is_of_pictures(tap: str) -> bool:
    return tap.startswith(("pixels", "vision.", "pooled", "deepstack."))


def plans(
    tap: str, trace: Trace, is_dumped: Callable[[str], bool], first_of_each_kind: Iterable[str]
) -> Iterator[Plan]:
    """The ways to replay the step that ends at `tap`, from the cheapest to the surest.

    The labels miss what passes as a plain number. Above all, a model reads the length of its cache off some one layer.
    """
    to, decode = tap.removeprefix("decode."), tap.startswith("decode.")
    given, layers = _needs(to, decode, trace, is_dumped)
    # The port's own blocks stand in for ours, as far as they come before the end.
    order = list(trace.sources)
    blocks = {layer.replace(".out", part) for layer in layers for part in (".attn", ".mlp")}
    given |= {block for block in blocks if block in order[: order.index(to)] and is_dumped(block)}
    if any(map(is_of_pictures, [to, *layers, *given])) and "vision.embed" not in given and is_dumped("pixels"):
        reaches_pixels = "vision.layer.0.out" in layers or to == "vision.embed" or "vision.embed" not in order
        given |= {"pixels"} if reaches_pixels else set()
    tower = [tap for tap in order if tap.startswith("vision.layer.") and tap.endswith(".out")]
    neighbours = {tap for pair in pairwise(tower) if given.intersection(pair) for tap in pair} - given - layers
    at_hand = frozenset() if to.startswith("vision.") else frozenset(filter(is_dumped, neighbours))
    plan = Plan(to, decode, frozenset(given), frozenset(layers), at_hand=at_hand)
    yield plan
    yield replace(plan, also_running=frozenset(["layer.0.out"]))
    firsts = [_needs(first, decode, trace, lambda _: True)[1] for first in first_of_each_kind]
    yield replace(plan, also_running=frozenset().union(*firsts))
    yield replace(plan, also_running=frozenset(tap for tap in order if tap.endswith(".out")))


def _needs(to: str, decode: bool, trace: Trace, is_dumped: Callable[[str], bool]) -> tuple[set[str], set[str]]:
    """Follows the labels back from a tap to the port's taps. Gives those, and the layers on the way."""
    given, layers = set(), set()
    seen, waiting = {Label(to)}, [to]
    while waiting:
        tap = waiting.pop()
        sources = trace.sources.get(tap, set()) | trace.sources.get(f"decode.{tap}" if decode else tap, set())
        for label in sources - seen:
            if label.is_work:
                layers.add(label.tap)
            elif is_dumped(label.tap):
                given.add(label.tap)
            else:
                waiting.append(label.tap)
        seen |= sources
    return given, layers
