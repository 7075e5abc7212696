"""llama-capture on the real llama.cpp, with the tiny checkpoints of each architecture that it shares with us."""

import subprocess
from functools import partial

import numpy as np
import pytest
from support import MODELS, PORTRAIT, ROOT, Dump, compare, edited_checkpoint, probe, reference, row_errors
from support.engines import named_by
from support.gguf_files import write_mmproj, write_model
from support.llama_cpp import build, convert, llama_capture

from fixtures.make.pictures import landscape
from fixtures.shrink import Architecture, shrink


def runnable(family, folder):
    """As in the published models, llama.cpp wants a delta net's keys as wide as its values, and 70x70 positions."""
    if family not in ("qwen3_5", "minicpmv4_6", "minicpmv4_7"):
        return MODELS / family

    def resize(tensors):
        for name, tensor in tensors.items():
            if "in_proj_qkv" in name or "conv1d" in name:
                tensors[name] = tensor[64:].clone()
            if "position_embedding" in name:
                tensors[name] = tensor.repeat(25, 1)

    def describe(config):
        config["text_config"]["linear_key_head_dim"] = 16
        if family != "qwen3_5":
            config["vision_config"]["image_size"] = 70 * 14

    return edited_checkpoint(family, folder / "checkpoint", config=describe, tensors=resize)


def test_the_recipe_says_what_to_install(tmp_path):
    done = subprocess.run([ROOT / "capture/llama_cpp/build.sh", tmp_path], capture_output=True, text=True)
    assert done.returncode == 2
    assert str(tmp_path) in done.stderr and "conda-forge llama.cpp" in done.stderr


@pytest.mark.real
@pytest.mark.engine
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_5", "qwen3_vl", "idefics3"])
def test_every_text_tap_in_micro_batches(tmp_path, llama_cpp, family):
    """This also shows that the files which the tests of --weights use are ones that llama.cpp runs rightly."""
    checkpoint, ref, ours = runnable(family, tmp_path), tmp_path / "ref", tmp_path / "ours"
    reference(checkpoint, "--taps", "all", "--decode", 3, "--floor", "f16", "--dump", ref)
    model = write_model(checkpoint, tmp_path / "model.gguf")
    llama_capture(model, "--inputs-from", ref, "--taps", "all", "--decode", 3, "--ubatch-size", 16, "--dump", ours)
    report = compare(ref, ours, "--json").json
    assert (report["verdict"], report["precision"]) == ("noise", "f16")
    assert all(tap.startswith(("vision.", "pixels", "pooled")) for tap in report["unchecked"]), report["unchecked"]


@pytest.mark.real
@pytest.mark.engine
def test_a_picture_without_its_rows_is_not_run_as_text(tmp_path, llama_cpp):
    reference(MODELS / "qwen3_vl", "--taps", "ids,layer.*.out", "--floor", "none", "--dump", ref := tmp_path / "ref")
    model = write_model(MODELS / "qwen3_vl", tmp_path / "model.gguf")
    refusal = llama_capture(model, "--inputs-from", ref, "--dump", tmp_path / "ours", expect=2)
    assert "has no pooled.f32" in refusal.stderr


@pytest.mark.real
@pytest.mark.engine
def test_the_routes_of_a_mixture(tmp_path, llama_cpp):
    checkpoint, ref, ours = shrink(Architecture("mixtral"), tmp_path / "model"), tmp_path / "ref", tmp_path / "ours"
    reference(checkpoint, "--decode", 3, "--floor", "f16", "--dump", ref)
    model = write_model(checkpoint, tmp_path / "model.gguf")
    llama_capture(model, "--inputs-from", ref, "--decode", 3, "--ubatch-size", 16, "--dump", ours)
    compared = {tap["tap"] for tap in compare(ref, ours, "--json").json["taps"]}
    assert {"layer.3.router", "layer.3.experts", "decode.layer.0.experts"} <= compared
    same = np.sort(Dump(ref)["layer.0.experts"]) == np.sort(Dump(ours)["layer.0.experts"])
    assert same.mean() > 0.9


@pytest.mark.real
@pytest.mark.engine
@pytest.mark.parametrize(("family", "width"), [("idefics3", 410), ("qwen3_vl", 410), ("minicpmv4_6", 400)])
def test_pictures(tmp_path, llama_cpp, family, width):
    """Given llama.cpp's ways of resizing pictures and position tables, probe has its pixels and its image rows."""
    checkpoint = runnable(family, tmp_path)
    # At the other width, llama.cpp chooses other crop sizes than transformers for the last two families.
    landscape(260, width).save(picture := tmp_path / "picture.png")
    model, mmproj = (
        write_model(checkpoint, tmp_path / "model.gguf"),
        write_mmproj(checkpoint, tmp_path / "mmproj.gguf"),
    )
    asked = ["--image", picture, "--raw", "--prompt", "What?"]
    llama_capture(model, "--mmproj", mmproj, *asked, "--dump", tmp_path / "ours")
    faults = ["--fault", "resize-filter=llama.cpp", "--fault", "resize-letterbox"]
    faults += ["--fault", "pos-table-resample:unaligned"] if family == "qwen3_vl" else []
    probe(checkpoint, *asked, *faults, "--dump", tmp_path / "expected")
    expected, ours = Dump(tmp_path / "expected"), Dump(tmp_path / "ours")
    pixels = np.fromfile(tmp_path / "ours" / "pixels.f32", "<f4")
    assert np.abs(pixels - expected["pixels"].flatten()).max() < 1.01 * 2 / 255
    for tap in ("vision.embed", "vision.layer.0.out", "pooled"):
        assert np.median(row_errors(expected[tap], ours[tap])) < 0.01, tap
    reference(checkpoint, "--inputs-from", tmp_path / "ours", "--floor", "f16", "--dump", tmp_path / "ref")
    compare(tmp_path / "ref", tmp_path / "ours")


