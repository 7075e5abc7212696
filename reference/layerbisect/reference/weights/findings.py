"""Words what the checks found, one line for all the layers that share a problem."""

from collections import defaultdict
from itertools import groupby

from .names import without_layer

_MOST_LINES = 20


class Findings:
    def __init__(self) -> None:
        self._layers: dict[tuple[str, str], list[int | None]] = defaultdict(list)

    def __len__(self) -> int:
        return sum(map(len, self._layers.values()))

    def add(self, name: str, problem: str) -> None:
        pattern, layer = without_layer(name)
        self._layers[pattern, problem].append(layer)

    def lines(self) -> list[str]:
        lines = [f"{_name(pattern, layers)} {problem}" for (pattern, problem), layers in sorted(self._layers.items())]
        rest = len(lines) - _MOST_LINES
        return lines[:_MOST_LINES] + ([f"and {rest} more findings"] if rest > 0 else [])


def _name(pattern: str, layers: list[int | None]) -> str:
    """Such as blk.3.attn_q.weight, or blk.{0-2,5}.attn_q.weight."""
    numbers = sorted(layer for layer in layers if layer is not None)
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])]
    ranges = ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return pattern.replace("{N}", ranges if len(numbers) == 1 else f"{{{ranges}}}")
