"""Generates with vLLM. Each request is run twice, so that its caches would spare the second all work."""

import layerbisect
import vllm
from cases import CHUNK, STEPS, cases
from transformers import AutoProcessor

if __name__ == "__main__":
    for case in cases():
        sizes = {
            "max_model_len": 1024,
            "max_num_seqs": 1,
            "max_num_batched_tokens": 8 * CHUNK if case.picture else CHUNK,
        }
        llm = vllm.LLM(case.checkpoint, **sizes, **case.settings, **layerbisect.vllm.SETTINGS)
        prompt = {"prompt_token_ids": case.ids.tolist()}
        if case.picture:
            text = case.text(AutoProcessor.from_pretrained(case.checkpoint))
            prompt = {"prompt": text, "multi_modal_data": {"image": case.image()}}
        greedy = vllm.SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True)
        llm.generate(prompt, greedy)
        with layerbisect.vllm.capture(llm, case.ours):
            llm.generate(prompt, greedy)
        llm.llm_engine.engine_core.shutdown()