@pytest.mark.real
@pytest.mark.engine
def test_wrong_calls_leave_the_earlier_dump(tmp_path, llama_cpp):
    model, dump = write_model(MODELS / "llama", tmp_path / "model.gguf"), tmp_path / "dump"
    llama_capture(model, "--prompt", "Hello.", "--dump", dump)
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:-5000])
    cases = {
        "there is no such file": [tmp_path / "absent.gguf", "--prompt", "Hi."],
        "can't load it as a model": [tmp_path / "cut.gguf", "--prompt", "Hi."],
        "either --prompt or --inputs-from": [model],
        "--image needs --mmproj": [model, "--prompt", "Hi.", "--image", PORTRAIT],
        "can't load it as this model's tower": [model, "--prompt", "Hi.", "--image", PORTRAIT, "--mmproj", model],
        "--ubatch-size wants a number": [model, "--prompt", "Hi.", "--ubatch-size", "0"],
        "has no ids.i32": [model, "--inputs-from", tmp_path],
        "would replace the dump": [model, "--inputs-from", dump],
        "--temperature is not an option": [model, "--temperature"],
    }
    for message, arguments in cases.items():
        assert message in llama_capture(*arguments, "--dump", dump, expect=2).stderr
    assert len(Dump(dump)["layer.0.out"]) == len(Dump(dump)["ids"]) > 3


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    """Runs a llama-capture that is built against a newer llama.cpp."""
    program = tmp_path_factory.mktemp("newer") / "llama-capture"
    build(named_by("NEWER_LLAMA_CPP_PREFIX", "where `cmake --install` put a llama.cpp that has MiniCPM-V 4.7"), program)
    return partial(llama_capture, program=program)


@pytest.fixture(scope="module")
def minicpm(tmp_path_factory, newer):
    """The checkpoint of MiniCPM-V 4.7, and the two files that llama.cpp's converter makes of it."""
    checkpoint = runnable("minicpmv4_7", folder := tmp_path_factory.mktemp("minicpm"))
    return checkpoint, *(
        convert(checkpoint, folder / f"{flag}.gguf", f"--{flag}", "--outtype", "f16") for flag in ("no-mtp", "mmproj")
    )


@pytest.mark.engine
def test_minicpm_v_4_7_on_the_references_inputs(tmp_path, newer, minicpm):
    (checkpoint, model, _), ref, ours = minicpm, tmp_path / "ref", tmp_path / "ours"
    reference(checkpoint, "--decode", 3, "--floor", "f16", "--dump", ref)
    given = [model, "--inputs-from", ref, "--decode", 3, "--ubatch-size", 16, "--dump", ours]
    assert "did not get" not in newer(*given).stderr
    assert compare(ref, ours, "--json").json["verdict"] == "noise"
    probe("--explain", ref, ours)
    newer(*given, "--rope-freq-base", 123_456)
    assert probe("--explain", ref, ours, "--json", expect=1).json["cause"]["id"] == "rope-theta"


@pytest.mark.engine
@pytest.mark.parametrize(("height", "width"), [(448, 448), (224, 224)])
def test_minicpm_v_4_7_with_its_own_template_tower_and_separators(tmp_path, newer, minicpm, height, width):
    (checkpoint, model, mmproj), ref, ours = minicpm, tmp_path / "ref", tmp_path / "ours"
    landscape(height, width).save(picture := tmp_path / "picture.png")
    asked = ["--image", picture, "--raw", "--decode", 2]
    reference(checkpoint, *asked, "--prompt", "What?", "--floor", "f16", "--dump", ref)
    assert "did not get" not in newer(model, "--mmproj", mmproj, *asked, "--prompt", "What?", "--dump", ours).stderr
    # llama.cpp counts the tokens between the tiles as text, where transformers puts them on the canvas.
    report = compare(ref, ours, "--json", expect=1).json
    assert report["tap"] == "positions" and {tap["status"] for tap in report["taps"][:9]} <= {"match", "noise"}
    reference(checkpoint, "--inputs-from", ours, "--decode", 2, "--floor", "f16", "--dump", ref)
    assert compare(ref, ours, "--json").json["verdict"] == "noise"
    probe("--explain", ref, ours)
