"""Verdicts and causes on the real llama.cpp with real weights."""

from functools import cache
from itertools import product
from pathlib import Path

import pytest
from support import compare, probe, reference, sweep
from support.gguf_files import write_mmproj, write_model
from support.guides import run_guide
from support.llama_cpp import llama_capture, quantize

pytestmark = pytest.mark.real
PROMPT = (
    "The ferry left the quay at seven, an hour late, because the fog had not lifted from the estuary. On deck, a "
    "surveyor named Ilse counted the buoys and wrote each number in a green notebook, while her brother slept on a "
    "coil of rope. By noon they could see the island, its 3 chapels and the ruined salt works. Nobody had lived there "
    "since 1958, yet smoke was rising from one chimney, and a small red boat lay on the beach with its oars still wet."
)
ASK = ["--raw", "--prompt", PROMPT]
PRECISIONS = {"F16": "f16", "Q8_0": "q8", "Q4_K_M": "q4", "Q4_0": "q4"}


@pytest.fixture(scope="module")
def checkpoint(smolvlm):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(smolvlm, "config.json")).parent


@pytest.fixture(scope="module")
def gguf(tmp_path_factory, llama_cpp, checkpoint):
    """Gives the file of a type. llama.cpp's own program does the quantising."""
    folder = tmp_path_factory.mktemp("gguf")

    @cache
    def file(kind, skip=()):
        path = folder / "-".join([*skip, f"{kind}.gguf"])
        if kind == "F16":
            return write_model(checkpoint, path, skip=skip)
        return quantize(llama_cpp, file("F16", skip), path, kind)

    yield lambda kind, skip=(): file(kind, skip)
    for path in folder.iterdir():  # over a gigabyte, and pytest keeps three runs' folders
        path.unlink()


@pytest.fixture(scope="module")
def ref(tmp_path_factory, smolvlm):
    reference(smolvlm, *ASK, "--floor", "f16,bf16,q8,q4", "--dump", folder := tmp_path_factory.mktemp("ref"))
    return folder


@pytest.fixture(scope="module")
def ref_with_q4_weights(tmp_path_factory, smolvlm, gguf):
    said = reference(smolvlm, *ASK, "--weights", gguf("Q4_0"), "--dump", folder := tmp_path_factory.mktemp("ref"))
    assert "273 of 273 tensors" in said.stderr
    return folder


def last_layer(report):
    return next(tap["median"] for tap in report["taps"] if tap["tap"] == "layer.29.out")


@pytest.mark.parametrize(
    ("kind", "micro_batch"), [*product(["F16", "Q8_0", "Q4_0"], [512, 16]), ("Q4_K_M", 512), sweep("Q4_K_M", 16)]
)
def test_healthy_runs_pass(tmp_path, request, ref, gguf, kind, micro_batch):
    llama_capture(gguf(kind), *ASK, "--ubatch-size", micro_batch, "--dump", tmp_path)
    report = compare(ref, tmp_path, "--json").json
    assert (report["verdict"], report["precision"]) == ("noise", PRECISIONS[kind])
    assert set(report["unchecked"]) <= {"pooled"}
    if micro_batch == 16 and kind in ("Q8_0", "Q4_K_M"):  # only these, since each takes seconds
        assert probe("--explain", ref, tmp_path, "--json").json["cause"] is None
    if kind == "Q4_0":
        closer = compare(request.getfixturevalue("ref_with_q4_weights"), tmp_path, "--json").json
        assert last_layer(closer) < 0.03 and last_layer(report) > 0.2


@pytest.mark.parametrize(("kind", "micro_batch"), [sweep("F16", 16), ("Q8_0", 512), ("Q4_0", 16)])
def test_unpermuted_q_and_k(tmp_path, ref, gguf, kind, micro_batch):
    llama_capture(file := gguf(kind, ("permute",)), *ASK, "--ubatch-size", micro_batch, "--dump", tmp_path)
    weights = ["--weights", file] if kind == "Q4_0" else []
    report = probe("--explain", ref, tmp_path, *weights, "--json", expect=1).json
    assert [(cause["id"], cause["layers"]) for cause in report["causes"]] == [("rope-pairs", list(range(30)))]
    assert sum("weight is permuted" in notice for notice in report["notices"]) == len(weights)


@pytest.mark.parametrize(("kind", "micro_batch"), [("F16", 512), sweep("Q8_0", 16), ("Q4_0", 16)])
def test_a_wrong_rope_base(tmp_path, request, gguf, kind, micro_batch):
    llama_capture(gguf(kind), *ASK, "--ubatch-size", micro_batch, "--rope-freq-base", 10000, "--dump", tmp_path)
    ref = request.getfixturevalue("ref_with_q4_weights" if kind == "Q4_0" else "ref")
    [cause] = probe("--explain", ref, tmp_path, "--json", expect=1).json["causes"]
    assert (cause["id"], cause["value"]) == ("rope-theta", pytest.approx(10000, rel=0.1))


def test_the_guide(tmp_path, monkeypatch, llama_cpp, checkpoint, gguf):
    monkeypatch.setenv("LLAMA_CPP_PREFIX", str(llama_cpp))
    (tmp_path / "model.gguf").symlink_to(gguf("Q4_K_M"))
    write_mmproj(checkpoint, tmp_path / "mmproj.gguf")
    run_guide("engines/llama-cpp.md", tmp_path)
    (tmp_path / "mmproj.gguf").unlink()
