"""--weights on each format. The oracle is a plain checkpoint of the values that the format's own library gives."""

import json

import gguf
import mlx.core as mx
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from safetensors.torch import load_file, save_file
from support import MODELS, Dump, assert_match, compare, edited_checkpoint, probe, reference, row_errors, write_json
from support.gguf_files import write_model

from fixtures.shrink import Architecture, shrink

LLAMA = MODELS / "llama"
QUICK = ["--prompt", "Hello there, what is this?"]


def tensors_of(model):
    return {name: tensor.float() for name, tensor in load_file(model / "model.safetensors").items()}


def linears(tensors):
    return [name for name in tensors if name.endswith("proj.weight")]


def save(folder, tensors, **config):
    folder.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    return folder


def run(folder, model, weights, *flags):
    """Gives what is said of the weights."""
    said = reference(model, *QUICK, "--weights", weights, "--floor", "none", *flags, "--dump", folder / "ref").stderr
    return [line.split("--weights: ")[1] for line in said.splitlines() if "--weights: " in line]


def assert_runs_as(folder, model, weights, values):
    [said] = run(folder, model, weights)
    sound, _, count = said.split()[:3]
    assert sound == count
    oracle = edited_checkpoint(model, folder / "oracle", tensors=lambda tensors: tensors.update(values))
    reference(oracle, *QUICK, "--floor", "none", "--dump", folder / "expected")
    assert_match(folder / "expected", folder / "ref")
    return said


def by_row(matrix, bits):
    step = matrix.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (matrix / step).round() * step


@pytest.mark.parametrize("block", [None, (1, 1 << 20), (48, 32)], ids=["tensor", "row", "block"])
def test_fp8(tmp_path, block):
    stored, values = tensors_of(LLAMA), {}
    for name in linears(stored):
        matrix = stored[name]
        parts = [rows.split(block[1], 1) for rows in matrix.split(block[0])] if block else [[matrix]]
        scales = torch.tensor([[part.abs().max() / 448 for part in row] for row in parts])
        whole = torch.cat([torch.cat([p.abs().max().expand_as(p) / 448 for p in row], 1) for row in parts])
        stored[name] = (matrix / whole).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv" if block == (48, 32) else f"{name}_scale"] = scales if block else scales[0, 0]
        values[name] = stored[name].float() * whole
    settings = {"quant_method": "fp8"} | ({"weight_block_size": block} if block == (48, 32) else {})
    assert_runs_as(tmp_path, LLAMA, save(tmp_path / "fp8", stored, quantization_config=settings), values)


def test_mxfp4_experts(tmp_path):
    model = shrink(Architecture("gpt_oss"), tmp_path / "model")
    stored, values = tensors_of(model), {}
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        packed, scales = mx.quantize(mx.array(stored.pop(name).mT.contiguous().numpy()), mode="mxfp4")
        stored[f"{name}_blocks"] = torch.tensor(np.array(packed).view(np.uint8)).unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = torch.tensor(np.array(scales))
        floats = mx.dequantize(packed, scales, mode="mxfp4").astype(mx.float32)
        values[name] = torch.tensor(np.array(floats)).mT.contiguous()
    folder = save(tmp_path / "mxfp4", stored, quantization_config={"quant_method": "mxfp4"})
    assert_runs_as(tmp_path, model, folder, values)


def test_a_shift_that_an_mlx_model_may_expect_is_noted(tmp_path):
    stored = {name: mx.array(tensor.numpy()) for name, tensor in tensors_of(LLAMA).items()}
    stored["model.norm.weight"] += 1
    folder = save(tmp_path / "mlx", {})
    mx.save_safetensors(str(folder / "model.safetensors"), stored, metadata={"format": "mlx"})
    _, note = run(tmp_path, LLAMA, folder)
    assert note.startswith("stored shifted by 1") and note.endswith(": model.norm.weight")


