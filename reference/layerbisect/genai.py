"""Captures one request in ONNX Runtime GenAI.

with layerbisect.genai.capture("export", "ours") as generator:
    generator.append_tokens(ids)
    generator.generate_next_token()
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ._graphs import GraphDump
from ._onnx import WEIGHTS_FOLDER, ExposedGraph
from ._taps import TapSet
from ._writer import Writer

__all__ = ["capture"]


@contextmanager
def capture(
    export: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    taps: str = "layers",
    precision: str | None = None,
    **search: Any,
) -> Iterator[Any]:
    """Loads the folder `export`, and gives a greedy `Generator` that dumps each run of the decoder into `folder`.

    `names` is as in `OnnxSession`, and the further keywords are GenAI's search options. The export is not changed.
    """
    import onnxruntime_genai as genai

    TapSet.parse(taps)
    settings = json.loads(Path(export, "genai_config.json").read_bytes())["model"]
    file = settings["decoder"]["filename"]
    graph, config = ExposedGraph(Path(export, file), names), genai.Config(str(export))
    config.add_model_data(file, graph.data)
    options = {WEIGHTS_FOLDER: os.path.relpath(graph.weights_folder, Path(export).resolve())}  # GenAI wants it so
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    # With chunks of GenAI's own making, only the last one's values could be read.
    parameters.set_search_options(**{"do_sample": False, "num_beams": 1, "chunk_size": 0} | search)
    generator = genai.Generator(model, parameters)
    with Writer(folder, precision=precision or graph.precision) as writer:
        dump = GraphDump(writer, graph.values, taps, None, SimpleNamespace(**settings))
        if not names:
            dump.expect_a_whole_model()
        yield _Generator(generator, model, dump, graph.inputs)


class _Generator:
    """All that is appended before the first token is generated is the prompt."""

    def __init__(self, generator: Any, model: Any, dump: GraphDump, inputs: list[str]) -> None:
        #: The `onnxruntime_genai.Model`, for its tokenizer and its processor.
        self.model = model
        self._generator, self._dump, self._inputs = generator, dump, inputs
        self._has_logits = False

    def append_tokens(self, ids: Any) -> None:
        self._generator.append_tokens(ids)
        self._add_run()

    def set_inputs(self, inputs: Any) -> None:
        self._generator.set_inputs(inputs)
        self._add_run()

    def get_logits(self) -> Any:
        logits = self._generator.get_logits()
        if not self._has_logits:
            self._add_run()
        return logits

    def generate_next_token(self) -> None:
        self._dump.calls.prompt_rows = self._dump.calls.prompt_rows or self._dump.calls.fed
        self.get_logits()  # runs the last token, if it has not been run
        self._generator.generate_next_token()
        self._has_logits = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def _add_run(self) -> None:
        def read(name: str) -> Any:
            return (self._generator.get_input if name in self._inputs else self._generator.get_output)(name)

        self._dump.add_run(read, {"input_ids": self._generator.get_sequence(0)[self._dump.calls.fed :]})
        self._has_logits = True
