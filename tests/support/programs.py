"""Runs the real programs. Each function fails the test unless the exit code is `expect` (None: any)."""

import atexit
import contextlib
import functools
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from bench.warm import with_warm_worker

from .files import PROGRAMS


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def probe(*arguments, expect=0, **options):
    """`options` go to subprocess.run. With any, its Python child starts afresh, so that it gets them too."""
    programs = PROGRAMS if options or {"--explain", "--weights"}.isdisjoint(arguments) else warm_programs()
    return _process(programs / "probe", arguments, expect, options)


@functools.cache
def warm_programs():
    """`PROGRAMS`, with a worker that has done its imports."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(with_warm_worker(PROGRAMS))


def compare(*arguments, expect=0, **options):
    return _process(PROGRAMS / "compare", arguments, expect, options)


def reference_process(*arguments, expect=0, **options):
    """The installed command. It spends seconds on imports, so most tests call `reference` instead."""
    return _process(Path(sys.executable).parent / "reference", arguments, expect, options)


def check(*arguments, expect=0, **options):
    return _process(Path(sys.executable).parent / "layerbisect", ["check", *arguments], expect, options)


def warm_check(*arguments, expect=0, **options):
    """What `layerbisect check` runs, without the seconds of imports."""
    return _process(warm_programs() / "probe", ["--check", *arguments], expect, options)


def reference(*arguments, expect=0):
    """The command's own main(), in this process."""
    from layerbisect.reference.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        code = main([str(argument) for argument in arguments])
    return _checked(Result(code, stdout.getvalue(), stderr.getvalue()), ["reference", *arguments], expect)


def _process(program, arguments, expect, options):
    command = [str(word) for word in (program, *arguments)]
    done = subprocess.run(command, capture_output=True, **{"timeout": 600} | options)
    return _checked(Result(done.returncode, done.stdout.decode(), done.stderr.decode()), command, expect)


def _checked(result, command, expect):
    told = f"{' '.join(map(str, command))}\nexit {result.code}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    if expect not in (None, result.code) or "Traceback" in result.stderr or "panicked" in result.stderr:
        raise AssertionError(told)
    return result
