"""Exports with GenAI's builder, and generates with GenAI."""

import runpy
import sys

import layerbisect
from cases import CHUNK, STEPS, cases

for case in cases():
    export, precision = case.folder / "export", case.settings.get("precision", "fp32")
    sys.argv = ["builder", "-i", case.checkpoint, "-o", str(export), "-c", str(case.folder / "cache")]
    sys.argv += ["-p", precision, "-e", "cpu"]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    # As in the hub's cache.
    (export / "model.onnx.data").rename(case.folder / "blob")
    (export / "model.onnx.data").symlink_to(case.folder / "blob")
    with layerbisect.genai.capture(export, case.ours, max_length=256) as generator:
        for start in range(0, len(case.ids), CHUNK):
            generator.append_tokens(case.ids[start : start + CHUNK])
        for _ in range(STEPS + 1):
            generator.generate_next_token()
