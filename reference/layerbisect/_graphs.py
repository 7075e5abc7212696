"""Finds the taps among the values of an exported graph, for ONNX and OpenVINO alike."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ._calls import HEAD_TAPS, JoinedCalls, check_prompt_rows
from ._layers import NORM_NAMES, is_text_stack
from ._missing import warn_of
from ._names import resolve
from ._recorder import Recorder
from ._taps import TapSet
from ._writer import Writer

_LAYER = re.compile(r"(.+)\.([0-9]+)")
# GenAI's builder fuses a layer's last add into the next norm. The final norm counts as one more layer.
_FUSED_NORM = re.compile(r"(.+)\.([0-9]+)\.(input_layernorm|final_norm_layernorm)")
_INPUTS = {"input_ids": "ids", "position_ids": "positions"}
_OUTPUTS = {"logits": "logits"}


@dataclass(frozen=True)
class Operation:
    modules: list[str]  # the paths of those that it lies in
    inputs: list[str]
    outputs: list[str]  # without those that are known to hold no floats


class Graph:
    """`operations` come in an order in which they can run."""

    def __init__(self, operations: list[Operation], inputs: list[str], outputs: list[str]) -> None:
        self._operations, self._ends = operations, [*inputs, *outputs]
        self._modules = _module_outputs(operations, outputs)

    def named(self, names: Mapping[str, str], what: str) -> dict[str, str]:
        """The value of each tap that `names` gives, by a value's name or a module's path."""
        values = self._ends + [name for operation in self._operations for name in operation.outputs]
        available = self._modules | {name: name for name in values}
        return {tap: available[source] for tap, source in resolve(names, available, what).items()}

    def found(self, sums: Mapping[str, str], what: str) -> dict[str, str]:
        """The value of each tap, by the graph's structure. `sums` has the sum inside each fused norm, by its path."""
        stacks: dict[str, dict[int, str]] = {}
        for path, value in self._modules.items():
            if (match := _LAYER.fullmatch(path)) and is_text_stack(match[1]):
                stacks.setdefault(match[1], {})[int(match[2])] = value
        if not stacks:
            raise ValueError(
                f"{what} shows no list of layers; name them, as in names={{'Add_{{N}}': 'layer.{{N}}.out'}}"
            )
        stack, layers = max(stacks.items(), key=lambda item: len(item[1]))
        norm = next(filter(None, (self._modules.get(_beside(stack, name)) for name in NORM_NAMES)), None)
        for path, value in self._modules.items():
            if (match := _FUSED_NORM.fullmatch(path)) and match[1] == stack:
                if path in sums:
                    layers[int(match[2]) - 1] = sums[path]
                if match[3] == "final_norm_layernorm":
                    norm = value
                    layers.pop(int(match[2]))
        found = {tap: name for name, tap in (_INPUTS | _OUTPUTS).items() if name in self._ends}
        found |= {f"layer.{index}.out": layers[index] for index in sorted(layers) if index >= 0}
        others = {"embed": layers.get(-1) or self._first_input(f"{stack}.0"), "final_norm": norm}
        return found | {tap: value for tap, value in others.items() if value}

    def _first_input(self, layer: str) -> str | None:
        """What the layer's first norm is given."""
        operations = (each for each in self._operations if layer in each.modules)
        normed = (each for each in operations if re.search(r"norm|\bln_", each.modules[-1]) and each.outputs)
        return next((each.inputs[0] for each in normed if each.inputs), None)


class GraphDump:
    """Adds each run of a graph to `dump`. `values` has each tap's value."""

    def __init__(
        self, dump: Writer, values: dict[str, str], taps: str, prompt_rows: int | None, config: Any = None
    ) -> None:
        check_prompt_rows(prompt_rows)
        self.values, self.calls = values, JoinedCalls(dump, prompt_rows)
        self.recorder = Recorder(config, TapSet.parse(taps), self.calls, values.keys() - {"ids", "positions"})
        dump._before_closing.insert(0, lambda: warn_of(self.recorder.finish()))

    def expect_a_whole_model(self) -> None:
        self.recorder.sought = ["ids", "positions"]
        self.recorder.not_found = [tap for tap in ("embed", "final_norm", "logits") if tap not in self.values]

    def add_run(self, read: Callable[[str], Any], arguments: Mapping[str, Any] | None = None) -> None:
        """`read` gives a value by its name. `arguments` has the inputs that the graph lacks, by transformers' names."""
        given = {name: read(self.values[tap]) for name, tap in _INPUTS.items() if tap in self.values}
        if "embed" in self.values:  # the recorder takes the ids and positions when it gets `embed`
            self.recorder.inputs.notice_request({**(arguments or {}), **given})
            self.recorder.inputs.notice_decoder({**(arguments or {}), **given})
        taps = self.values.keys() - ({"ids", "positions"} if "embed" in self.values else set())
        # The head comes last: whether it has only the last row shows against the other taps.
        for tap in sorted(taps, key=lambda tap: (tap != "embed", tap in HEAD_TAPS, tap)):
            if (rows := read(self.values[tap])) is not None:
                self.recorder.record(tap, rows)


def enclosing(path: Iterable[str]) -> list[str]:
    """The paths of a module and of those around it, from the outside in."""
    parts = list(path)
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _module_outputs(operations: list[Operation], outputs: list[str]) -> dict[str, str]:
    """For each module, the last value that it makes and that something outside it reads."""
    readers: dict[str, list[list[str]]] = {name: [[]] for name in outputs}
    for operation in operations:
        for name in operation.inputs:
            readers.setdefault(name, []).append(operation.modules)
    last: dict[str, str] = {}
    for operation in operations:
        for name in operation.outputs:
            places = readers.get(name, [])
            last |= {module: name for module in operation.modules if any(module not in at for at in places)}
    return last


def _beside(path: str, name: str) -> str:
    return ".".join([*path.split(".")[:-1], name])
