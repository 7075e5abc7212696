"""A dump's folder while it is written: locked, private, cleared of the earlier dump and marked as unfinished."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np

from ._taps import is_side_file, is_tap

FORMAT = "layerbisect-dump"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = ".unfinished"
# The NumPy type of each suffix. NumPy has no bfloat16, so those values travel as their bits.
TYPES = {"f32": "<f4", "f16": "<f2", "bf16": "<u2", "f64": "<f8", "i32": "<i4", "i64": "<i8"}


class DumpError(Exception):
    """A dump can't be written or read. The message names the file and says what to do."""


class Folder:
    """Marks and replaces a dump as the Rust writer does, so that either can replace the other's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _made(path):
            self._refuse_foreign_files()
            self._lock: int | None = self._take_lock()
        try:
            self._remove_earlier_dump()
        except OSError as error:
            self.release()
            raise DumpError(f"{error.filename}: can't be replaced: {error.strerror}") from error

    @classmethod
    def of_rank(cls, path: Path, rank: int) -> Self:
        """Rank 0's part is the dump's folder itself, and the others' lie inside it."""
        if rank == 0:
            return cls(path)
        with _made(path):
            return cls(path / f"rank-{rank}")

    def write(self, name: str, data: bytes | np.ndarray, *, append: bool = False) -> None:
        """Makes a new file, or adds to one. It is opened anew each time: taps can outnumber the open-file limit."""
        try:
            with os.fdopen(self._open(name, os.O_APPEND if append else os.O_CREAT | os.O_EXCL), "wb") as file:
                file.write(data if isinstance(data, bytes) else data.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise DumpError(f"{self.path / name}: can't be written: {error.strerror}") from error

    def finish(self) -> None:
        (self.path / UNFINISHED).unlink()
        self.release()

    def release(self) -> None:
        """Lets other writers in. Unless `finish` came first, readers will refuse the folder."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _open(self, name: str, flags: int) -> int:
        return os.open(self.path / name, flags | os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)

    def _take_lock(self) -> int:
        descriptor = self._open(UNFINISHED, os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A writer that finished between the open and the lock has unlinked the file that is now locked.
            if os.fstat(descriptor).st_nlink > 0:
                return descriptor
        except BlockingIOError:
            pass
        os.close(descriptor)
        raise DumpError(f"{self.path}: another program is writing a dump here; wait for it, or use another folder")

    def _refuse_foreign_files(self) -> None:
        """Writing a dump removes the files that have a dump's names, so those must be an earlier dump's."""
        names, manifest = sorted(entry.name for entry in self.path.iterdir()), self.path / MANIFEST
        has_taps = any(map(_is_tensor_file, names))
        if UNFINISHED in names:  # an interrupted writer may have left half a manifest
            foreign = []
        elif manifest.exists() and not manifest.is_symlink():  # a link is only unlinked
            foreign = [] if _is_dump_manifest(manifest, has_taps) else [MANIFEST]
        else:
            is_bare_dump = has_taps and all(map(_is_dump_file, names))
            foreign = [name for name in names if not is_bare_dump and name != MANIFEST and _is_dump_file(name)]
        foreign += [name for name in names if name.endswith(".npy") and _is_tensor_file(name)]  # we never write these
        if foreign:
            raise DumpError(f"{self.path / foreign[0]}: is not a dump's, and would be lost; dump to another folder")

    def _remove_earlier_dump(self) -> None:
        names = {entry.name for entry in self.path.iterdir() if not re.fullmatch("rank-[0-9]+", entry.name)}
        names -= {UNFINISHED}
        ours = set(filter(_is_dump_file, names))
        for name in sorted(ours, key=lambda name: name != MANIFEST):
            (self.path / name).unlink()
        if ours == names:  # a folder that holds other things is the user's, and keeps its mode
            self.path.chmod(0o700)


@contextmanager
def _made(path: Path) -> Iterator[None]:
    if path.is_symlink():
        raise DumpError(f"{path}: is a symlink, and dumps are not written through one; give the real folder")
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise DumpError(f"{path}: can't be made a dump folder: {error.strerror}") from error


def _is_dump_manifest(path: Path, is_beside_taps: bool) -> bool:
    try:
        manifest = json.loads(path.read_bytes()) if path.is_file() else None
    except (ValueError, RecursionError):
        return False
    if not isinstance(manifest, dict):
        return False
    if "format" in manifest:
        return bool(manifest["format"] == FORMAT)
    return is_beside_taps and manifest.get("version") == FORMAT_VERSION


def _is_dump_file(name: str) -> bool:
    return name == MANIFEST or _is_picture_file(name) or _is_tensor_file(name)


def _is_picture_file(name: str) -> bool:
    return re.fullmatch(r"picture\.[0-9]+\.[^.]*", name) is not None


def _is_tensor_file(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return (suffix in TYPES or suffix == "npy") and (is_tap(stem) or is_side_file(stem))
