"""Quantises SmolVLM with mlx_vlm.convert -q, and dumps it as MLX runs it, healthy and with a wrong rope base."""

import sys
from pathlib import Path

import layerbisect
import mlx.core as mx
import numpy as np
from mlx_vlm.convert import convert
from mlx_vlm.utils import load_model

checkpoint, folder = sys.argv[1], Path(sys.argv[2])
convert(checkpoint, str(folder / "mlx"), quantize=True)
model = load_model(folder / "mlx")
text, taps = model.language_model, {}


def tap(module, name, of_input=False):
    """MLX's modules have no hooks, so each gets a subclass that records."""

    class Tapped(type(module)):
        def __call__(self, *args, **kwargs):
            result = super().__call__(*args, **kwargs)
            taps[name] = args[0] if of_input else result
            return result

    module.__class__ = Tapped


tap(model.vision_model.encoder.layers[-1], f"vision.layer.{len(model.vision_model.encoder.layers) - 1}.out")
tap(text.layers[0], "embed", of_input=True)
tap(text.norm, "final_norm")
tap(model.connector, "pooled")
for index, layer in enumerate(text.layers):
    tap(layer, f"layer.{index}.out")

ids = mx.array(np.fromfile(folder / "ref/ids.i32", "<i4"))[None]
pixels = mx.array(np.fromfile(folder / "ref/pixels.f32", "<f4")).reshape(1, -1, 3, 512, 512)
embeddings = model.get_input_embeddings(ids, pixels).inputs_embeds
for name, base in (("healthy", None), ("rope-base", 10_000)):
    for layer in text.layers if base else []:
        layer.self_attn.rope.base = base
    logits = text(inputs=ids, inputs_embeds=embeddings).logits
    with layerbisect.Writer(folder / name, precision="4bit") as dump:
        dump.append("ids", np.array(ids))
        dump.append("argmax", np.array(logits.argmax(-1)))
        for tap_name, rows in taps.items():
            dump.append(tap_name, np.array(rows.astype(mx.float32)))
