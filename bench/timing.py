"""How the benchmarks time a piece of work."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Used:
    """By a process and its children."""

    printed: str
    seconds: float
    resident: int
    heap: int  # the resident memory that no file backs; mapped weights and libraries can be evicted


def measured(*command: object, code: int = 0) -> Used:
    start, resident, heap = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as said:
        with psutil.Popen([str(word) for word in command], stdout=printed, stderr=said) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    memories = [each.memory_info() for each in (process, *process.children(recursive=True))]
                    resident = max(resident, sum(memory.rss for memory in memories))
                    heap = max(heap, sum(memory.rss - getattr(memory, "shared", 0) for memory in memories))
                time.sleep(0.1)
        seconds = time.perf_counter() - start
        printed.seek(0)
        said.seek(0)
        if process.returncode != code:
            sys.exit(f"{command[0]} exited with {process.returncode}:\n{said.read()}{printed.read()[:2000]}")
        return Used(printed.read(), seconds, resident, heap)


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))
