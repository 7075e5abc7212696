"""Runs `reference` in this process, which spares its imports, and `probe` in another."""

import contextlib
import io
import os
import subprocess
from pathlib import Path

from layerbisect.reference.cli import main

_SECONDS = 600


class Failure(Exception):
    """A program crashed, refused or took too long."""


def reference(*flags: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            code = main(flags)
        except Exception as error:
            raise Failure(f"reference crashed: {error!r}") from error
    if code != 0:
        raise Failure(f"reference: {_last_words(errors.getvalue())}")


def probe(programs: Path, *flags: str) -> str:
    """Gives what it printed. The exit codes 1 and 3 are verdicts."""
    command, one_thread = [str(programs / "probe"), *flags], {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | one_thread, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise Failure(f"probe: no answer in {_SECONDS} s") from None
    if done.returncode not in (0, 1, 3) or not done.stdout:
        raise Failure(f"probe: exit {done.returncode}: {_last_words(done.stderr)}")
    return done.stdout


def _last_words(errors: str) -> str:
    return " ".join(errors.rpartition("error: ")[2].split())[-300:]
