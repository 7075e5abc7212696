"""`probe --explain` as a user meets it: its report, its files and its errors."""

import json
import re
import shutil
import stat
import subprocess

import numpy as np
import pytest
from support import MODELS, ROOT, Dump, edited_checkpoint, probe, reference, row_errors, sweep
from support.guides import run_guide

BLOCKS = ["--taps", "layers,layer.*.attn,layer.*.mlp"]
LOST_CHANNELS = [5, 6, 40]


@pytest.fixture(scope="module")
def ref(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain") / "ref"
    reference(*BLOCKS, "--dump", folder)
    return folder


@pytest.fixture(scope="module")
def lost_channels(tmp_path_factory):
    """A bare dump by transformers of a checkpoint whose layer 2 never writes some channels of its MLP's output."""

    def lose(weights):
        [name] = [name for name in weights if name.endswith("language_model.layers.2.mlp.down_proj.weight")]
        weights[name][LOST_CHANNELS] = 0

    folder = tmp_path_factory.mktemp("lost")
    model = edited_checkpoint("minicpmv4_7", folder / "model", tensors=lose)
    reference(model, *BLOCKS, "--floor", "none", "--dump", folder / "ours")
    (folder / "ours" / "manifest.json").unlink()
    return folder / "ours"


@pytest.fixture(scope="module")
def lost_report(ref, lost_channels):
    return explain(ref, lost_channels, "--precision", "f32", "--repro", lost_channels.with_name("repro"))


def explain(ref, ours, *flags, expect=1):
    return probe("--explain", ref, ours, "--json", *flags, expect=expect).json


def bare_port(folder, *flags):
    probe("--dump", folder, *flags)
    (folder / "manifest.json").unlink()
    return folder


@pytest.mark.parametrize("form", ["after-sizing", "before-sizing"])
def test_a_swapped_grid_explains_the_pixels_too(ref, tmp_path, form):
    report = explain(ref, bare_port(tmp_path / "ours", "--fault", f"slice-grid-swapped:{form}"))
    assert ([cause["id"] for cause in report["causes"]], report["step"]) == (["slice-grid-swapped"], None)


def test_a_bug_outside_the_catalogue_gets_its_block_rows_and_channels(ref, lost_report):
    assert (lost_report["cause"], lost_report["causes"], lost_report["tap"]) == (None, [], "layer.2.mlp")
    step = lost_report["step"]
    assert (step["tap"], step["block"], step["channels"]) == ("layer.2.mlp", "mlp", LOST_CHANNELS)
    assert step["rows"] == list(range(len(Dump(ref)["ids"])))
    assert step["shape"] == "output channels 5-6, 40 of `mlp.down_proj` contribute nothing"


@pytest.mark.usefixtures("lost_report")
def test_repro_writes_the_step_as_private_npy_files(ref, lost_channels):
    files = list(lost_channels.with_name("repro").iterdir())
    written = {file.stem: np.load(file) for file in files}
    truth = Dump(ref)
    assert row_errors(truth["layer.1.out"] + truth["layer.2.attn"], written["input"]).max() < 1e-4
    assert row_errors(truth["layer.2.mlp"], written["expected"]).max() < 1e-4
    assert written["actual"].tobytes() == (lost_channels / "layer.2.mlp.f32").read_bytes()
    assert np.array_equal(written["positions"], truth["positions"])
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_two_faults_are_named_with_their_values_and_layers(ref, tmp_path):
    faults = ["--fault", "activation=relu@1-2", "--fault", "rope-theta=300@7"]
    report = explain(ref, bare_port(tmp_path / "ours", *faults, "--dtype", "bf16"))
    found = [(cause["id"], cause["value"], cause["layers"]) for cause in report["causes"]]
    assert found == [("activation", "relu", [1, 2]), ("rope-theta", pytest.approx(300, rel=0.05), [7])]
    assert report["cause"] == report["causes"][0]


def test_a_gross_fault_in_some_layers_does_not_hide_a_faint_one_in_all(ref, tmp_path):
    ours = bare_port(tmp_path / "ours", "--fault", "activation=gelu_tanh", "--fault", "qk-norm-missing")
    assert [cause["id"] for cause in explain(ref, ours)["causes"]] == ["activation", "qk-norm-missing"]


def test_the_chunk_size_is_found_and_the_printed_flag_makes_the_same_mistake(ref, tmp_path):
    ours = bare_port(tmp_path / "ours", "--fault", "chunk-conv-state-dropped", "--chunk", 45)
    cause = explain(ref, ours)["cause"]
    assert (cause["id"], cause["value"]) == ("chunk-conv-state-dropped", 45)
    [flag] = re.findall(r"`probe --fault (\S+)`", cause["evidence"])
    again = bare_port(tmp_path / "again", "--fault", flag)
    assert (again / "final_norm.f32").read_bytes() == (ours / "final_norm.f32").read_bytes()


@pytest.mark.parametrize("family", ["llama", sweep("minicpmv4_7")])
def test_a_quantised_port_without_precision_gets_a_hint_and_no_name(tmp_path, family):
    reference(MODELS / family, "--dump", tmp_path / "ref")
    report = explain(tmp_path / "ref", bare_port(tmp_path / "ours", MODELS / family, "--dtype", "q4"))
    assert report["cause"] is None
    assert "--precision q4" in report["next"]


def test_the_ports_manifest_is_no_evidence(ref, tmp_path):
    probe("--fault", "gqa-tiled", "--dtype", "bf16", "--dump", tmp_path / "broken")
    probe("--dtype", "bf16", "--dump", tmp_path / "healthy")
    shutil.copy(tmp_path / "broken" / "manifest.json", tmp_path / "healthy")
    report = explain(ref, tmp_path / "healthy", expect=0)
    assert report["cause"] is None and "layer.3.out" in report["steps"]["replayed"]


def test_a_reference_that_names_no_model_needs_one(ref, tmp_path):
    bare = shutil.copytree(ref, tmp_path / "ref")
    manifest = json.loads((bare / "manifest.json").read_text())
    del manifest["model"]
    (bare / "manifest.json").write_text(json.dumps(manifest))
    ours = bare_port(tmp_path / "ours", "--fault", "gate-up-swapped@4")
    assert "probe MODEL --explain" in probe("--explain", bare, ours, expect=2).stderr
    assert explain(bare, ours, MODELS / "minicpmv4_7")["cause"]["id"] == "gate-up-swapped"


def test_the_page_of_faults_is_the_registrys():
    assert probe("--list-faults=markdown").stdout == (ROOT / "docs" / "faults.md").read_text(), "run ./dev docs"


def test_the_readme_shows_the_demos_own_output():
    def without_figures(text):
        """Rounding depends on the processor, and so does whether chunks change the last bit."""
        return " ".join(re.sub(r"[\d.]+(%|x\b| flips| times)|█|(?m:^(Match|Noise):.*)", "", text).split())

    demo = subprocess.run([ROOT / "docs" / "demo.sh"], capture_output=True, text=True, check=True).stdout
    shown = re.search(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "qk-norm-missing in layers 3, 7" in shown
    for excerpt in shown.split("\n[...]\n"):
        assert without_figures(excerpt) in without_figures(demo)


@pytest.mark.real
def test_the_readmes_hunt_on_a_real_model(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERBISECT_CACHE", str(tmp_path / "cache"))
    run_guide("../README.md", tmp_path, start="## Next: a real model")
    assert "rope-theta" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("dtype", ["f32", "q8"])
@pytest.mark.parametrize("fault", ["f16-overflow=32768@1", "delta-l2-mean"])
def test_two_faults_that_both_give_nan_are_told_apart(ref, tmp_path, fault, dtype):
    report = explain(ref, bare_port(tmp_path / "ours", "--fault", fault, "--dtype", dtype), "--precision", dtype)
    assert [cause["id"] for cause in report["causes"]] == [fault.split("=")[0]]


def test_a_row_that_blows_up_spares_the_rows_before_it(tmp_path):
    probe("--fault", "delta-l2-mean", "--dump", tmp_path)
    is_finite = np.isfinite(Dump(tmp_path)["layer.0.out"]).all(axis=1)
    assert is_finite[0] and not is_finite[is_finite.argmin() :].any()


@pytest.mark.parametrize("layer", [0, 1])
def test_a_layer_that_is_all_nan_gets_no_name(ref, tmp_path, layer):
    report = explain(ref, bare_port(tmp_path / "ours", "--fault", f"f16-overflow=65000@{layer}"))
    assert (report["tap"], report["causes"]) == (f"layer.{layer}.out", [])
    assert "f16-overflow and delta-l2-mean fit equally well" in report["next"]


@pytest.mark.sweep
def test_a_faint_fitted_value_is_a_resemblance_until_the_noise_is_finer(ref, tmp_path):
    def at(dtype):
        port = bare_port(tmp_path / dtype, "--fault", "attn-scale=0.85", "--dtype", dtype)
        return explain(ref, port, "--precision", dtype)

    coarse, fine = at("q4"), at("bf16")
    assert (coarse["tap"], coarse["causes"]) == ("layer.3.out", [])
    assert "resembles `--fault attn-scale=0.8" in coarse["next"]
    assert (fine["cause"]["id"], fine["cause"]["value"]) == ("attn-scale", 0.85)


@pytest.mark.parametrize("layers", ["@all", "@8", ""])
def test_the_printed_flag_says_whether_the_final_norm_is_wrong(ref, tmp_path, layers):
    cause = explain(ref, bare_port(tmp_path / "ours", "--fault", f"norm-offset-twice{layers}"))["cause"]
    assert f"`probe --fault norm-offset-twice{layers.replace('all', '0-7')}`" in cause["evidence"]
    assert ("in the final norm" in cause["what"]) == (layers == "@8")


def test_repro_loses_no_file(ref, lost_channels, tmp_path):
    np.save(tmp_path / "input.npy", [1])
    for folder, words in [(tmp_path, "input.npy would be lost"), (lost_channels, "is one of the dumps")]:
        assert words in probe("--explain", ref, lost_channels, "--repro", folder, expect=2).stderr
    assert np.load(tmp_path / "input.npy").tolist() == [1]


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("positions.i32", np.int32([0, 0, 0])),
        ("ids.i32", np.int32([])),
        ("picture.0.png", None),
        ("positions.i64", None),
    ],
)
def test_what_compare_can_judge_gets_a_report(ref, tmp_path, file, values):
    own_ref, ours = shutil.copytree(ref, tmp_path / "ref"), bare_port(tmp_path / "ours", "--fault", "gate-up-swapped@4")
    if file == "picture.0.png":
        (own_ref / file).unlink()
    elif file == "positions.i64":
        (ours / "positions.i32").unlink()
        (Dump(ref)["positions"].astype(np.int64) + (1 << 40)).tofile(ours / file)
    else:
        values.tofile(ours / file)
    assert explain(own_ref, ours)["verdict"] == "diverged"
