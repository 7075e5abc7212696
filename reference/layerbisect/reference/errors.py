"""What the user is told on stderr."""

import json
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._folder import DumpError


class InputError(Exception):
    """A wrong call or an unreadable input. The message names the flag or file, and the exit code is 2."""


def notice(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


@contextmanager
def blame(subject: str, advice: str = "") -> Iterator[None]:
    """Reports whatever a library raises as a fault of `subject`: given a damaged file, they raise almost anything."""
    try:
        yield
    except (InputError, DumpError, BrokenPipeError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:400] or type(error).__name__
        raise InputError(f"{subject}: {reason.rstrip('.')}" + (f"; {advice}" if advice else "")) from error


def read_bytes(path: Path, limit: int) -> bytes:
    """A regular file's contents. Anything else could block for ever."""
    with blame(str(path)):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: is not a regular file")
        if status.st_size > limit:
            raise InputError(f"{path}: is larger than the limit of {limit >> 20} MB")
        return path.read_bytes()


def read_json(path: Path, limit: int = 256 << 20) -> Any:
    with blame(f"{path}: is not valid JSON"):
        return json.loads(read_bytes(path, limit))  # given bytes, json skips a BOM
