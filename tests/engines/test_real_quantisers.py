"""--weights on what the real tools write, against what their own code computes."""

import re

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from support import MODELS, PHOTO, Dump, compare, probe, reference, row_errors
from support.engines import installed, run_tool

pytestmark = pytest.mark.real

LLAMA, QUICK = MODELS / "llama", ["--taps", "ids,logits"]


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    reference(LLAMA, *QUICK, "--dump", (folder := tmp_path_factory.mktemp("quantised")) / "ref")
    run_tool(installed("tools"), "quantise.py", LLAMA, folder)
    return folder


def compared(quantised, name, precision):
    """Gives the tool's error with --weights, its error without, and the floor."""
    ref, ours = quantised / name / "ref", quantised / name / "ours"
    weights = next((quantised / name / "weights").rglob("*config.json")).parent
    [said] = [
        line
        for line in reference(LLAMA, *QUICK, "--weights", weights, "--dump", ref).stderr.splitlines()
        if "--weights" in line
    ]
    assert re.search(r"(29|30) of \1 tensors", said)  # auto-round saves a tied head too where the CPU has no bf16
    compare(ref, ours, "--precision", precision)
    errors = [
        np.median(row_errors(Dump(each)["logits"], np.load(ours / "logits.npy"))) for each in (ref, quantised / "ref")
    ]
    return *errors, Dump(ref).manifest["floors"][precision]["logits"]["median"]


@pytest.mark.parametrize(
    "name",
    [
        "compressed-MXFP4A16",
        "compressed-NVFP4A16",
        "compressed-GPTQ",
        "gptq",
        "gptq-3-bits",
        "awq",
        "genai",
        "mlx-3-bits",
        "mlx-mxfp4",
    ],
)
def test_the_noise_of_the_weights_is_gone(quantised, name):
    with_weights, without, floor = compared(quantised, name, "q4")
    assert max(with_weights, floor) < without / 8


@pytest.mark.parametrize(("scheme", "precision"), [("FP8", "fp8"), ("FP8_DYNAMIC", "fp8"), ("W8A8", "int8")])
def test_the_floor_is_that_of_the_activations(quantised, scheme, precision):
    with_weights, without, floor = compared(quantised, f"compressed-{scheme}", precision)
    assert with_weights < without and floor == pytest.approx(with_weights, rel=0.35)


@pytest.mark.sweep
def test_smolvlm_in_mlx(tmp_path, smolvlm):
    """MLX's converter quantises the connector too."""
    ask = [smolvlm, "--image", PHOTO, "--no-slices", "--prompt", "Describe it.", "--floor", "bf16,q4"]
    reference(*ask, "--dump", tmp_path / "ref")
    run_tool(
        installed("tools"),
        "mlx_port.py",
        snapshot_download(smolvlm, local_files_only=True, allow_patterns="*.json"),
        tmp_path,
    )
    said = reference(*ask, "--weights", tmp_path / "mlx", "--dump", tmp_path / "own").stderr
    assert "warning" not in said and "lack" not in said
    for ref in (tmp_path / "ref", tmp_path / "own"):
        assert compare(ref, tmp_path / "healthy", "--json").json["verdict"] == "noise"
        probe("--explain", ref, tmp_path / "healthy")
    cause = probe("--explain", tmp_path / "own", tmp_path / "rope-base", "--json", expect=1).json["cause"]
    assert (cause["id"], cause["value"]) == ("rope-theta", pytest.approx(10_000, rel=0.05))
