"""Where a replay's tensors come from: the two dumps, which `probe` reads, and the worker's own healthy run."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

_KEPT_TAPS = 12  # more than one step reads


class Taps(Protocol):
    def size(self, tap: str) -> int:
        """How many values the tap has from its first row on."""

    def rows(self, tap: str) -> Tensor: ...


class Dump:
    """One side's float taps, fetched when they are needed."""

    def __init__(self, sizes: dict[str, int], fetch: Callable[[str], Tensor]) -> None:
        self._sizes = sizes
        self._fetch = lru_cache(_KEPT_TAPS)(fetch)

    def size(self, tap: str) -> int:
        return self._sizes.get(tap, 0)

    def rows(self, tap: str) -> Tensor:
        return self._fetch(tap)


class Recording:
    """Every tap of one run. They are kept in a file that has no name, since they can be as large as a dump."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self._parts: dict[str, list[tuple[int, int]]] = defaultdict(list)  # where each starts, and its values
        self.widths: dict[str, int] = {}

    def add(self, tap: str, rows: Tensor) -> None:
        self._parts[tap].append((self._file.seek(0, 2), rows.numel()))
        self.widths[tap] = rows.shape[1]
        rows.float().cpu().numpy().tofile(self._file)

    def size(self, tap: str) -> int:
        return sum(count for _, count in self._parts.get(tap, []))

    def rows(self, tap: str) -> Tensor:
        parts = []
        for start, count in self._parts[tap]:
            self._file.seek(start)
            parts.append(np.fromfile(self._file, np.float32, count))
        return torch.from_numpy(np.concatenate(parts)).view(-1, self.widths[tap])
