"""Each real engine, healthy and with a planted bug: the first passes, and the second is named."""

import json
import shutil
from functools import partial

import pytest
from support import DEFAULT_PICTURE, MODELS, Dump, compare, probe, reference, write_json
from support.engines import installed, named_by, run_tool
from support.guides import run_guide
from tools.cases import PROMPT, STEPS

from fixtures.shrink import Architecture, shrink

pytestmark = pytest.mark.engine
quick = pytest.mark.real
WRONG_BASE = 123_456
vllm_python = partial(named_by, "VLLM_PYTHON", "the Python of an environment that has vLLM")
sglang_python = partial(named_by, "SGLANG_PYTHON", "the Python of an environment that has SGLang")


class Runs:
    """Collects cases, for one script to run them all."""

    def __init__(self, folder):
        self.folder = folder

    def add(self, name, family, *, wrong_base=False, floor="bf16", **settings):
        """The engine's checkpoint also has some keys as older releases of transformers wrote them."""

        def with_base(config):
            text = config.get("text_config", config)
            rope = text["rope_parameters"]
            text["rope_theta"] = rope["rope_theta"] = WRONG_BASE if wrong_base else rope["rope_theta"]
            text["rope_scaling"] = rope if "mrope_section" in rope else None
            text["head_dim"] = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
            if "vision_config" in config:
                config["vision_config"]["model_type"] = config["model_type"]

        (case := self.folder / name).mkdir()
        model = MODELS / family if (MODELS / family).exists() else shrink(Architecture(family), case / "model")
        checkpoint = shutil.copytree(model, case / "checkpoint")
        with_base(config := json.loads((checkpoint / "config.json").read_text()))
        write_json(checkpoint / "config.json", config)
        picture = str(DEFAULT_PICTURE) if "vision_config" in config else None
        asked = ["--image", picture, "--prompt", PROMPT] if picture else []
        reference(model, *asked, "--decode", STEPS, "--floor", floor, "--dump", case / "ref")
        write_json(case / "case.json", {"checkpoint": str(checkpoint), "picture": picture, "settings": settings})

    def assert_passes(self, name, *, lacks=()):
        """`lacks` has the starts of the names of the taps that the engine can't show."""
        dumps = self.folder / name / "ref", self.folder / name / "ours"
        report = compare(*dumps, "--json").json
        missing = [tap for tap in report["unchecked"] if tap in Dump(dumps[0]).taps and len(Dump(dumps[0])[tap])]
        missing = [tap for tap in missing if not (report["parting"] and tap.startswith("decode."))]
        assert [tap for tap in missing if not tap.removeprefix("decode.").startswith(lacks)] == []
        assert probe("--explain", *dumps, "--json").json["verdict"] in ("match", "noise")
        return {tap["tap"]: tap for tap in report["taps"]}

    def assert_named(self, name):
        cause = probe("--explain", self.folder / name / "ref", self.folder / name / "ours", "--json", expect=1).json
        assert [(each["id"], each["value"]) for each in cause["causes"]] == [
            ("rope-theta", pytest.approx(WRONG_BASE, rel=0.2))
        ]


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)


@quick
def test_mlx(runs):
    runs.add("text", "qwen3")
    runs.add("bug", "llama", wrong_base=True)
    runs.add("mixture", "mixtral", dtype="float32")
    runs.add("picture", "qwen3_vl")
    said = run_tool(installed("tools"), "mlx_runs.py", runs.folder)
    assert "positions: the engine does not pass them" in said
    runs.assert_passes("text", lacks="positions")
    assert (runs.folder / "text/ours/layer.0.out.bf16").exists()
    runs.assert_passes("mixture", lacks="positions")
    runs.assert_passes("picture")
    runs.assert_named("bug")


@quick
def test_onnx_runtime_genai(runs):
    runs.add("text", "qwen3")
    runs.add("int4", "llama", precision="int4", floor="q4")
    runs.add("bug", "llama", wrong_base=True)
    run_tool(installed("tools"), "genai_runs.py", runs.folder)
    assert {tap["status"] for tap in runs.assert_passes("text", lacks="positions").values()} == {"match"}
    runs.assert_passes("int4", lacks="positions")
    runs.assert_named("bug")


@quick
def test_openvino(runs):
    runs.add("text", "qwen3", floor="bf16,q8")
    runs.add("request", "llama", floor="bf16,q8", request=True)
    runs.add("picture", "qwen3_5", floor="bf16,q8")
    runs.add("bug", "llama", wrong_base=True, floor="bf16,q8")
    run_tool(installed("openvino"), "openvino_runs.py", runs.folder)
    runs.assert_passes("text")
    assert compare(runs.folder / "request/ref", runs.folder / "request/ours", "--json").json["argmax"]["rows"] > 16
    runs.assert_passes("picture", lacks=("pixels", "vision"))
    runs.assert_named("bug")


@quick
def test_msprobe(runs):
    runs.add("text", "llama")
    run_tool(installed("tools"), "msprobe_runs.py", runs.folder)
    assert {tap["status"] for tap in runs.assert_passes("text", lacks="argmax").values()} == {"match"}


def test_vllm(runs):
    python = vllm_python()
    runs.add("text", "qwen3", tensor_parallel_size=2)
    runs.add("bug", "llama", wrong_base=True)
    runs.add("picture", "qwen3_vl")
    run_tool(python, "vllm_runs.py", runs.folder)
    taps = runs.assert_passes("text")
    assert taps["argmax"]["rows"] == taps["ids"]["rows"] and (runs.folder / "text/ours/rank-1").is_dir()
    runs.assert_passes("picture")
    runs.assert_named("bug")


def test_sglang(runs):
    python = sglang_python()
    runs.add("text", "qwen3")
    runs.add("bug", "llama", wrong_base=True)
    runs.add("picture", "qwen3_vl")
    run_tool(python, "sglang_runs.py", runs.folder)
    for name in ("text", "picture"):
        runs.assert_passes(name)
        own = compare(runs.folder / name / "ref", runs.folder / name / "own", "--json").json
        assert {"ids", "positions", "embed", "layer.1.out", "final_norm"} <= {tap["tap"] for tap in own["taps"]}
    runs.assert_named("bug")


@pytest.mark.parametrize(
    ("page", "python"),
    [
        pytest.param("mlx", lambda: installed("tools"), marks=quick),
        pytest.param("genai", lambda: installed("tools"), marks=quick),
        pytest.param("openvino", lambda: installed("openvino"), marks=quick),
        ("vllm", vllm_python),
        ("sglang", sglang_python),
    ],
)
def test_the_guide(tmp_path, page, python):
    run_guide(f"engines/{page}.md", tmp_path, python=python())
