"""Forks `reference` for each client of the socket whose descriptor is its argument. It ends when its input closes."""

import importlib
import json
import os
import select
import signal
import socket
import sys
import traceback

from layerbisect.reference import cli

_LONGEST_REQUEST = 1 << 16


def main() -> None:
    # These are read on import. Each core has a worker of its own.
    os.environ |= {"OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with cli._collector_paused():
        for mode in ("replay.worker", "scorer", "weights.handover"):
            importlib.import_module(f"layerbisect.reference.{mode}")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a child
    listener = socket.socket(fileno=int(sys.argv[1]))
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                _become_reference(client)


def _become_reference(client: socket.socket) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        request, streams, _, _ = socket.recv_fds(client, _LONGEST_REQUEST, 3)
        folder, *sys.argv[1:] = json.loads(request)
        os.chdir(folder)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        client.send(bytes([cli.main()]))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # never back into the server's loop


if __name__ == "__main__":
    main()
