"""Runs an ONNX graph in ONNX Runtime with its intermediate values exposed, and dumps them."""

import ast
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ._graphs import Graph, GraphDump, Operation, enclosing
from ._onnx_binding import Binding
from ._writer import Writer

# The weights of a large model lie beside its file, which a model that is given as bytes doesn't know.
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_PRECISIONS = {"INT8": "int8", "BFLOAT16": "bf16", "FLOAT16": "f16", "FLOAT": "f32"}  # the coarsest first
_SUM = 3  # which output of a fused add and norm is the sum


class ExposedGraph:
    """A copy of an ONNX file's graph, in which the taps' values are outputs."""

    def __init__(self, path: str | os.PathLike[str], names: Mapping[str, str] | None) -> None:
        import onnx

        model = onnx.load(path, load_external_data=False)
        self.inputs = [value.name for value in model.graph.input]
        self.own_outputs = [value.name for value in model.graph.output]
        operations = [
            Operation(_modules(node), [*node.input], [*filter(None, node.output)]) for node in model.graph.node
        ]
        graph = Graph(operations, self.inputs, self.own_outputs)
        #: Each tap's value.
        self.values = (
            graph.named(names, f"value or module of {path}") if names else graph.found(_sums(model), str(path))
        )
        hidden = set(self.values.values()) - {*self.inputs, *self.own_outputs}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(hidden))
        self.weights_folder = _resolve_weights(model, Path(path).absolute().parent)
        self.precision = _precision_of(model)
        self.data: bytes = model.SerializeToString()


class OnnxSession:
    """Stands in for an `onnxruntime.InferenceSession`, and adds the rows of each run to `dump`.

        with layerbisect.Writer("ours") as dump:
            layerbisect.OnnxSession("model.onnx", dump).run(None, feeds)

    The layers are found by the names of the graph's nodes. Or else `names` maps each value to its tap; in an export
    from PyTorch, a module's path stands for its output. The rows past `prompt_rows` are decode steps. Further
    arguments, such as `providers`, go to ONNX Runtime. The file is not changed.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        dump: Writer,
        names: Mapping[str, str] | None = None,
        *,
        prompt_rows: int | None = None,
        **arguments: Any,
    ) -> None:
        import onnxruntime

        graph = ExposedGraph(path, names)
        self._own_outputs = graph.own_outputs
        self._dump = GraphDump(dump, graph.values, "all" if names else "layers", prompt_rows)
        if not names:
            self._dump.expect_a_whole_model()
        options = arguments.pop("sess_options", None) or onnxruntime.SessionOptions()
        options.add_session_config_entry(WEIGHTS_FOLDER, graph.weights_folder)
        self._session = onnxruntime.InferenceSession(graph.data, options, **arguments)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        asked = list(output_names or self._own_outputs)
        needed = list(dict.fromkeys(asked + [name for name in self._dump.values.values() if name not in input_feed]))
        results = dict(input_feed) | dict(zip(needed, self._session.run(needed, input_feed, run_options), strict=True))
        self._dump.add_run(results.__getitem__)
        return [results[name] for name in asked]

    def io_binding(self) -> Any:
        return Binding(self._session.io_binding())

    def run_with_iobinding(self, binding: Any, run_options: Any = None) -> None:
        self._dump.add_run(binding.run(self._session, self._dump.values.values(), run_options).__getitem__)

    def get_outputs(self) -> list[Any]:
        return [output for output in self._session.get_outputs() if output.name in self._own_outputs]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "run")):  # another way to run would pass the dump by
            raise AttributeError(f"OnnxSession has no {name}")
        return getattr(self._session, name)


def _modules(node: Any) -> list[str]:
    """The paths of the modules that a node lies in, as torch.onnx's two exporters and GenAI's builder record them."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return [path for path in ast.literal_eval(entry.value)[:-1] if path]
    return enclosing(node.name.split("/")[1:-1])  # such as /model/layers.0/mlp/Add


def _sums(model: Any) -> dict[str, str]:
    """Has each fused add and norm put its sum out, and gives those by the norm's path."""
    sums = {}
    for node in model.graph.node:
        if node.op_type.startswith("Skip") and node.op_type.endswith("LayerNormalization") and _modules(node):
            node.output.extend([""] * (_SUM + 1 - len(node.output)))
            sums[_modules(node)[-1]] = node.output[_SUM] = node.output[_SUM] or f"{node.name}/sum"
    return sums


def _resolve_weights(model: Any, folder: Path) -> str:
    """ONNX Runtime refuses weights behind a symlink, as the hub's cache has them. Gives the real files' folder."""
    entries = [entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "location"]
    entries = [entry for entry in entries if not (Path(entry.value).is_absolute() or ".." in Path(entry.value).parts)]
    files = [(folder / entry.value).resolve() for entry in entries]
    common: str = os.path.commonpath([file.parent for file in files] or [folder])
    for entry, file in zip(entries, files, strict=True):
        entry.value = str(file.relative_to(common))
    return common


def _precision_of(model: Any) -> str | None:
    packed = (node for node in model.graph.node if node.op_type == "MatMulNBits")
    if bits := [attribute.i for node in packed for attribute in node.attribute if attribute.name == "bits"]:
        return "q8" if min(bits) == 8 else "q4"
    types = {tensor.DataType.Name(tensor.data_type) for tensor in model.graph.initializer if len(tensor.dims) > 1}
    return next((name for kind, name in _PRECISIONS.items() if kind in types), None)