def test_mlx_stacks_the_experts_under_names_of_its_own(tmp_path):
    model = shrink(Architecture("mixtral"), tmp_path / "model")
    tensors, values = tensors_of(model), {}
    stored = {name: mx.array(tensor.numpy()) for name, tensor in tensors.items() if ".experts." not in name}
    for first in (name for name in tensors if ".experts.0." in name):
        names = [name for expert in range(10) if (name := first.replace("experts.0", f"experts.{expert}")) in tensors]
        parts = mx.quantize(mx.array(np.stack([tensors[name] for name in names])), group_size=32, bits=3)
        stem = first.replace("experts.0", "switch_mlp").removesuffix("weight")
        stored |= dict(zip([f"{stem}weight", f"{stem}scales", f"{stem}biases"], parts, strict=True))
        floats = torch.tensor(np.array(mx.dequantize(*parts, group_size=32, bits=3)))
        values |= {name: expert.clone() for name, expert in zip(names, floats, strict=True)}
    folder = save(tmp_path / "mlx", {}, quantization={"group_size": 32, "bits": 3})
    mx.save_safetensors(str(folder / "model.safetensors"), stored, metadata={"format": "mlx"})
    assert len(values) >= 12
    assert_runs_as(tmp_path, model, folder, values)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_onnx_whose_names_say_nothing(tmp_path, is_symmetric):
    tensors = tensors_of(LLAMA)
    names, nodes, inputs, outputs = linears(tensors), [], [], []
    stored = {name: tensor.numpy() for name, tensor in tensors.items() if name not in names}
    for index, name in enumerate(names):
        stored[f"onnx::MatMul_{index}"] = tensors[name].T.numpy()
        nodes.append(helper.make_node("MatMul", [f"x{index}", f"onnx::MatMul_{index}"], [f"y{index}"], f"n{index}"))
        inputs.append(helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, [None, None]))
        outputs.append(helper.make_tensor_value_info(f"y{index}", TensorProto.FLOAT, [None, None]))
    for name in (name for name in tensors if name not in names):  # the quantiser drops what no node reads
        nodes.append(helper.make_node("Identity", [name], [f"{name}.out"]))
        outputs.append(helper.make_tensor_value_info(f"{name}.out", TensorProto.FLOAT, None))
    graph = helper.make_graph(nodes, "all", inputs, outputs, [numpy_helper.from_array(v, n) for n, v in stored.items()])
    plain = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    quantiser = MatMulNBitsQuantizer(plain, block_size=64, is_symmetric=is_symmetric)  # some rows end in half a block
    quantiser.process()
    feed = {f"x{index}": np.eye(tensors[name].shape[1], dtype=np.float32) for index, name in enumerate(names)}
    products = onnxruntime.InferenceSession(quantiser.model.model.SerializeToString()).run(None, feed)
    onnx.save(quantiser.model.model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").rename(tmp_path / "blob")
    (tmp_path / "data").symlink_to("blob")  # as in the hub's cache
    values = {name: torch.tensor(product.T.copy()) for name, product in zip(names, products, strict=False)}
    assert_runs_as(tmp_path, LLAMA, tmp_path / "model.onnx", values)


def rescaled(tensors, forget=None):
    """What AWQ does to each layer's MLP and to the input of its attention."""
    random = torch.Generator().manual_seed(0)
    pairs = {
        "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.up_proj": ["mlp.down_proj"],
    }
    for layer in (f"model.layers.{index}" for index in range(3)):
        for source, readers in pairs.items():
            weight = tensors[f"{layer}.{source}.weight"]
            scales = (0.4 * torch.randn(len(weight), generator=random)).exp()
            if f"{layer}.{source}" != forget:
                weight /= scales if weight.ndim == 1 else scales[:, None]
            for reader in readers:
                tensors[f"{layer}.{reader}.weight"] *= scales
    return tensors | {name: by_row(tensors[name].unflatten(1, (-1, 32)), 4).flatten(1) for name in linears(tensors)}


def test_scales_that_cancel(tmp_path):
    values = rescaled(tensors_of(LLAMA))
    assert "in 3 of the layers" in assert_runs_as(tmp_path, LLAMA, save(tmp_path / "awq", values), values)


@pytest.mark.parametrize("source", ["input_layernorm", "mlp.up_proj"])
def test_scales_that_do_not_cancel(tmp_path, source):
    folder = save(tmp_path / "awq", rescaled(tensors_of(LLAMA), forget=f"model.layers.1.{source}"))
    *warnings, summary = run(tmp_path, LLAMA, folder)
    assert warnings and all(line.startswith("model.layers.1.") for line in warnings)
    assert "in 2 of the layers" in summary


@pytest.mark.parametrize("bits", [4, 3])
def test_one_scale_a_row_has_a_floor_with_its_weights(tmp_path, bits):
    tensors = tensors_of(LLAMA)
    coarse = {name: by_row(tensors[name], bits) for name in linears(tensors)}
    port = edited_checkpoint("llama", tmp_path / "port", tensors=lambda tensors: tensors.update(coarse))
    assert len(run(tmp_path, LLAMA, port, "--floor", "bf16,q4")) == 1
    probe(port, *QUICK, "--dtype", "bf16", "--dump", tmp_path / "ours")
    compare(tmp_path / "ref", tmp_path / "ours", "--precision", "q4")
    probe(port, *QUICK, "--dtype", "bf16", "--fault", "rope-theta=1500", "--dump", tmp_path / "ours")
    compare(tmp_path / "ref", tmp_path / "ours", "--precision", "q4", expect=1)


@pytest.mark.parametrize(
    ("family", "merges"),
    [
        ("qwen2", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        ("llama", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        ("qwen3_5_text", {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}),
    ],
)
def test_merged_matrices_of_a_gguf(tmp_path, family, merges):
    def merge(tensors):
        for whole, parts in merges.items():
            for name in [name for name in tensors if f".{parts[0]}." in name]:
                joined = [tensors.pop(name.replace(parts[0], part)) for part in parts]
                tensors[name.replace(parts[0], whole)] = np.concatenate(joined)

    model = MODELS / family
    said = run(tmp_path / "apart", model, write_model(model, tmp_path / "apart.gguf", "Q4_0"))
    assert run(tmp_path, model, write_model(model, tmp_path / "merged.gguf", "Q4_0", edit=merge)) == said
    assert len(said) == 1
    assert_match(tmp_path / "apart" / "ref", tmp_path / "ref")


def test_one_part_of_a_split_gguf(tmp_path):
    whole = write_model(LLAMA, tmp_path / "whole.gguf", "Q4_0")
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=12)
    for tensor in gguf.GGUFReader(whole).tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    said = run(tmp_path / "whole", LLAMA, whole)
    assert run(tmp_path, LLAMA, tmp_path / "split-00002-of-00003.gguf") == said
    assert_match(tmp_path / "whole" / "ref", tmp_path / "ref")
    (tmp_path / "split-00003-of-00003.gguf").unlink()
    [said] = run(tmp_path, LLAMA, tmp_path / "split-00001-of-00003.gguf")
    assert said.startswith("24 of 29 tensors") and "the files lack" in said


def test_some_tensors_only(tmp_path):
    """The others are still quantised, for all we know, so the floor rounds them."""

    def keep_one_layer(tensors):
        for name in [name for name in tensors if not name.startswith("blk.0.")]:
            del tensors[name]

    file = write_model(LLAMA, tmp_path / "some.gguf", "Q4_0", edit=keep_one_layer)
    [said] = run(tmp_path, LLAMA, file, "--floor", "bf16,q4")
    assert said.startswith("9 of 29 tensors") and "and 17 more" in said
    probe(LLAMA, *QUICK, "--dtype", "q4", "--dump", tmp_path / "ours")
    explained = probe("--explain", tmp_path / "ref", tmp_path / "ours", "--json")
    assert "--weights:" not in explained.stderr and "lack" not in json.dumps(explained.json["notices"])


def test_a_stated_kernel_gives_the_floor_at_any_precision(tmp_path):
    stored = tensors_of(LLAMA)
    stored |= {name: (stored[name] * 64).to(torch.float8_e4m3fn) for name in linears(stored)}
    stored |= {f"{name}_scale": torch.tensor(1 / 64) for name in linears(stored)}
    folder = save(tmp_path / "fp8", stored)
    reference(LLAMA, *QUICK, "--weights", folder, "--dump", tmp_path / "ref")
    floors = Dump(tmp_path / "ref").manifest["floors"]
    assert floors["bf16"] == floors["fp8"] == floors["q4"] and floors["fp8"]["embed"]["max"] == 0
    probe(LLAMA, *QUICK, "--weights", folder, "--dtype", "fp8", "--dump", tmp_path / "ours")
    errors = row_errors(Dump(tmp_path / "ref")["final_norm"], Dump(tmp_path / "ours")["final_norm"])
    assert np.median(errors) == pytest.approx(floors["fp8"]["final_norm"]["median"], rel=0.25) and errors.min() > 0.01


def test_bad_folders_and_files(tmp_path):
    packed = {"model.norm.weight": torch.ones(64, 8, dtype=torch.uint32), "model.norm.scales": torch.ones(64, 2)}
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.onnx").write_text("not weights")
    cases = {
        tmp_path / "empty": "has no weights in it",
        tmp_path / "text.onnx": "text.onnx: can't be read",
        save(tmp_path / "mlx", packed): "no config.json that gives their `quantization`",
        save(tmp_path / "bits", packed, quantization={"bits": "four"}): "check its config.json",
        save(tmp_path / "gptq", {"a.qweight": torch.ones(8, 64, dtype=torch.int32)}): "lacks a.qzeros",
    }
    for path, expected in cases.items():
        assert expected in reference(LLAMA, *QUICK, "--weights", path, expect=2).stderr
