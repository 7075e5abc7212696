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
text = model.language_model
ids = mx.array(np.fromfile(folder / "ref/ids.i32", "<i4"))[None]
pixels = mx.array(np.fromfile(folder / "ref/pixels.f32", "<f4")).reshape(1, -1, 3, 512, 512)
with layerbisect.capture(model, folder / "healthy"):
    embeddings = model.get_input_embeddings(ids, pixels).inputs_embeds
    text(inputs=ids, inputs_embeds=embeddings)
for layer in text.layers:
    layer.self_attn.rope.base = 10_000
with layerbisect.capture(model, folder / "rope-base"):  # the tower is slow, so its rows are used again
    text(inputs=ids, inputs_embeds=embeddings)
