"""Under `ulimit -v` or `ulimit -d`, a library may fail in any way as it loads or starts threads, or end the process.

So the work is done in a child, and the parent says what happened.
"""

import os
import resource
import signal
import sys
import tempfile
from collections.abc import Callable

from .errors import write

_LIMITS = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
_OWN_EXIT_CODES = (0, 2, 130)
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def watched(work: Callable[[], int], is_quiet: bool) -> int:
    """Gives the exit code of `work`, or 2 if it crashed under a limit. Unless `is_quiet`, one line says so."""
    limits = {flag: resource.getrlimit(kind)[0] for flag, kind in _LIMITS.items()}
    stated = [f"`{flag} {size >> 10}`" for flag, size in limits.items() if size != resource.RLIM_INFINITY]
    if not stated or "torch" in sys.modules:  # its threads would not survive a fork
        return work()
    with tempfile.TemporaryFile() as held:
        if (child := os.fork()) == 0:
            # Our own lines go out at once. Tracebacks and what libraries print are held back.
            sys.stderr = os.fdopen(os.dup(2), "w", errors="backslashreplace", buffering=1)
            os.dup2(held.fileno(), 2)
            sys.excepthook = lambda kind, error, _: os.write(2, f"{kind.__name__}: {error}".encode(errors="replace"))
            return work()
        stops = _pass_signals_on(child)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        held.seek(0)
        printed = held.read().decode(errors="replace")
    if stops and code != 0:
        return 128 + stops[0]
    if code in _OWN_EXIT_CODES:
        write(sys.stderr, printed if code == 0 else "")
        return code
    if not is_quiet:
        last = " ".join(printed.strip().rpartition("\n")[2].split())[:200] or f"status {code}"
        write(sys.stderr, f"error: failed under {' and '.join(stated)} ({last}); raise that limit on memory\n")
    return 2


def _pass_signals_on(child: int) -> list[int]:
    """Gives the list in which they are noted."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        os.kill(child, signal.SIGTERM)

    for number in _PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, pass_on)
    return received
