"""The demo's second port: demo_port.py MODEL REF OURS. Its router doesn't renormalise the chosen experts' weights."""

import sys

import layerbisect
import numpy as np
import torch
from transformers import AutoModelForCausalLM


def route(router: torch.nn.Linear, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    logits = rows @ router.weight.T
    weights, experts = logits.softmax(-1).topk(2)
    return logits, weights, experts


checkpoint, ref, ours = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
for layer in model.model.layers:
    layer.mlp.gate.forward = route.__get__(layer.mlp.gate)
with torch.no_grad(), layerbisect.capture(model, ours):
    model(torch.from_numpy(np.fromfile(f"{ref}/ids.i32", "<i4"))[None])
