"""What the user is told, and what goes wrong."""

import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from .._folder import DumpError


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
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:400] or type(error).__name__
        raise InputError(f"{subject}: {reason.rstrip('.')}" + (f"; {advice}" if advice else "")) from error


def regular_file(path: Path) -> Path:
    """Opening anything else could block for ever."""
    with blame(str(path)):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path}: is not a regular file")
    return path


def read_bytes(path: Path, limit: int) -> bytes:
    with blame(str(path)):
        if regular_file(path).stat().st_size > limit:
            raise InputError(f"{path}: is larger than the limit of {limit >> 20} MB")
        return path.read_bytes()


def read_json(path: Path, limit: int = 256 << 20) -> Any:
    with blame(f"{path}: is not valid JSON"):
        return json.loads(read_bytes(path, limit))  # given bytes, json skips a BOM
