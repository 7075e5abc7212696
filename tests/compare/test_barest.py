"""The least that a closed runtime can give: three input files and a line in its log."""

import shutil

import pytest
from support import PHOTO, compare, probe, reference

REQUEST = ["--image", PHOTO, "--no-slices", "--prompt", "Say what the picture shows, and where each thing lies. " * 4]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("barest") / "ref"
    reference(*REQUEST, "--dump", folder)
    return folder


def barest_dump(folder, *flags):
    log = probe(*REQUEST, "--rows-argmax", "--dtype", "bf16", "--chunk", 64, "--dump", folder / "whole", *flags).stdout
    (bare := folder / "bare").mkdir()
    for name in ("ids.i32", "positions.i32", "pooled.f32"):
        shutil.copy(folder / "whole" / name, bare)
    (bare / "run.log").write_text(log)
    return bare


def test_a_healthy_port_passes(expected, tmp_path):
    ours = barest_dump(tmp_path)
    assert compare(expected, ours, "--json").json["verdict"] == "noise"
    assert probe("--explain", expected, ours, "--json").json["cause"] is None


def test_a_fault_is_found_and_named(expected, tmp_path):
    ours = barest_dump(tmp_path, "--fault", "qk-norm-missing")
    report = compare(expected, ours, "--json", expect=1).json
    assert (report["stage"], report["tap"]) == ("layers", "argmax")
    assert probe("--explain", expected, ours, "--json", expect=1).json["cause"]["id"] == "qk-norm-missing"
