"""Generates with SGLang."""

import layerbisect
import sglang
from cases import CHUNK, STEPS, cases
from transformers import AutoProcessor

if __name__ == "__main__":
    for case in cases():
        sizes = {"context_length": 1024, "max_total_tokens": 2048, "chunked_prefill_size": CHUNK}
        settings = layerbisect.sglang.settings(case.ours, decode=STEPS)
        engine = sglang.Engine(model_path=case.checkpoint, **sizes, **case.settings, **settings)
        prompt = {"input_ids": case.ids.tolist()}
        if case.picture:
            prompt = {"prompt": case.text(AutoProcessor.from_pretrained(case.checkpoint)), "image_data": case.picture}
        engine.generate(**prompt, sampling_params={"temperature": 0, "max_new_tokens": STEPS + 1, "ignore_eos": True})
        engine.shutdown()
