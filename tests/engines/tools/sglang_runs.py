"""Generates with SGLang, under our capture and its own dumper at once."""

import os

import layerbisect
import sglang
from cases import CHUNK, STEPS, cases
from transformers import AutoProcessor

CPU = {"device": "cpu", "attention_backend": "torch_native", "mem_fraction_static": 0.9}

if __name__ == "__main__":
    for case in cases():
        sizes = {"context_length": 1024, "max_total_tokens": 2048, "chunked_prefill_size": CHUNK}
        settings = layerbisect.sglang.settings(case.ours, decode=STEPS)
        settings |= CPU if os.environ.get("SGLANG_USE_CPU_ENGINE") else {}
        os.environ |= {"DUMPER_ENABLE": "1", "DUMPER_DIR": str(case.folder / "own"), "DUMPER_EXP_NAME": "run"}
        os.environ |= {"DUMPER_NON_INTRUSIVE_MODE": "all", "DUMPER_ENABLE_OUTPUT_CONSOLE": "0"}
        engine = sglang.Engine(model_path=case.checkpoint, **sizes, **case.settings, **settings)
        prompt = {"input_ids": case.ids.tolist()}
        if case.picture:
            prompt = {"prompt": case.text(AutoProcessor.from_pretrained(case.checkpoint)), "image_data": case.picture}
        engine.generate(**prompt, sampling_params={"temperature": 0, "max_new_tokens": STEPS + 1, "ignore_eos": True})
        engine.shutdown()
