"""Words what the checks found, one line for all the layers that share a problem."""

import sys
from collections import defaultdict

from torch import Tensor

from ..._words import ranges, some
from ..errors import notice, write
from .entry import Outcome
from .names import without_layer

_MOST_LINES = 20
_REPLACED = "the run uses the checkpoint's"


class Findings:
    def __init__(self) -> None:
        self._layers: dict[tuple[str, str], list[int | None]] = defaultdict(list)
        self._sound = self._wrong = 0
        self.adopted: set[Tensor] = set()  # the weights that have the engine's values
        self.lacking: list[str] = []
        self.unused: list[str] = []
        self._rearranged: list[str] = []
        self.rescaled_layers = 0

    def add(self, outcome: Outcome) -> None:
        if outcome.problem:
            self._wrong += 1
            pattern, layer = without_layer(outcome.entry.name)
            remedy = "the run undoes that" if outcome.fits else _REPLACED
            self._layers[pattern, f"{outcome.problem}; {remedy}"].append(layer)
        elif outcome.lacks_rows:
            self.lacking.append(f"part of {outcome.entry.name}")
        else:
            self._sound += 1
            if outcome.is_rearranged:
                self._rearranged.append(outcome.entry.name)

    def warnings(self) -> list[str]:
        """What is wrong in the files. One absent tensor is a mistake, and several are a part of the model."""
        lines = [f"{_name(pattern, layers)} {problem}" for (pattern, problem), layers in sorted(self._layers.items())]
        if len(self.lacking) == 1:
            lines.append(f"{self.lacking[0]} is missing; {_REPLACED}")
        rest = len(lines) - _MOST_LINES
        return lines[:_MOST_LINES] + ([f"and {rest} more findings"] if rest > 0 else [])

    def notes(self) -> list[str]:
        count = self._sound + self._wrong + len(self.lacking)
        line = f"{self._sound} of {count} tensors are the checkpoint's, within what their types explain"
        if self.rescaled_layers:
            line += f"; in {self.rescaled_layers} of the layers they have scales that cancel, as after AWQ"
        if len(self.lacking) > 1:
            line += f"; the files lack {some(self.lacking)}, for which {_REPLACED}"
        lists = {
            "stored shifted by 1 or interleaved, which the engine must expect": self._rearranged,
            "neither checked nor used": self.unused,
        }
        return [line, *(f"{label}: {some(sorted(names))}" for label, names in lists.items() if names)]

    def report(self) -> None:
        for line in self.warnings():
            write(sys.stderr, f"warning: --weights: {line}\n")
        for line in self.notes():
            notice(f"--weights: {line}")


def _name(pattern: str, layers: list[int | None]) -> str:
    """Such as blk.3.attn_q.weight, or blk.{0-2,5}.attn_q.weight."""
    numbers = [layer for layer in layers if layer is not None]
    return pattern.replace("{N}", ranges(numbers) if len(numbers) == 1 else f"{{{ranges(numbers)}}}")
