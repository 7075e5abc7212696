"""The names of taps, and the value of `--taps`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

_PICTURE_TAPS = ["pixels", "vision.embed", "vision.layer.{}.out", "pooled", "deepstack.{}"]
_TOKEN_TAPS = [
    "ids",
    "embed",
    "positions",
    "layer.{}.attn",
    "layer.{}.mlp",
    "layer.{}.out",
    "final_norm",
    "logits",
    "argmax",
]
_ALL = _PICTURE_TAPS + _TOKEN_TAPS + [f"decode.{tap}" for tap in _TOKEN_TAPS]
_NAME = re.compile("|".join(re.escape(tap).replace(r"\{\}", "(?:0|[1-9][0-9]*)") for tap in _ALL))
_MOST_LAYERS = 1000
_INPUTS = ("ids", "positions", "pooled", "deepstack")


def is_tap(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def all_taps(layers: int, tower_layers: int, deepstack_sets: int) -> Iterator[str]:
    for tap in _ALL:
        count = {"vision": tower_layers, "deepstack": deepstack_sets}.get(tap.split(".")[0], layers)
        yield from map(tap.format, range(count)) if "{}" in tap else [tap]


def is_per_token(tap: str) -> bool:
    """Whether the tap has a row for each token, as all do from `ids` on that are not the tower's."""
    return not tap.startswith(("pixels", "vision.", "pooled", "deepstack."))


def is_top_k(name: str) -> bool:
    """Whether `name` is one of the side files that hold each row's best tokens."""
    return site(name) in ("topk.ids", "topk.logits")


def site(tap: str) -> str:
    """The prompt tap that a decode tap mirrors."""
    return tap.removeprefix("decode.")


@dataclass(frozen=True)
class TapSet:
    """Any mix of `inputs`, `layers`, `all` and globs. Whatever selects a prompt tap also selects its decode tap."""

    words: tuple[str, ...] = ("layers",)

    @classmethod
    def parse(cls, text: str) -> "TapSet":
        words = tuple(word.strip() for word in text.split(","))
        for word in words:
            if not any(_selects(word, tap) for tap in all_taps(_MOST_LAYERS, _MOST_LAYERS, _MOST_LAYERS)):
                raise ValueError(
                    f"`{word}` matches no tap; --taps wants inputs, layers, all or globs such as ids,layer.*.out"
                )
        return cls(words)

    def __contains__(self, tap: str) -> bool:
        return any(_selects(word, tap) for word in self.words)

    def only_from(self, *taps: str) -> bool:
        """Whether the set plainly names nothing but some of `taps`."""
        return set(self.words) <= set(taps)


def _selects(word: str, tap: str) -> bool:
    if word == "inputs":
        return site(tap).split(".")[0] in _INPUTS
    if word == "layers":
        return not tap.endswith((".attn", ".mlp", "logits"))
    return word == "all" or fnmatchcase(tap, word) or fnmatchcase(site(tap), word)
