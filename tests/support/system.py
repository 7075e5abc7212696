"""The hard conditions that programs are run under: a terminal, little memory, a full disk."""

import contextlib
import os
import pty
import resource
import signal
import subprocess
import termios

# A GPU machine's many threads would each reserve address space.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def cap_memory():
    """For `preexec_fn`: 4 GB of address space."""
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))


def cap_files(size=1000):
    """For `preexec_fn`: writing past `size` bytes of a file fails, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@contextlib.contextmanager
def full_disk():
    """The same for this process."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    cap_files()
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def on_a_terminal(*command, columns=120, **variables):
    """What the command shows there."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    neutral = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=neutral | variables):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    return shown
