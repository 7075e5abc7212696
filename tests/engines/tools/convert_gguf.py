"""Runs llama.cpp's converter from the source folder given first. It knows no tiny tokenizer, so it writes none."""

import runpy
import sys

source = sys.argv.pop(1)
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion.base import TextModel  # noqa: E402

describe = TextModel.prepare_metadata


def without_vocabulary(model, vocab_only):
    model.set_vocab = model._set_vocab_none
    describe(model, vocab_only)


TextModel.prepare_metadata = without_vocabulary
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
