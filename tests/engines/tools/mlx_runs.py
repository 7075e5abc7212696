"""Generates with mlx-lm, and with mlx-vlm where there is a picture."""

import layerbisect
import mlx.core as mx
from cases import CHUNK, STEPS, cases


def text(case):
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load

    model, _ = load(case.checkpoint)
    model.set_dtype(getattr(mx, case.settings.get("dtype", "bfloat16")))
    with layerbisect.capture(model, case.ours, prompt_rows=len(case.ids)):
        list(generate_step(mx.array(case.ids), model, max_tokens=STEPS, prefill_step_size=CHUNK))


def picture(case):
    from mlx_vlm import generate, load

    model, processor = load(case.checkpoint)
    with layerbisect.capture(model, case.ours, prompt_rows=len(case.ids)):
        generate(model, processor, case.text(processor), [case.picture], max_tokens=STEPS, prefill_step_size=CHUNK)


for case in cases():
    (picture if case.picture else text)(case)
