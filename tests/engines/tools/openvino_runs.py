"""Exports with optimum-intel, and generates with it or runs an infer request."""

import layerbisect
import numpy as np
import torch
from cases import CHUNK, STEPS, cases
from optimum.intel import OVModelForCausalLM, OVModelForVisualCausalLM
from transformers import AutoProcessor

GREEDY = {"max_new_tokens": STEPS + 1, "min_new_tokens": STEPS + 1, "do_sample": False}


def in_chunks(model, case):
    with layerbisect.Writer(case.ours, precision="q8") as dump:
        request = layerbisect.openvino.InferRequest(model, dump)
        for rows in np.split(np.arange(len(case.ids)), range(CHUNK, len(case.ids), CHUNK)):
            given = {"input_ids": case.ids[rows], "position_ids": rows, "attention_mask": np.ones(rows[-1] + 1)}
            request.infer(
                {name: each[None].astype(np.int64) for name, each in given.items()}
                | {"beam_idx": np.zeros(1, np.int32)}
            )


for case in cases():
    model = (OVModelForVisualCausalLM if case.picture else OVModelForCausalLM).from_pretrained(case.checkpoint)
    if case.settings.get("request"):
        in_chunks(model.model, case)
        continue
    if case.picture:
        inputs = case.inputs(AutoProcessor.from_pretrained(case.checkpoint))
    else:
        inputs = {"input_ids": torch.from_numpy(case.ids).long()[None]}
    with layerbisect.openvino.capture(model, case.ours, prompt_rows=len(case.ids)):
        model.generate(**inputs, **GREEDY)
