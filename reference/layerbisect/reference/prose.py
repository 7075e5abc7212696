"""English text of any length, for prompts that must have an exact number of tokens."""

import re
from functools import cache
from pydoc_data.topics import topics  # Python's own manual, which every installation has
from random import Random
from typing import Any

_WORDS_PER_TOKEN = 2  # at the very most


def prose(tokenizer: Any, seed: int, rows: int) -> list[int]:
    """It opens with words in a random order, so that no cache can hold the start of another seed's text."""
    words, random = _words(), Random(seed)
    start = random.randrange(len(words))
    opening = random.sample(sorted({word for word in words if word.isalpha()}), 3)
    text = opening + [words[index % len(words)] for index in range(start, start + _WORDS_PER_TOKEN * rows)]
    return list(tokenizer.encode(" ".join(text), add_special_tokens=False, verbose=False)[:rows])


@cache
def _words() -> list[str]:
    """Those of the paragraphs that hold no code."""
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    plain = [part for part in paragraphs if re.fullmatch(r"[A-Z][A-Za-z0-9\s,.;:()\"-]{100,}", part)]
    return " ".join(plain).replace('"', "").split()
