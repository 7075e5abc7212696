"""What the user is told, and what goes wrong."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from .._folder import DumpError

OUT_OF_MEMORY = "out of memory; try a smaller picture, or a lower --weight-budget"


class InputError(Exception):
    """A wrong call or an unreadable input. The message names the flag or file, and the exit code is 2."""


def write(stream: TextIO, text: str) -> None:
    """A closed pipe stops nothing: the dump is still wanted, and the exit code must say whether it was made."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes once more as it exits
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise InputError(f"can't write to stdout: {error.strerror}") from error


def notice(text: str) -> None:
    write(sys.stderr, f"note: {text}\n")


@contextmanager
def blame(subject: str, advice: str = "") -> Iterator[None]:
    """Reports whatever a library raises as a fault of `subject`: given a damaged file, they raise almost anything."""
    try:
        yield
    except (InputError, DumpError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # the second is torch's
            raise InputError(f"{subject}: {OUT_OF_MEMORY}") from error
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:400] or type(error).__name__
        raise InputError(f"{subject}: {reason.rstrip('.')}" + (f"; {advice}" if advice else "")) from error
