"""Real servers on loopback, with real weights."""

import os
from functools import cache
from pathlib import Path

import pytest
from PIL import Image
from support import DEFAULT_PICTURE, check, sweep
from support.engines import environment, named_by
from support.gguf_files import write_mmproj, write_model
from support.llama_cpp import install, quantize
from support.servers import serving

KINDS = ["F16", "Q8_0", "Q4_K_M"]
LOOKS_LIKE = {"F16": ("f16", "bf16"), "Q8_0": ("bf16", "q8"), "Q4_K_M": ("q4",)}


def folder_of(model):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "config.json")).parent


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")

    @cache
    def file(model, kind):
        path = folder / f"{Path(model).name}-{kind}.gguf"
        if kind in ("F16", "mmproj"):
            return (write_model if kind == "F16" else write_mmproj)(folder_of(model), path)
        return quantize(install(), file(model, "F16"), path, kind)

    yield file
    for path in folder.iterdir():
        path.unlink()


def newer():
    return named_by("NEWER_LLAMA_CPP_PREFIX", "where `cmake --install` put llama.cpp f5e6915c2 or later")


def on_llama_server(prefix, model, file, server_flags=(), flags=(), expect=0):
    threads = os.environ.get("OMP_NUM_THREADS", -1)
    command = [prefix / "bin" / "llama-server", "-m", file, "-c", 4096, "-t", threads, "--no-warmup", *server_flags]
    with serving(command, Path("server.log")) as url:
        return check(model, "--server", url, "--json", *flags, expect=expect, timeout=1800).json


def assert_healthy(report, kind):
    assert any(f"looks like {precision}'s" in report["notices"][0] for precision in LOOKS_LIKE[kind]), report["notices"]
    assert all(passed in report["server"]["passed"] for passed in ("the chat template", "4 requests at once", "chats"))


@pytest.mark.real
def test_a_healthy_llama_server_passes(smollm, gguf):
    """conda-forge's build has no vector kernels, so its prompts are short."""
    report = on_llama_server(install(), smollm, gguf(smollm, "Q8_0"), flags=["--longest", 33, "--seed", 1])
    assert_healthy(report, "Q8_0")


@pytest.mark.real
@pytest.mark.parametrize(
    ("flags", "cause", "value"),
    [
        (["--rope-freq-base", 50000], "rope-theta", 50000),
        sweep(["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.01"], "norm-eps", 0.01),
        (["--chat-template", "chatml"], "text-lost", None),  # which lacks the model's own system turn
    ],
    ids=["rope", "epsilon", "template"],
)
def test_a_wrong_llama_server_is_named(smollm, gguf, flags, cause, value):
    report = on_llama_server(install(), smollm, gguf(smollm, "F16"), flags, ["--longest", 129, "--seed", 1], expect=1)
    assert [(one["id"], one["value"]) for one in report["causes"]] == [(cause, value and pytest.approx(value, rel=0.1))]


@pytest.mark.engine
@pytest.mark.parametrize("kind", KINDS)
def test_each_type_passes_on_text(smollm, gguf, kind):
    assert_healthy(on_llama_server(newer(), smollm, gguf(smollm, kind), flags=["--longest", 513]), kind)


@pytest.mark.engine
@pytest.mark.parametrize("kind", KINDS)
def test_each_type_passes_on_a_picture(smolvlm, gguf, kind):
    """Older builds resize in another way than transformers. A strip of a picture has only five tiles."""
    Image.open(DEFAULT_PICTURE).crop((0, 160, 640, 320)).save("strip.png")
    flags = ["--image", "strip.png", "--prompt", "Describe it.", "--longest", 33]
    report = on_llama_server(newer(), smolvlm, gguf(smolvlm, kind), ["--mmproj", gguf(smolvlm, "mmproj")], flags)
    assert_healthy(report, kind)
    assert "a picture, the same text with another picture" in report["server"]["passed"]


@pytest.mark.engine
def test_a_healthy_vllm_passes(smollm):
    python = named_by("VLLM_PYTHON", "the Python of an environment that has vLLM")
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", folder_of(smollm), "--enforce-eager"]
    with serving([*command, "--max-model-len", 600, "--dtype", "float32"], Path("server.log"), environment()) as url:
        report = check(smollm, "--server", url, "--json", timeout=1800).json
    assert "prompts of up to 583 tokens" in report["server"]["passed"]
    assert report["taps"][-1]["rows"] > 96  # the prompt's rows too
