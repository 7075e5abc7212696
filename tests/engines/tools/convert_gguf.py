"""Runs llama.cpp's converter from the source folder given first."""

import runpy
import sys

source = sys.argv.pop(1)
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion.base import TextModel  # noqa: E402

TextModel.get_vocab_base_pre = lambda *_: "qwen2"  # it knows the tokenizers of published models only
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
