"""Reads the files that a user names, without blocking and within a limit."""

import json
import stat
from pathlib import Path
from typing import Any

from .errors import InputError, blame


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
