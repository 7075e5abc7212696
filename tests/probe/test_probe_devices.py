"""--device. The tests that need an accelerator run wherever there is one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import MODELS, PROGRAMS, VIDEO_FAMILIES, Dump, assert_match, probe, write_frames

PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.mark.parametrize("device", PRESENT)
def test_an_accelerator_gives_the_cpus_result(tmp_path, device):
    if not PRESENT[device]:
        pytest.skip(f"NOT TESTED: probe --device {device}, since this machine has no such device")
    video = ["--video", write_frames(tmp_path / "frames", 4), "--max-frames", 2]
    for family in ["idefics3", "llama", *VIDEO_FAMILIES]:
        flags = ["--solid", "9,200,77", "--size", "300x500", *video] if family in VIDEO_FAMILIES else []
        for name in ("cpu", device):
            served = ["--decode", 3, "--chunk", 33, "--repeat", 2, "--prefix-cache", "--taps", "all"]
            probe(MODELS / family, *flags, *served, "--device", name, "--dump", tmp_path / name)
        assert Dump(tmp_path / device).manifest["device"].startswith(device)
        assert_match(tmp_path / "cpu", tmp_path / device)


def test_a_missing_device_is_an_error():
    assert "--device cuda:99: libtorch finds" in probe("--device", "cuda:99", expect=2).stderr


def test_the_cuda_library_is_linked():
    if sys.platform != "linux" or not (Path(torch.__file__).parent / "lib" / "libtorch_cuda.so").exists():
        pytest.skip("NOT TESTED: this torch has no CUDA library to link")
    assert "libtorch_cuda.so => /" in subprocess.check_output(["ldd", PROGRAMS / "probe"], text=True)
    assert " CUDA devices here" in probe("--device", "cuda:99", expect=2).stderr  # so it has registered itself
