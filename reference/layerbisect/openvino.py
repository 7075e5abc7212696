"""Captures an OpenVINO export, as optimum-intel runs it or with an infer request of your own.

with layerbisect.openvino.capture(model, "ours", prompt_rows=len(ids)):
    model.generate(ids, max_new_tokens=4)
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ._graphs import Graph, GraphDump, Operation, enclosing
from ._hooks import Arguments, Watches
from ._taps import TapSet
from ._writer import Writer

__all__ = ["InferRequest", "capture"]

_MODULE = re.compile(r"__module\.([^/]+)/")  # such as __module.model.layers.0.mlp/aten::mul/Multiply


@contextmanager
def capture(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    taps: str = "layers",
    prompt_rows: int | None = None,
    precision: str | None = None,
) -> Iterator[None]:
    """Dumps every call of one of optimum-intel's language or image-text models into `folder`.

    The text model is compiled once more, with the taps as outputs. `names` is as in `OnnxSession`.
    """
    TapSet.parse(taps)
    text_model = getattr(model, "language_model", model)
    graph, values = _exposed(text_model.model, names)
    own = text_model.model, text_model.request
    try:
        text_model.model, text_model.request = graph, None
        text_model.compile()
        request = text_model.request
        given: Arguments = {}
        with Writer(folder, precision=precision or _precision_of(graph, request)) as writer, Watches() as hooks:
            dump = GraphDump(writer, values, taps, prompt_rows, model.config)
            if not names:
                dump.expect_a_whole_model()

            def add_run(arguments: Arguments, _: Any) -> None:
                ids = {"input_ids": given.pop("input_ids", arguments.get("input_ids"))}
                dump.add_run(lambda name: request.get_tensor(name).data, arguments | ids)

            hooks.before(model, given.update, "forward")  # the text model may get only embeddings
            hooks.after(text_model, add_run, "forward")
            yield
    finally:
        text_model.model, text_model.request = own


class InferRequest:
    """Stands in for an `openvino.InferRequest`, and adds the rows of each inference to `dump`.

    `model` is an `openvino.Model` or the path of one, and is not changed. `names` is as in `OnnxSession`. `device` and
    `config` go to `compile_model`.
    """

    def __init__(
        self,
        model: Any,
        dump: Writer,
        names: Mapping[str, str] | None = None,
        *,
        prompt_rows: int | None = None,
        device: str = "CPU",
        config: Mapping[str, Any] | None = None,
    ) -> None:
        import openvino

        core = openvino.Core()
        graph, values = _exposed(model if isinstance(model, openvino.Model) else core.read_model(model), names)
        self._request = core.compile_model(graph, device, dict(config or {})).create_infer_request()
        self._dump = GraphDump(dump, values, "all" if names else "layers", prompt_rows)
        if not names:
            self._dump.expect_a_whole_model()

    def infer(self, *arguments: Any, **named: Any) -> Any:
        results = self._request.infer(*arguments, **named)
        self._dump.add_run(lambda name: self._request.get_tensor(name).data)
        return results

    def start_async(self, *arguments: Any, **named: Any) -> None:
        """Waits, since the values can be read only afterwards."""
        self._request.start_async(*arguments, **named)
        self._request.wait()
        self._dump.add_run(lambda name: self._request.get_tensor(name).data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def _exposed(model: Any, names: Mapping[str, str] | None) -> tuple[Any, dict[str, str]]:
    """A copy of the model in which the taps are outputs, and the name of each tap's tensor."""
    model = model.clone()
    own = {port.get_node().get_name(): port.any_name for port in model.inputs}
    nodes = _leading_to_outputs(model)

    def name_of(output: Any) -> str:
        """Few values have a name of their own, so they go by their node's."""
        node, index = output.get_node(), output.get_index()
        return str(own.get(node.get_name()) or node.get_friendly_name() + (f":{index}" if index else ""))

    own |= {port.get_node().input_value(0).get_node().get_name(): port.any_name for port in model.outputs}
    ports = {name_of(output): output for node in nodes for output in node.outputs()}
    operations = [
        Operation(
            enclosing(match[1].split(".")) if (match := _MODULE.search(node.get_friendly_name())) else [],
            [name_of(each) for each in node.input_values()],
            [name_of(each) for each in node.outputs() if each.get_element_type().is_real()],
        )
        for node in nodes
    ]
    graph = Graph(operations, *([port.any_name for port in each] for each in (model.inputs, model.outputs)))
    values = graph.named(names, "node or module of the model") if names else graph.found({}, "the model")
    for name in sorted(set(values.values()) - set(own.values())):
        model.add_outputs(ports[name])[0].get_tensor().add_names({name})
    return model, values


def _leading_to_outputs(model: Any) -> list[Any]:
    """In an order in which they can run. Those that only update the model's state would pass for a layer's last."""
    needed, nodes = {node.get_name() for node in model.get_results()}, []
    for node in reversed(model.get_ordered_ops()):
        if node.get_name() in needed:
            needed.update(value.get_node().get_name() for value in node.input_values())
            if node.get_type_name() not in ("Constant", "Result"):
                nodes.append(node)
    return nodes[::-1]


def _precision_of(model: Any, request: Any) -> str | None:
    """That of the coarsest weights, or else of the arithmetic that the device has chosen."""
    matrices = (node for node in model.get_ops() if node.get_type_name() == "Constant" and len(node.shape) > 1)
    types = {node.get_element_type().get_type_name() for node in matrices}
    if types & {"u4", "i4", "nf4", "f4e2m1"}:
        return "q4"
    if types & {"u8", "i8"}:
        return "int8"
    device = request.get_compiled_model()
    arithmetic, cache = (device.get_property(key) for key in ("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"))
    if cache.bitwidth in (4, 8):
        return f"q{cache.bitwidth}"
    return str((cache if 0 < cache.bitwidth < arithmetic.bitwidth else arithmetic).get_type_name())
