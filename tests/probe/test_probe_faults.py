"""--fault, --list-faults and --dtype."""

import re

import numpy as np
import pytest
import torch
from support import MODELS, Dump, assert_match, compare, edited_checkpoint, probe, reference, row_errors, write_frames


def listed(*model):
    return re.findall(r"^  (\S+)", probe(*model, "--list-faults").stdout, re.MULTILINE)


def test_the_list_follows_the_model():
    everything, text, hybrid = listed(), listed(MODELS / "llama"), listed(MODELS / "minicpmv4_7")
    assert len(everything) == len(set(everything)) and set(text) < set(hybrid) < set(everything)
    assert "rope-theta" in text and "pixel-bgr" not in text and "prefix-cache-state-missing" in hybrid
    assert "resampler-temporal-missing" in set(listed(MODELS / "minicpmv4_5")) - set(listed(MODELS / "minicpmo4_5"))
    assert re.findall(r"^\| `(\S+)`", probe("--list-faults=markdown").stdout, re.MULTILINE) == everything


def test_a_value_is_the_config_that_it_stands_for(tmp_path):
    other = edited_checkpoint("llama", tmp_path / "model", config=lambda c: c["rope_parameters"].update(rope_theta=77))
    reference(other, "--floor", "none", "--dump", tmp_path / "ref")
    probe(MODELS / "llama", "--fault", "rope-theta=77", "--dump", tmp_path / "ours")
    assert_match(tmp_path / "ref", tmp_path / "ours")
    assert "rope-theta" not in (tmp_path / "ours" / "manifest.json").read_text()


def test_layers_and_repeated_flags(tmp_path):
    def run(name, *faults):
        probe("--none", *(word for fault in faults for word in ("--fault", fault)), "--dump", tmp_path / name)
        return Dump(tmp_path / name)

    def first_changed(one, other):
        return next(layer for layer in range(8) if (one[f"layer.{layer}.out"] != other[f"layer.{layer}.out"]).any())

    ranged = run("ranged", "activation=relu@2,5-6")
    assert first_changed(ranged, run("healthy")) == 2
    assert first_changed(ranged, run("shorter", "activation=relu@2,5")) == 6
    apart = run("apart", "activation=relu@5,6", "activation=relu@2")
    np.testing.assert_array_equal(apart["final_norm"], ranged["final_norm"])


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("rope-beta", "there is no fault `rope-beta`; see --list-faults"),
        ("rope-theta=nan", "wants a positive number"),
        ("rope-pairs=1", "takes no value"),
        ("activation=tanh", "use gelu, gelu_tanh"),
        ("patch-order:sideways", "has no form `sideways`"),
        ("rope-theta@7-3", "layers are written like @3,7-9"),
        ("rope-theta@0", "can be in layers 3,7 of"),
        ("pixel-bgr@1", "leave out the @LAYERS"),
        ("deepstack-skipped", "is for models with deepstack"),
    ],
)
def test_a_wrong_fault(fault, expected):
    assert expected in probe("--fault", fault, expect=2).stderr


@pytest.mark.parametrize(
    ("fault", "table"), [("resampler-pos-missing", "grid_code"), ("resampler-temporal-missing", "sinusoid")]
)
def test_the_resamplers_faults_equal_the_same_bug_in_reference(tmp_path, monkeypatch, fault, table):
    from layerbisect.reference.families.resampler import composition

    request = [MODELS / "minicpmv4_5", "--video", write_frames(tmp_path / "frames", 4), "--max-frames", 2]
    reference(*request, "--floor", "none", "--dump", tmp_path / "healthy")
    healthy = getattr(composition, table)

    def blank(*arguments):  # a code of the full width; the place code is made of two halves
        code = healthy(*arguments)
        return code * (code.shape[-1] != 128)

    monkeypatch.setattr(composition, table, blank)
    reference(*request, "--floor", "none", "--dump", tmp_path / "broken")
    probe(*request, "--fault", fault, "--dump", tmp_path / "ours")
    assert_match(tmp_path / "broken", tmp_path / "ours")
    report = probe("--explain", tmp_path / "healthy", tmp_path / "broken", "--json", expect=1).json
    assert (report["tap"], report["cause"]["id"]) == ("pooled", fault)


@pytest.fixture(scope="module")
def floors(tmp_path_factory):
    reference("--floor", "f16,bf16,q8,int8,fp8,q4", "--dump", folder := tmp_path_factory.mktemp("ref"))
    return Dump(folder)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8", "int8", "fp8", "q4"])
def test_each_dtype_moves_the_taps_as_it_moves_transformers(tmp_path, floors, dtype):
    probe("--dtype", dtype, "--dump", tmp_path)
    ours = Dump(tmp_path)
    for tap in ("pooled", "layer.0.out", "final_norm"):
        ratio = np.median(row_errors(floors[tap], ours[tap])) / floors.manifest["floors"][dtype][tap]["median"]
        assert 0.6 < ratio < 1.5, tap
    if stored := {"f16": torch.float16, "bf16": torch.bfloat16}.get(dtype):
        rows = torch.from_numpy(ours["layer.3.out"])
        assert torch.equal(rows.to(stored).float(), rows)
    report = compare(floors.folder, tmp_path, "--json").json
    assert (report["verdict"], report["precision"]) == ("noise", dtype)


@pytest.mark.parametrize("fault", ["pixel-bgr", "positions-shift-after-image"])
def test_a_fault_that_finds_nothing_to_change_says_so(fault):
    assert f"--fault {fault} finds nothing to change" in probe("--none", "--fault", fault).stderr
    assert "finds nothing" not in probe("--fault", fault).stderr
