"""Hands what `probe` gave it to the server at the path in its argument, and lasts as long as the worker."""

import os
import socket
import sys
from pathlib import Path

with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [bytes(Path.cwd())], [0, 1, 2])
    os.close(0)  # `probe` must see its socket close when the worker ends
    server.recv(1)
