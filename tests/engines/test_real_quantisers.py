"""--weights on what the real tools write, against what their own code computes."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from support import MODELS, PHOTO, ROOT, Dump, compare, probe, reference, row_errors

pytestmark = pytest.mark.real

# These pin older releases of torch than ours and run on ours all the same, so their dependencies are listed apart.
TOOLS = ["auto-round==0.16.1", "compressed-tensors==0.20.1", "llmcompressor==0.15.0", "mlx-lm==0.32.2"]
TOOLS += ["mlx-vlm==0.8.6", "onnxruntime-genai==0.18.0"]
THEIR_NEEDS = ["datasets", "llguidance", "miniaudio", "nvidia-ml-py", "opencv-python-headless", "py-cpuinfo"]
THEIR_NEEDS += ["sentencepiece"]
LLAMA, QUICK = MODELS / "llama", ["--taps", "ids,logits"]


@pytest.fixture(scope="module")
def run_tool():
    """Runs a script of tools/ in an environment under scratch/, which has the tools on top of our own packages."""
    folder = ROOT / "scratch" / "quantisers"
    python, wanted = folder / "bin" / "python", " ".join(TOOLS + THEIR_NEEDS)
    if not (finished := folder / ".installed").exists() or finished.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        ours = sysconfig.get_path("purelib")
        Path(sysconfig.get_path("purelib", vars={"base": folder}), "ours.pth").write_text(ours)
        install = ["uv", "pip", "install", "--quiet", "--python", python]
        subprocess.run([*install, "--constraints", ROOT / "requirements.txt", *THEIR_NEEDS], check=True)
        subprocess.run([*install, "--no-deps", *TOOLS], check=True)
        finished.write_text(wanted)

    def run(script, checkpoint, target):
        command = [python, Path(__file__).with_name("tools") / script, checkpoint, target]
        settings = os.environ | {"PYTHONPATH": str(ROOT / "reference")}
        done = subprocess.run(command, capture_output=True, text=True, env=settings, cwd=target)
        assert done.returncode == 0, done.stderr[-3000:]

    return run


@pytest.fixture(scope="module")
def quantised(tmp_path_factory, run_tool):
    reference(LLAMA, *QUICK, "--dump", (folder := tmp_path_factory.mktemp("quantised")) / "ref")
    run_tool("quantise.py", LLAMA, folder)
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
    assert "29 of 29 tensors" in said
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


def test_smolvlm_in_mlx(tmp_path, smolvlm, run_tool):
    """MLX's converter quantises the connector too."""
    ask = [smolvlm, "--image", PHOTO, "--no-slices", "--prompt", "Describe it.", "--floor", "bf16,q4"]
    reference(*ask, "--dump", tmp_path / "ref")
    run_tool("mlx_port.py", snapshot_download(smolvlm, local_files_only=True, allow_patterns="*.json"), tmp_path)
    said = reference(*ask, "--weights", tmp_path / "mlx", "--dump", tmp_path / "own").stderr
    assert "warning" not in said and "lack" not in said
    for ref in (tmp_path / "ref", tmp_path / "own"):
        assert compare(ref, tmp_path / "healthy", "--json").json["verdict"] == "noise"
        probe("--explain", ref, tmp_path / "healthy")
    cause = probe("--explain", tmp_path / "own", tmp_path / "rope-base", "--json", expect=1).json["cause"]
    assert (cause["id"], cause["value"]) == ("rope-theta", pytest.approx(10_000, rel=0.05))
