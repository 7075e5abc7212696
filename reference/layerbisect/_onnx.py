"""Runs an ONNX graph in ONNX Runtime with its intermediate values exposed, and dumps them."""

import ast
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ._calls import HEAD_TAPS, Calls, check_prompt_rows
from ._names import resolve
from ._writer import Writer


class OnnxSession:
    """Stands in for an `onnxruntime.InferenceSession`, and adds the rows of each `run` to `dump`.

        with layerbisect.Writer("ours") as dump:
            session = layerbisect.OnnxSession("model.onnx", dump, {"model.layers.{N}": "layer.{N}.out"})
            session.run(None, feeds)

    `names` maps a value of the graph to its tap. In an export from PyTorch, a module's path stands for its output.
    The rows past `prompt_rows` are decode steps. Further arguments, such as `providers`, go to ONNX Runtime.
    The file is not changed.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        dump: Writer,
        names: Mapping[str, str],
        *,
        prompt_rows: int | None = None,
        **arguments: Any,
    ) -> None:
        import onnx
        import onnxruntime

        check_prompt_rows(prompt_rows)
        model = onnx.load(path, load_external_data=False)
        graph = model.graph
        values = [value.name for value in graph.input] + [name for node in graph.node for name in node.output]
        available = _module_outputs(graph) | {name: name for name in values}
        sources = resolve(names, available, f"value or module of {path}")
        self._values = {tap: available[source] for tap, source in sources.items()}
        if "logits" in self._values:
            self._values.setdefault("argmax", self._values["logits"])
        self._own_outputs = [output.name for output in graph.output]
        self._calls = Calls(dump, prompt_rows)

        hidden = set(self._values.values()) - {value.name for value in (*graph.input, *graph.output)}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(hidden))
        options = arguments.pop("sess_options", None) or onnxruntime.SessionOptions()
        # The weights of a large model lie beside its file, which a model that is given as bytes doesn't know.
        folder = str(Path(path).absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, **arguments)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        asked = list(output_names or self._own_outputs)
        needed = list(dict.fromkeys(asked + [name for name in self._values.values() if name not in input_feed]))
        results = dict(input_feed) | dict(zip(needed, self._session.run(needed, input_feed, run_options), strict=True))
        # The head comes last: whether it has only the last row shows against the other taps.
        for tap in sorted(self._values, key=lambda tap: tap in HEAD_TAPS):
            rows = results[self._values[tap]]
            self._calls.add(tap, rows.argmax(-1) if tap == "argmax" and rows.dtype.kind == "f" else rows)
        return [results[name] for name in asked]

    def get_inputs(self) -> list[Any]:
        return list(self._session.get_inputs())

    def get_outputs(self) -> list[Any]:
        return [output for output in self._session.get_outputs() if output.name in self._own_outputs]


def _module_outputs(graph: Any) -> dict[str, str]:
    """For each module, the last value that it makes and that something outside it reads."""
    scopes = [_scopes(node) for node in graph.node]
    readers: dict[str, list[set[str]]] = {output.name: [set()] for output in graph.output}
    for node, modules in zip(graph.node, scopes, strict=True):
        for name in node.input:
            readers.setdefault(name, []).append(modules)
    outputs: dict[str, str] = {}
    for node, modules in zip(graph.node, scopes, strict=True):
        for name in node.output:
            outputs |= {module: name for module in modules if any(module not in at for at in readers.get(name, []))}
    return outputs


def _scopes(node: Any) -> set[str]:
    """The paths of the modules that a node lies in, as either of torch.onnx's exporters records them."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return set(ast.literal_eval(entry.value)[:-1]) - {""}
    parts = node.name.split("/")[1:-1]  # such as /model/layers.0/mlp/Add
    return {".".join(parts[: depth + 1]) for depth in range(len(parts))}
