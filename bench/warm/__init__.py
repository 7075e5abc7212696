"""Spares each run of `probe` the imports of its Python child, which on a tiny model take longer than the work.

`probe` runs the `reference` that lies beside it. Here that hands its arguments and streams to a server, which has done
the imports and forks the real one. That has the server's environment. Nothing that is timed may use this.
"""

import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_HERE = Path(__file__).parent


@contextmanager
def with_warm_worker(programs: Path) -> Iterator[Path]:
    """Gives a folder to use in place of `programs`."""
    if (programs / "reference").exists():  # then another release's worker is wanted
        yield programs
        return
    with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as listener:
        folder = Path(name)
        for program in ("probe", "compare"):
            shutil.copy(programs / program, folder)
        listener.bind(str(folder / "socket"))
        listener.listen()
        client = shlex.join([sys.executable, "-IS", str(_HERE / "client.py"), listener.getsockname()])
        (folder / "reference").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        (folder / "reference").chmod(0o700)
        command = [sys.executable, "-P", str(_HERE / "server.py"), str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()  # so that a client fails, and does not wait, if the server has
            yield folder
