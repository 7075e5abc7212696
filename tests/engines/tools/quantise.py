"""Quantises a checkpoint with each real tool, into a folder each, and saves the logits of the tool's own code."""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

GROUPS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}


def llm_compressor(checkpoint, folder, ids, scheme):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    if scheme == "GPTQ":
        recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": GROUPS}}, ignore=["lm_head"])
    else:
        recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    samples = torch.randint(5, 300, (8, 64), generator=torch.Generator().manual_seed(0)).tolist()
    oneshot(model=model, recipe=recipe, dataset=Dataset.from_dict({"input_ids": samples}), num_calibration_samples=8)
    logits = model(torch.tensor(ids)).logits.detach()
    model.save_pretrained(folder, save_compressed=True)
    return logits


def auto_round(checkpoint, folder, ids, form, **settings):
    from auto_round import AutoRound

    settings |= {"scheme": "W4A16", "group_size": 32, "iters": 0, "disable_opt_rtn": True, "disable_model_free": True}
    tool = AutoRound(checkpoint, device_map="cpu", **settings)
    logits = tool.quantize()[0](torch.tensor(ids)).logits.detach().float()
    tool.save_quantized(str(folder), format=form)
    return logits


def genai(checkpoint, folder, ids):
    import onnxruntime

    sys.argv = ["builder", "-i", checkpoint, "-o", str(folder), "-c", str(folder / "cache"), "-p", "int4", "-e", "cpu"]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for past in (each for each in session.get_inputs() if each.name.startswith("past")):
        width = past.shape[3] if isinstance(past.shape[3], int) else AutoConfig.from_pretrained(checkpoint).head_dim
        feed[past.name] = np.zeros((1, past.shape[1], 0, width), np.float32)
    return session.run(["logits"], feed)[0]


def mlx_lm(checkpoint, folder, ids, **settings):
    import mlx.core as mx
    from mlx_lm import convert, load

    convert(checkpoint, str(folder), quantize=True, q_group_size=32, dtype="float32", **settings)
    rope = AutoConfig.from_pretrained(checkpoint).rope_parameters  # mlx-lm reads only the older key
    model = load(str(folder), model_config={"rope_theta": rope["rope_theta"]})[0]
    return np.array(model(mx.array(ids)).astype(mx.float32))


if __name__ == "__main__":
    checkpoint, root = sys.argv[1], Path(sys.argv[2])
    ids = np.fromfile(root / "ref/ids.i32", "<i4").astype(np.int64)[None]
    schemes = ("FP8", "FP8_DYNAMIC", "W8A8", "MXFP4A16", "NVFP4A16", "GPTQ")
    runs = {f"compressed-{scheme}": (llm_compressor, {"scheme": scheme}) for scheme in schemes} | {
        "gptq": (auto_round, {"form": "auto_gptq"}),
        "gptq-3-bits": (auto_round, {"form": "auto_gptq", "bits": 3}),
        "awq": (auto_round, {"form": "auto_awq", "sym": False}),
        "genai": (genai, {}),
        "mlx-3-bits": (mlx_lm, {"q_bits": 3}),
        "mlx-mxfp4": (mlx_lm, {"q_mode": "mxfp4"}),
    }
    for name, (tool, settings) in runs.items():
        logits = np.asarray(tool(checkpoint, root / name / "weights", ids, **settings))
        (ours := root / name / "ours").mkdir()
        np.save(ours / "ids.npy", ids[0])
        np.save(ours / "logits.npy", logits[0])
