"""client.py SOCKET [ARGUMENTS]: has the server run `reference` in its place, and gives the exit code."""

import json
import os
import socket
import sys
from pathlib import Path

with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [json.dumps([str(Path.cwd()), *sys.argv[2:]]).encode()], [0, 1, 2])
    os.close(0)  # `probe` must see its socket close when the worker ends
    sys.exit((server.recv(1) or [2])[0])
