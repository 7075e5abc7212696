"""The precisions and their spellings, from the table that the Rust reader has too."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

# In a checkout this is a link to dump/precisions.json.
_TABLE = json.loads(Path(__file__).with_name("precisions.json").read_text())
PRECISIONS: tuple[str, ...] = tuple(entry["name"] for entry in _TABLE["precisions"])
ADVICE: str = _TABLE["advice"]


def precision_of(spelling: str) -> str | None:
    """The precision that a word such as `bfloat16` or `Q4_K_M` stands for."""
    word = spelling.lower().replace("-", "_")
    for entry in _TABLE["precisions"]:
        if any(fnmatchcase(word, pattern) for pattern in (entry["name"], *entry["spellings"])):
            return str(entry["name"])
    return None
