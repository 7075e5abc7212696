"""The process that replays a model: what it refuses to claim, and how it starts and ends."""

import json
import os
import shutil
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
from safetensors.torch import load_file, save_file
from support import PROGRAMS, probe, reference

OWN_CODE = """
from pathlib import Path
from transformers import MistralConfig, MistralForCausalLM

Path({mark!r}).touch()


class OwnConfig(MistralConfig):
    model_type = "own"


class OwnModel(MistralForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def mistral(tiny):
    return tiny("mistral")


@pytest.fixture(scope="module")
def broken(mistral, tmp_path_factory):
    model = mistral.load()
    model.model.layers[2].mlp.down_proj.weight.mul_(1.5)
    return mistral.dump(model, tmp_path_factory.mktemp("broken"))


def installed_alone(folder, worker=None):
    """A copy of probe with no Python in reach, and beside it this script as `reference`."""
    shutil.copy(PROGRAMS / "probe", folder)
    if worker:
        (folder / "reference").write_text(f"#!/bin/sh\n{worker}\n")
        (folder / "reference").chmod(0o700)
    return folder / "probe"


@pytest.mark.parametrize(
    ("worker", "words"),
    [
        (None, "its Python is missing; install"),
        ("kill -9 $$", "ended early"),
        ("read line; echo '[' >&0", "another release"),
    ],
)
def test_without_a_worker_compares_result_stands(mistral, broken, tmp_path, worker, words):
    command = [installed_alone(tmp_path, worker), "--explain", mistral.ref, broken, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": str(tmp_path)})
    assert done.returncode == 2 and words in done.stderr
    assert json.loads(done.stdout)["tap"] == "layer.2.out"


@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
def test_nothing_is_left_behind(mistral, broken, tmp_path, stop):
    command = [PROGRAMS / "probe", "--explain", mistral.ref, broken]
    environment = os.environ | {"TMPDIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(mistral.ref.parent)}
    process = psutil.Popen(command, env=environment, start_new_session=True, stderr=subprocess.PIPE)
    while not (workers := [child for child in process.children() if child.num_threads() > 1]):
        assert process.poll() is None
        time.sleep(0.05)
    if stop == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.kill()
    assert b"Traceback" not in process.communicate(timeout=30)[1]  # the worker holds stderr open while it lives
    time.sleep(0.5)
    assert not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_claimed_about_a_step_that_is_not_reproduced(mistral, broken, tmp_path):
    other = shutil.copytree(mistral.checkpoint, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["model.layers.2.self_attn.o_proj.weight"] *= 2
    save_file({name: weight.clone() for name, weight in weights.items()}, other / "model.safetensors", {"format": "pt"})
    report = mistral.explain(broken, other)
    assert (report["tap"], report["causes"], report["step"]) == ("layer.2.out", [], None)
    assert report["steps"]["not_reproduced"][0] == "layer.2.out"
    assert "does not reproduce the reference" in " ".join(report["notices"])


def test_a_checkpoints_own_code_runs_only_when_trusted_anew(mistral, broken, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    own, mark = shutil.copytree(mistral.checkpoint, tmp_path / "own"), tmp_path / "ran"
    (own / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((own / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (own / "config.json").write_text(json.dumps(config))
    reference(own, "--inputs-from", mistral.ref, "--trust-remote-code", "--dump", tmp_path / "ref")
    mark.unlink()

    explain = partial(probe, "--explain", tmp_path / "ref", broken, env=os.environ)
    assert "--trust-remote-code" in explain(expect=2).stderr
    assert not mark.exists()
    cause = explain("--trust-remote-code", "--json", expect=1).json["cause"]
    assert cause["layers"] == [2] and cause["value"] == pytest.approx(1.5, rel=0.02)


def test_any_subset_of_taps_will_do(mistral, broken, tmp_path):
    for name in ("ids.i64", "layer.0.out.bf16", "layer.3.out.bf16"):
        shutil.copy(broken / name, tmp_path)
    report = mistral.explain(tmp_path)
    assert (report["tap"], report["cause"]["layers"]) == ("layer.3.out", [2])
