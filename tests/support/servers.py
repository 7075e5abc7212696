"""Runs real inference servers."""

import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection


@contextmanager
def serving(command, log, environment=None):
    """Runs a server on a free port of loopback, and gives its URL once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as said, subprocess.Popen(words, stdout=said, stderr=said, env=environment) as server:
        try:
            while not _is_ready(port):
                assert server.poll() is None, log.read_text()[-3000:]
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def _is_ready(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
