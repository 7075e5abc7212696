"""Wires the program together, and turns failures into one line and an exit code."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .._folder import DumpError
from .errors import InputError, notice, write
from .options import Options, parse
from .suite import read_cases


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        try:
            options = parse(arguments)
            _run(options, read_cases(arguments, options, options.suite) if options.suite else {"": options})
        finally:
            write(sys.stdout, "")  # flushes what argparse printed
    except (InputError, DumpError, OSError) as error:
        write(sys.stderr, f"error: {error}\n")
        return 2
    except MemoryError:
        write(sys.stderr, "error: out of memory; try a smaller picture, or a lower --weight-budget\n")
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

    checkpoint = find_checkpoint(options.model, options.trust_remote_code)
    requests = {name: read_request(case, checkpoint) for name, case in cases.items()}

    with _collector_paused():
        from .session import Session

    session = Session(checkpoint, options)
    prompts = {name: session.prepare(request) for name, request in requests.items()}
    for name, request in requests.items():
        if name:
            notice(f"case {name}")
        for line in session.run(request, prompts[name]):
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
