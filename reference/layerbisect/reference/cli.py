"""Wires the program together, and turns failures into one line and an exit code."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import TYPE_CHECKING

from .._folder import DumpError
from .errors import OUT_OF_MEMORY, InputError, notice, write
from .memory_limit import watched
from .options import Options, parse
from .suite import read_cases

if TYPE_CHECKING:
    from .checkpoint import Checkpoint
    from .request import Request
    from .session import Session

_WORKER = "--replay-worker"  # how `probe --explain` starts us; it is no part of the interface
_SCORER = "--scorer"  # nor is this, for `layerbisect check`
_HAND_OVER = "--hand-over-weights"  # nor this, for `probe --weights`


def main(arguments: Sequence[str] | None = None) -> int:
    # Converting a layer's weights takes fresh memory each time. torch gets that five times as fast in huge pages.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if arguments is not None:  # the caller's process is not ours to fork
        return _command(arguments)
    if sys.argv[1:] in ([_WORKER], [_SCORER]):
        return watched(_serve_probe, is_quiet=True)  # `probe` tells the user
    return watched(lambda: _command(sys.argv[1:]), is_quiet=False)


def _command(arguments: Sequence[str]) -> int:
    try:
        try:
            if list(arguments[:1]) == [_HAND_OVER]:
                return _hand_over(*arguments[1:])
            options = parse(arguments)
            _run(options, read_cases(arguments, options, options.suite) if options.suite else {})
        finally:
            write(sys.stdout, "")  # flushes what argparse printed
    except (InputError, DumpError, OSError) as error:
        write(sys.stderr, f"error: {error}\n")
        return 2
    except MemoryError:
        write(sys.stderr, f"error: {OUT_OF_MEMORY}\n")
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _run(options: Options, cases: dict[str, Options]) -> None:
    # Imports come late and in order of cost: the flags are checked before any, and the files before torch's seconds.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from .checkpoint import find_checkpoint
    from .request import read_request

    checkpoint = find_checkpoint(options.model, options.trust_remote_code, options.revision)
    if not options.suite:
        request = read_request(options, checkpoint)
        _answer(_open_session(checkpoint, options), request)
        return
    # Every case is checked before any dump is replaced, and read again in its turn: all their pictures may not fit.
    session = _open_session(checkpoint, options)
    with redirect_stderr(io.StringIO()):
        for case in cases.values():
            session.prepare(read_request(case, checkpoint))
    for name, case in cases.items():
        notice(f"case {name}")
        _answer(session, read_request(case, checkpoint))


def _serve_probe() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches `probe` too, and we have nothing to clean up
    socket, file = os.dup(0), os.dup(1)
    # A model's own code may print, or ask a question.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from .replay.channel import Channel

    channel = Channel(socket, file)
    with _collector_paused():
        if sys.argv[1] == _SCORER:
            from .scorer import serve
        else:
            from .replay.worker import serve
    serve(channel)
    return 2


def _hand_over(budget: str, model: str, *weights: str) -> int:
    with os.fdopen(os.dup(1), "wb") as file:
        os.dup2(2, 1)  # a library may print
        with _collector_paused():
            from .weights.handover import hand_over
        hand_over(model or None, weights, int(budget), file)
    return 0


def _open_session(checkpoint: "Checkpoint", options: Options) -> "Session":
    with _collector_paused():
        from .session import Session
    return Session(checkpoint, options)


def _answer(session: "Session", request: "Request") -> None:
    for line in session.run(request, session.prepare(request)):
        write(sys.stdout, f"{line}\n")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing torch and transformers makes millions of objects that last. Looking for garbage takes seconds."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or extension modules report leaks
        gc.enable()
