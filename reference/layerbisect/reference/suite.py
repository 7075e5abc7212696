"""Turns `--suite FILE` into one call for each case."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .errors import InputError
from .files import read_json
from .options import Options, check, parse

# A case may not change these: the model is loaded once, and the suite chooses the folders.
_SHARED = ("model", "revision", "suite", "dump", "device", "weights", "weight_budget", "trust_remote_code")
_PATHS = ("video", "messages", "inputs_from")


def read_cases(arguments: Sequence[str], common: Options, path: Path) -> dict[str, Options]:
    """Each case's options by its name. `arguments`, the command line that gave `common`, apply to all."""
    suite = read_json(path)
    entries = suite.get("cases") if isinstance(suite, dict) else None
    if not isinstance(entries, list) or not entries:
        raise InputError(f'{path}: wants {{"cases": [{{"name": "cat", "args": ["--image", "cat.png"]}}]}}')
    cases: dict[str, Options] = {}
    for index, entry in enumerate(entries):
        name, own = _fields(entry, f"{path}: cases[{index}]")
        if name.lower() in map(str.lower, cases):
            raise InputError(f"{path}: has two cases named {name}")
        try:
            cases[name] = _options(parse([*arguments, *own]), common, name, path.parent)
        except InputError as error:
            raise InputError(f"{path}: case {name}: {error}") from error
    return cases


def _fields(entry: Any, place: str) -> tuple[str, list[str]]:
    name, own = (entry.get("name"), entry.get("args", [])) if isinstance(entry, dict) else (None, None)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+ -]*", name):
        raise InputError(f'{place}: wants a "name" that can be a folder\'s: letters, digits, spaces and _ . + -')
    if not isinstance(own, list) or not all(isinstance(word, str) for word in own):
        raise InputError(f'{place}: "args" must be a list of strings')
    return name, own


def _options(case: Options, common: Options, name: str, folder: Path) -> Options:
    if changed := [key for key in _SHARED if getattr(case, key) != getattr(common, key)]:
        raise InputError(f"{changed[0].replace('_', '-')} is the same for all cases; give it on the command line")
    # Paths from the command line stay as they are; a case's own are relative to the suite.
    own: dict[str, Any] = {key: folder / path for key in _PATHS if (path := getattr(case, key)) != getattr(common, key)}
    images = common.image + [folder / path for path in case.image[len(common.image) :]]
    case = replace(case, **own, image=images, suite=None, dump=common.dump and str(Path(common.dump, name)))
    check(case)
    return case
