"""`layerbisect check MODEL OURS`."""

import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import MODELS, PHOTO, PORTRAIT, check, probe, reference, warm_check, write_json

LLAMA, VISION = MODELS / "llama", MODELS / "qwen3_vl"
MAKING = "making the reference"


def port(model, *flags, folder="ours"):
    """Bare files, so that nothing states the precision or the request."""
    probe(model, *flags, "--dump", folder)
    Path(folder, "manifest.json").unlink()
    return folder


def test_one_command_gives_what_the_three_do_and_a_second_run_runs_no_model(cache):
    request = ["--image", PHOTO, "--prompt", "What is it?"]
    ours = port(VISION, *request, "--dtype", "bf16", "--decode", 2, "--taps", "all", "--fault", "rope-theta=300")
    first = check(VISION, ours, *request, "--precision", "bf16", "--json", expect=1)
    reference(VISION, *request, "--decode", 2, "--taps", "all", "--dump", "ref")
    assert first.json == probe("--explain", "ref", ours, "--precision", "bf16", "--json", expect=1).json
    assert (first.json["cause"]["id"], MAKING in first.stderr) == ("rope-theta", True)
    assert cache.stat().st_mode & 0o777 == 0o700

    port(VISION, *request, "--dtype", "bf16", "--decode", 2, "--taps", "all")
    assert MAKING not in check(VISION, ours, *request).stderr


def test_without_input_the_dump_gives_the_ids_and_image_rows():
    ours = port(VISION, "--dtype", "bf16", "--fault", "gqa-tiled")
    report = warm_check(VISION, ours, "--json", expect=1).json
    assert (report["tap"], report["cause"]["id"]) == ("layer.0.out", "gqa-tiled")
    assert any("the tower are not checked" in notice for notice in report["notices"])
    Path(ours, "pooled.f32").unlink()
    for file in Path(ours).glob("deepstack.*"):
        file.unlink()
    Path(ours, "embed.f32").unlink()
    assert "neither pooled nor embed; pass the request" in warm_check(VISION, ours, expect=2).stderr


def test_image_rows_are_taken_from_embed_and_text_positions_are_not_taken_on_trust():
    model = MODELS / "idefics3"
    Path(ours := port(model), "pooled.f32").unlink()
    assert warm_check(model, ours, "--json").json["verdict"] == "match"
    port(model, "--fault", "positions-restart-per-chunk=32", folder="restarted")
    done = warm_check(model, "restarted", "--json", expect=1)
    assert (done.json["tap"], done.json["cause"]["id"]) == ("positions", "positions-restart-per-chunk")


def test_the_rounding_is_worked_out():
    for dtype in "f32", "f16", "bf16", "q8", "q4":
        report = warm_check(LLAMA, port(LLAMA, "--dtype", dtype, folder=dtype), "--json").json
        assert report["precision_source"] == "assumed"
        # In so narrow a model, 8-bit weights round about as bf16 does.
        assert re.search(f"looks like ({dtype}{'|bf16' * (dtype == 'q8')})'s", report["notices"][0]), report["notices"]
    report = warm_check(LLAMA, port(LLAMA, "--dtype", "q4", "--fault", "gate-up-swapped@1"), "--json", expect=1).json
    assert (report["tap"], report["cause"]["id"]) == ("layer.1.out", "gate-up-swapped")


def test_another_picture_or_model_makes_another_reference_and_the_cache_stays_within_its_limit(cache):
    model = shutil.copytree(MODELS / "idefics3", "model")
    shutil.copy(PHOTO, "picture")
    content = [{"type": "image_url", "image_url": {"url": "picture"}}, {"type": "text", "text": "Hi"}]
    request = ["--messages", write_json(Path("chat.json"), [{"role": "user", "content": content}])]
    warm_check(model, port(model, *request), *request)
    shutil.copy(PORTRAIT, "picture")
    assert MAKING in warm_check(model, port(model, *request, folder="other"), *request).stderr
    Path(model, "model.safetensors").touch()
    assert MAKING in warm_check(model, "other", *request).stderr
    kept = sorted(cache.iterdir(), key=os.path.getmtime)
    assert len(kept) == 3

    (cache / "notes").mkdir()
    room = 1.1 * sum(file.stat().st_size for file in kept[-1].iterdir()) / 1e9
    warm_check(model, "other", *request, "--cache-limit", room)
    assert set(cache.iterdir()) == {kept[-1], cache / "notes"}
    assert "removed" in warm_check("--clear-cache").stderr
    assert list(cache.iterdir()) == [cache / "notes"]


def test_a_terminal_sees_each_stage_move():
    ours = port(
        MODELS / "minicpmv4_7", "--dtype", "bf16", "--fault", "rope-theta=90", "--taps", "ids,pooled,positions,argmax"
    )
    terminal, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=theirs, check=True)
    command = [Path(sys.executable).with_name("layerbisect"), "check", MODELS / "minicpmv4_7", ours]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = subprocess.run(["cat"], stdin=terminal, capture_output=True, text=True).stdout
    assert all(stage in shown for stage in ("starting transformers", "f32", "trying hypotheses on"))
    assert len(set(re.findall(r"explain .*? (\d+)% ", shown))) > 2


@pytest.mark.parametrize("fault", [[], ["--fault", "gqa-tiled"]])
def test_a_search_that_runs_out_of_time_never_passes(fault):
    reference(LLAMA, "--dump", "ref")
    ours = port(LLAMA, "--dtype", "bf16", *fault)
    report = probe("--explain", "ref", ours, "--time-limit", 0, "--json", expect=1 if fault else 3).json
    assert (report["causes"], report["steps"]["out_of_time"]) == ([], True)
    assert "layer.0.out" in report["steps"]["not_examined"] and "--time-limit" in report["next"]


def test_bad_input(cache):
    ours = port(LLAMA)
    Path("empty").mkdir()
    Path("wild").mkdir()
    np.array([1, 2, 10**6], "<i4").tofile("wild/ids.i32")
    for flags, message in [
        (["absent"], "absent"),
        (["empty"], "holds no tap"),
        (["wild"], "holds 1000000"),
        ([ours, "--image", "absent.png"], "absent.png"),
        ([ours, "--html", f"{ours}/ids.i32"], "would overwrite the input"),
        ([ours, "--cache-limit", "-1"], "--cache-limit wants"),
        ([ours, "--time-limit", "soon"], "--time-limit"),
    ]:
        assert message in check(LLAMA, *flags, expect=2).stderr
    assert not list(cache.iterdir())
