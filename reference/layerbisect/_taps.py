"""The names of taps and side files, from the table that the Rust reader has too, and the value of `--taps`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

# In a checkout this is a link to dump/taps.json.
_TABLE = json.loads(Path(__file__).with_name("taps.json").read_text())
_ENTRIES: dict[str, dict[str, Any]] = {entry["name"]: entry for entry in _TABLE["taps"] + _TABLE["side_files"]}
_NUMBER = re.compile(r"(?<=\.)(0|[1-9][0-9]*)(?=\.|\Z)")
_MOST_LAYERS = 1000


def _entry(name: str) -> dict[str, Any]:
    """What the table says of a tap or a side file. It is empty for any other name."""
    entry = {} if "{" in name else _ENTRIES.get(_NUMBER.sub("{N}", site(name)), {})
    return {} if name != site(name) and entry.get("rows") == "picture" else entry


def is_tap(name: str) -> bool:
    return "rows" in _entry(name)


def is_side_file(name: str) -> bool:
    """Whether `name` is never compared itself, and says more about a tap, as `topk.ids` does."""
    return "beside" in _entry(name)


def tap_of(name: str) -> str:
    """The tap that a side file is written with. A tap is its own."""
    if not is_side_file(name):
        return name
    beside: str = _entry(name)["beside"].replace("{N}", "".join(_NUMBER.findall(name)))
    return name.replace(site(name), beside)


def is_per_token(tap: str) -> bool:
    """Whether the tap has a row for each token, as all do from `ids` on that are not the tower's."""
    return _entry(tap).get("rows") != "picture"


def has_one_value_a_row(name: str) -> bool:
    return _entry(name).get("values") in ("id", "float")


def all_taps(layers: int, tower_layers: int, deepstack_sets: int) -> Iterator[str]:
    for entry in _TABLE["taps"]:
        name = entry["name"]
        count = {"vision": tower_layers, "deepstack": deepstack_sets}.get(name.split(".")[0], layers)
        for index in range(count if "{N}" in name else 1):
            tap = name.format(N=index)
            yield from [tap, f"decode.{tap}"] if entry["rows"] == "token" else [tap]


def recognise(name: str) -> str | None:
    """The tap that a file or a module of this name holds, by the table's aliases. `Layer_07` is `layer.7.out`."""
    words = _words(name)
    prefix = "decode." if words[:1] == ["decode"] else ""
    words = words[1:] if prefix else words
    while words and words[0] in _TABLE["wrappers"]:
        words.pop(0)
    if words == ["deepstack"] and not prefix:  # every set in one tensor
        return "deepstack"
    index = next((int(word) for word in words if word.isdecimal()), 0)
    tap = prefix + _tap_of_form().get(_form(words), "").format(N=index)
    return tap if is_tap(tap) else None


@cache
def _tap_of_form() -> dict[str, str]:
    names = ((name, entry["name"]) for entry in _TABLE["taps"] for name in [entry["name"], *entry["aliases"]])
    return {_form(_words(name.format(N=0))): tap for name, tap in names}


def _words(name: str) -> list[str]:
    """Splits at separators, and between letters and digits."""
    return re.findall(r"[0-9]+|[^0-9._/-]+", name.lower())


def _form(words: list[str]) -> str:
    return " ".join("#" if word.isdecimal() else word for word in words)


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
            # One layer settles every word that names no number, and all layers make thousands of names.
            if not any(_selects(word, tap) for count in (1, _MOST_LAYERS) for tap in all_taps(count, count, count)):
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
    if word in ("inputs", "layers"):
        return word in _entry(tap).get("sets", ())
    return word == "all" or fnmatchcase(tap, word) or fnmatchcase(site(tap), word)
