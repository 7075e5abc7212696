"""layerbisect.OnnxSession, on real exports."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from layerbisect import OnnxSession, Writer
from support import Dump, compare, reference, row_errors
from support.guides import run_guide
from torch import nn


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The folder in which the guide has exported and run the tiny Llama."""
    run_guide("engines/onnx.md", folder := tmp_path_factory.mktemp("onnx"))
    return folder


def test_the_guide(exported):
    report = compare(exported / "ref", exported / "ours", "--json").json
    assert report["verdict"] == "match"
    assert set(report["unchecked"]) <= {"positions", "pooled", "logits"}
    assert (exported / "model.onnx.data").exists()  # so weights beside the file are found


def test_blocks_and_a_changed_weight(exported, tmp_path):
    ids = Dump(exported / "ref")["ids"].astype(np.int64)[None]
    reference(
        exported / "fixtures/models/llama",
        "--inputs-from",
        exported / "ref",
        "--taps",
        "all",
        "--dump",
        tmp_path / "ref",
    )
    model = onnx.load(exported / "model.onnx")
    gain = next(
        each for each in model.graph.initializer if each.name == "model.layers.1.post_attention_layernorm.weight"
    )
    gain.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(gain) + 1, gain.name))
    onnx.save(model, tmp_path / "broken.onnx")
    names = {"model.layers.{N}.self_attn": "layer.{N}.attn", "model.layers.{N}.mlp": "layer.{N}.mlp"}
    with Writer(tmp_path / "ours", precision="f32") as dump:
        session = OnnxSession(tmp_path / "broken.onnx", dump, names | {"model.layers.{N}": "layer.{N}.out"})
        assert len(session.run(None, {"input_ids": ids})) == 1
    assert [output.name for output in session.get_outputs()] == ["logits"]
    assert compare(tmp_path / "ref", tmp_path / "ours", "--json", expect=1).json["tap"] == "layer.1.mlp"


def test_a_name_that_matches_nothing(exported, tmp_path):
    with Writer(tmp_path) as dump, pytest.raises(ValueError, match=r"model\.onnx; near it: model\.layers\.0"):
        OnnxSession(exported / "model.onnx", dump, {"model.layer.{N}": "layer.{N}.out"})


def test_bound_inputs_and_outputs_and_weights_behind_a_symlink(exported, tmp_path):
    for name in ("model.onnx", "model.onnx.data"):  # as in the hub's cache
        (tmp_path / name).symlink_to(shutil.copy(exported / name, tmp_path / f"blob-{len(name)}"))
    ids = Dump(exported / "ref")["ids"].astype(np.int64)[None]
    with pytest.warns(UserWarning, match="positions"), Writer(tmp_path / "ours", precision="f32") as dump:
        session = OnnxSession(tmp_path / "model.onnx", dump)
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
    [logits] = binding.copy_outputs_to_cpu()
    assert logits[0].argmax(-1).tolist() == Dump(exported / "ref")["argmax"].tolist()
    assert "CPUExecutionProvider" in session.get_providers()
    assert Dump(tmp_path / "ours").taps == Dump(exported / "ours").taps
    assert compare(exported / "ref", tmp_path / "ours", "--json").json["verdict"] == "match"


def test_an_input_that_is_bound_by_its_address_does_not_pass_for_the_one_before(exported, tmp_path):
    ids = Dump(exported / "ref")["ids"].astype(np.int64)[None]
    others = ids[:, ::-1].copy()
    with pytest.warns(UserWarning), Writer(tmp_path, precision="f32") as dump:
        session = OnnxSession(exported / "model.onnx", dump)
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_input("input_ids", "cpu", 0, np.int64, others.shape, others.ctypes.data)
        session.run_with_iobinding(binding)
    assert "layer.0.out" in Dump(tmp_path).taps and "ids" not in Dump(tmp_path).taps


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, ids):
        return self.head(self.layers[1](self.layers[0](self.table(ids)))[:, -1:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_older_exporter_with_chunks_and_decode_steps(tmp_path):
    torch.manual_seed(0)
    model, ids = Small(), torch.arange(9)[None]
    ports = {"input_names": ["ids"], "output_names": ["scores"], "dynamic_axes": {"ids": {1: "rows"}}}
    torch.onnx.export(model, (ids,), tmp_path / "small.onnx", dynamo=False, **ports)
    names = {"scores": "argmax", "ids": "ids", "/table/Gather_output_0": "embed", "layers.{N}": "layer.{N}.out"}
    with Writer(tmp_path / "ours") as dump:
        session = OnnxSession(tmp_path / "small.onnx", dump, names, prompt_rows=7)
        for call in ids.split([4, 3, 1, 1], 1):
            session.run(["scores"], {"ids": call.numpy()})
    ours, hidden = Dump(tmp_path / "ours"), model.layers[1](model.layers[0](model.table(ids[0]))).detach()
    assert (ours["ids"].tolist(), ours["decode.ids"].tolist()) == (list(range(7)), [7, 8])
    assert row_errors(hidden, np.concatenate([ours["layer.1.out"], ours["decode.layer.1.out"]])).max() < 1e-5
    assert [*ours["argmax"], *ours["decode.argmax"]] == model.head(hidden[6:]).argmax(-1).tolist()
