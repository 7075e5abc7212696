"""The worker's end of its link to `probe`: JSON lines on a socket, and matrices in a file that has no name.

`probe` hands over the socket as stdin and the file as stdout. Neither outlives the two processes.
"""

import json
import mmap
import os
import queue
import threading
from typing import Any

import numpy as np

Message = dict[str, Any]


class Channel:
    def __init__(self, socket: int, file: int) -> None:
        self._writer, self._file = os.fdopen(os.dup(socket), "w", encoding="utf-8"), file
        self._received: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[socket], daemon=True).start()

    def receive(self) -> Message:
        message: Message = json.loads(self._received.get())
        return message

    def send(self, message: Message) -> None:
        self._writer.write(json.dumps(message) + "\n")
        self._writer.flush()

    def read_matrix(self, shape: list[int]) -> np.ndarray:
        if 0 in shape:
            return np.zeros(shape, np.float32)
        with mmap.mmap(self._file, 4 * shape[0] * shape[1]) as mapped:
            return np.frombuffer(mapped, "<f4").reshape(shape).copy()

    def write_matrix(self, rows: np.ndarray) -> list[int]:
        """Gives the shape, for the message that announces it."""
        # A full disk is an error for a write, where it would be a crash for a store into a mapping.
        with os.fdopen(self._file, "wb", closefd=False) as file:
            file.seek(0)
            file.write(np.ascontiguousarray(rows, "<f4").data)
        return list(rows.shape)

    def _listen(self, socket: int) -> None:
        """However `probe` ends, the socket closes, and the worker goes with it even in the middle of a replay."""
        try:
            for line in os.fdopen(socket, encoding="utf-8"):
                self._received.put(line)
        finally:
            os._exit(0)
