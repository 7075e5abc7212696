"""Healthy ports at each quantised precision pass. Their rounding is torch's and gguf's, and none of it is ours."""

import json

import gguf
import layerbisect
import pytest
import torch
from any_port import PROMPT, Subject
from support import MODELS, ROOT, Dump, compare, probe, reference
from transformers.pytorch_utils import Conv1D

SPELLINGS = json.loads((ROOT / "dump/precisions.json").read_text())["precisions"]


def by_row(values, precision):
    largest = {"fp8": 448, "int8": 127}[precision]
    scale = values.float().abs().amax(-1, keepdim=True) / largest
    levels = (values / scale).to(torch.float8_e4m3fn).float() if precision == "fp8" else (values / scale).round()
    return (levels * scale).to(values.dtype)


def with_8_bit_layers(model, precision):
    for linear in (part for part in model.model.layers.modules() if isinstance(part, torch.nn.Linear)):
        linear.weight.data = by_row(linear.weight, precision)
        linear.register_forward_pre_hook(lambda _, args: by_row(args[0], precision))
    return model


@pytest.mark.parametrize(("precision", "spelling"), [("fp8", "FP8_DYNAMIC"), ("int8", "W8A8")])
def test_weights_and_activations_in_8_bits(tmp_path, precision, spelling):
    subject = Subject(MODELS / "llama", tmp_path, "--floor", f"bfloat16,{spelling}")
    ours = subject.dump(with_8_bit_layers(subject.load(), precision), tmp_path / "ours")
    assert subject.compare(ours, "--precision", spelling, expect=0)["precision"] == precision
    subject.explain(ours, "--precision", precision, expect=0)
    without_floor = Subject(MODELS / "llama", tmp_path / "built-in", "--floor", "none")
    without_floor.compare(ours, "--precision", precision, expect=0)
    probe(MODELS / "llama", "--prompt", PROMPT, "--dtype", spelling, "--fault", "rope-theta=2000", "--dump", ours)
    assert subject.explain(ours)["cause"]["id"] == "rope-theta"


def test_the_worker_draws_fp8_noise(tmp_path, tiny):
    subject = Subject(tiny("gemma2").checkpoint, tmp_path, "--floor", "bf16,fp8")
    model = with_8_bit_layers(subject.load(), "fp8")
    subject.explain(subject.dump(model, tmp_path / "ours"), "--precision", "fp8", expect=0)
    model.model.layers[1].mlp.act_fn = torch.nn.Sigmoid()
    report = subject.explain(subject.dump(model, tmp_path / "ours"), "--precision", "fp8")
    assert "sigmoid" in json.dumps(report["cause"]).lower()


def test_gpt2_with_q4_0_blocks(tmp_path, tiny):
    subject, kind = Subject(tiny("gpt2").checkpoint, tmp_path, "--floor", "Q4_0"), gguf.GGMLQuantizationType.Q4_0
    model = subject.load(dtype=torch.float32)
    matrices = [part.weight.T for part in model.modules() if isinstance(part, Conv1D)]
    for matrix in [*matrices, model.transformer.wte.weight]:
        matrix.copy_(torch.tensor(gguf.dequantize(gguf.quantize(matrix.contiguous().numpy(), kind), kind)))
    assert subject.compare(subject.dump(model, tmp_path / "ours"), "--precision", "q4", expect=0)["verdict"] == "noise"


def test_python_and_rust_read_the_same_spellings(tmp_path):
    reference(MODELS / "llama", "--floor", "none", "--dump", tmp_path / "ref")
    probe(MODELS / "llama", "--dump", tmp_path / "ours")
    for entry in SPELLINGS:
        for word in (spelling.replace("*", "k_m").upper() for spelling in entry["spellings"]):
            layerbisect.Writer(tmp_path / "written", precision=word).close()
            report = compare(tmp_path / "ref", tmp_path / "ours", "--precision", word, "--json").json
            assert Dump(tmp_path / "written").manifest["precision"] == report["precision"] == entry["name"]
    assert "--weights" in compare(tmp_path / "ref", tmp_path / "ours", "--precision", "Q3_K_M", expect=2).stderr
