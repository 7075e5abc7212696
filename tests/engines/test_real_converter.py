"""--weights on the GGUF files that llama.cpp's own converter writes."""

import pytest
from support import MODELS, compare, probe, reference
from support.llama_cpp import convert

from fixtures.shrink import Architecture, shrink

pytestmark = pytest.mark.real
Q8 = ["--outtype", "q8_0"]


def assert_all_are_used(folder, checkpoint, *files):
    weights = [flag for file in files for flag in ("--weights", file)]
    said = reference(checkpoint, *weights, "--dump", folder / "ref").stderr
    [summary] = [line.split("--weights: ")[1] for line in said.splitlines() if "--weights: " in line]
    sound, _, count = summary.split()[:3]
    assert sound == count
    reference(checkpoint, "--floor", "q8", "--dump", folder / "plain")
    assert compare(folder / "plain", folder / "ref", "--precision", "q8", "--json").json["verdict"] == "noise"
    return weights


def test_minicpm_v_4_7_with_merged_delta_net_inputs_and_its_projector(tmp_path):
    model = MODELS / "minicpmv4_7"
    files = [convert(model, tmp_path / f"{flag}.gguf", f"--{flag}", *Q8) for flag in ("no-mtp", "mmproj")]
    probe(model, *assert_all_are_used(tmp_path, model, *files), "--dump", tmp_path / "ours")
    assert compare(tmp_path / "ref", tmp_path / "ours", "--json").json["verdict"] == "match"


def test_stacked_experts_and_merged_matrices_in_split_files(tmp_path):
    model = shrink(Architecture("qwen3_moe"), tmp_path / "model")
    convert(model, tmp_path / "moe.gguf", "--fuse-qkv", "--split-max-tensors", "16", *Q8)
    assert_all_are_used(tmp_path, model, next(tmp_path.glob("moe-00002-*")))
