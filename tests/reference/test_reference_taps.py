"""The taps are what transformers computes, and mean what the format says."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import (
    DEFAULT_PICTURE,
    FAMILIES,
    MODELS,
    PHOTO,
    PORTRAIT,
    VISION_FAMILIES,
    Dump,
    assert_match,
    edited_checkpoint,
    reference,
    reference_process,
    row_errors,
)

NATIVE = [name for name in FAMILIES if not (MODELS / name / "preprocessor_config.json").exists()]
STEPS = 5


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    """Gives a family's dump of every tap, with two pictures where it takes any."""
    root = tmp_path_factory.mktemp("dumps")

    def dump(family):
        if not (root / family).exists():
            pictures = ["--image", PHOTO, "--image", PORTRAIT] if family in VISION_FAMILIES else []
            flags = ["--prompt", "Compare the two pictures.", "--decode", STEPS, "--taps", "all", "--floor", "none"]
            reference(MODELS / family, *pictures, *flags, "--dump", root / family)
        return Dump(root / family)

    return dump


@pytest.mark.parametrize("family", NATIVE)
def test_equals_the_usual_transformers_script(dumped, family):
    has_tower = family in VISION_FAMILIES
    processor = transformers.AutoProcessor.from_pretrained(MODELS / family)
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(MODELS / family, dtype=torch.float32)
    text = "Compare the two pictures."
    parts = [*({"type": "image", "path": str(path)} for path in (PHOTO, PORTRAIT)), {"type": "text", "text": text}]
    chat = [{"role": "user", "content": parts if has_tower else text}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        logits = model(**inputs).logits[0]
    steps = model.generate(
        **inputs, max_new_tokens=STEPS + 1, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )

    dump = dumped(family)
    assert [*dump["ids"], *dump["decode.ids"]] == steps.sequences[0, :-1].tolist()
    assert row_errors(logits, dump["logits"]).max() < 1e-5
    assert row_errors(torch.cat(steps.logits[1:]), dump["decode.logits"]).max() < 1e-5
    if has_tower:
        np.testing.assert_array_equal(dump["pixels"], inputs["pixel_values"])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tap_fires_and_they_add_up(dumped, family):
    dump = dumped(family)
    config = json.loads((MODELS / family / "config.json").read_text())
    layers, tower = config.get("text_config", config)["num_hidden_layers"], config.get("vision_config", {})
    per_token = {"ids", "embed", "positions", "final_norm", "logits", "argmax"}
    per_token |= {f"layer.{layer}.{part}" for layer in range(layers) for part in ("attn", "mlp", "out")}
    declared = per_token | {f"decode.{tap}" for tap in per_token} | {"pooled"}
    declared |= {"pixels", "vision.embed"} if tower else set()
    declared |= {f"vision.layer.{layer}.out" for layer in range(tower.get("depth", tower.get("num_hidden_layers", 0)))}
    declared |= {f"deepstack.{index}" for index in range(len(tower.get("deepstack_visual_indexes", [])))}
    assert dump.taps == declared

    spans = dump.manifest["image_spans"]
    image_rows = [span["start"] + row for span in spans for row in range(span["rows"] * span["columns"])]
    assert {span["picture"] for span in spans} == ({0, 1} if tower else set())
    residual = dump["embed"]
    np.testing.assert_array_equal(residual[image_rows], dump["pooled"])
    for layer in range(layers):
        added = residual + dump[f"layer.{layer}.attn"] + dump[f"layer.{layer}.mlp"]
        residual = dump[f"layer.{layer}.out"]
        np.testing.assert_array_equal(added, residual)
        if f"deepstack.{layer}" in declared:
            residual[image_rows] += dump[f"deepstack.{layer}"]

    weights = load_file(MODELS / family / "model.safetensors")
    head = next(weights[name] for part in ("lm_head", "embed_tokens") for name in weights if part in name)
    assert row_errors(dump["final_norm"] @ head.float().numpy().T, dump["logits"]).max() < 1e-5
    np.testing.assert_array_equal(dump["argmax"], dump["logits"].argmax(-1))
    np.testing.assert_array_equal(dump["topk.logits"], -np.sort(-dump["logits"])[:, :8])
    assert dump["decode.ids"].tolist() == [dump["argmax"][-1], *dump["decode.argmax"][:-1]]
    assert dump["decode.positions"].tolist() == [list(dump["positions"].max() + 1 + np.arange(STEPS))] * 3


@pytest.mark.parametrize("family", FAMILIES)
def test_its_own_inputs_give_the_same_layers(dumped, tmp_path, family):
    whole = dumped(family)
    reference(MODELS / family, "--inputs-from", whole.folder, "--decode", STEPS, "--floor", "none", "--dump", tmp_path)
    for tap in ("positions", "pooled", "final_norm", "decode.positions", "decode.final_norm"):
        np.testing.assert_array_equal(Dump(tmp_path)[tap], whole[tap], err_msg=tap)


@pytest.mark.parametrize("family", ["idefics3", "minicpmv4_7", "minicpmv4_6", "qwen3_vl"])
def test_ids_and_positions_need_no_weights(dumped, tmp_path, family):
    model = edited_checkpoint(family, tmp_path / "model")
    (model / "model.safetensors").unlink()
    flags = ["--image", PHOTO, "--image", PORTRAIT, "--prompt", "Compare the two pictures."]
    reference(model, *flags, "--taps", "ids,positions", "--dump", tmp_path / "dump")
    assert {file.name for file in (tmp_path / "dump").iterdir()} == {"ids.i32", "manifest.json", "positions.i32"}
    np.testing.assert_array_equal(Dump(tmp_path / "dump")["positions"], dumped(family)["positions"])


@pytest.mark.parametrize(("family", "whole_at"), [("minicpmv4_7", 0), ("idefics3", 9)])
def test_spans_say_what_each_crop_shows(dumped, family, whole_at):
    regions = [span["region"] for span in dumped(family).manifest["image_spans"] if span["picture"] == 0]
    assert regions.pop(whole_at) == [0, 0, 1, 1]
    assert regions == sorted(regions, key=lambda region: region[1::-1])
    assert regions[0][2] == pytest.approx(1 / 3)
    assert sum((right - left) * (bottom - top) for left, top, right, bottom in regions) == pytest.approx(1)


@pytest.mark.parametrize(
    ("taps", "expected"),
    [
        ("inputs", {"ids", "positions", "pooled", "deepstack.0", "deepstack.1", "deepstack.2"}),
        ("layer.[01].out,argmax", {"layer.0.out", "layer.1.out", "argmax"}),
    ],
)
def test_taps_selects(tmp_path, taps, expected):
    reference(MODELS / "qwen3_vl", "--taps", taps, "--floor", "none", "--dump", tmp_path)
    assert Dump(tmp_path).taps == expected


@pytest.mark.parametrize("family", ["minicpmv4_7", "minicpmv2_6"])
def test_widening_a_layer_at_a_time_changes_no_bit(tmp_path, family):
    def store_some_in_f32(weights):  # as the published Qwen3.5 does
        weights |= {name: weight.float() * 1.001 for name, weight in weights.items() if "input_layernorm" in name}

    model = edited_checkpoint(family, tmp_path / "model", tensors=store_some_in_f32)
    reference(model, "--decode", 2, "--dump", tmp_path / "whole")
    told = reference(model, "--decode", 2, "--weight-budget", 1, "--dump", tmp_path / "by-layer").stderr
    assert "widened one at a time" in told
    for file in (tmp_path / "whole").glob("*.f32"):
        assert (tmp_path / "by-layer" / file.name).read_bytes() == file.read_bytes(), file.name
    assert Dump(tmp_path / "by-layer").manifest["floors"] == Dump(tmp_path / "whole").manifest["floors"]


def test_logits_in_blocks_of_rows(tmp_path, monkeypatch):
    reference(MODELS / "llama", "--taps", "all", "--dump", tmp_path / "whole")
    monkeypatch.setattr("layerbisect.reference.forward._LOGITS_PER_BLOCK", 5000)
    reference(MODELS / "llama", "--taps", "all", "--dump", tmp_path / "blocks")
    assert_match(tmp_path / "whole", tmp_path / "blocks")


@pytest.mark.parametrize("family", ["qwen3_vl", "minicpmv4_5"])
def test_device_auto(tmp_path, monkeypatch, family):
    """Without a GPU this can only show that accelerate's placement leaves a model that runs."""
    reference(MODELS / family, "--floor", "none", "--dump", tmp_path / "cpu")
    monkeypatch.setattr("layerbisect.reference.session.device_map", lambda device: device)
    reference(MODELS / family, "--device", "auto", "--dump", tmp_path / "auto")
    assert_match(tmp_path / "cpu", tmp_path / "auto")


def test_a_model_that_accelerate_splits_gives_the_same_taps(tmp_path, monkeypatch):
    """The disk stands in for a second device: its layers run behind the same hooks, which move their inputs."""
    reference(MODELS / "llama", "--decode", 2, "--floor", "none", "--dump", tmp_path / "cpu")
    places = {f"model.layers.{layer}": "disk" if layer == 1 else "cpu" for layer in range(3)}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    monkeypatch.setattr("layerbisect.reference.session.device_map", lambda _: places)
    result = reference(MODELS / "llama", "--decode", 2, "--device", "auto", "--dump", tmp_path / "split")
    assert "offloaded" in result.stderr
    assert_match(tmp_path / "cpu", tmp_path / "split")


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="NOT TESTED: there is no GPU")
@pytest.mark.parametrize("family", VISION_FAMILIES)
@pytest.mark.parametrize("spread", [False, True])
def test_a_gpu_matches_the_cpu(tmp_path, family, spread):
    device = "auto" if spread else torch.accelerator.current_accelerator().type
    reference(MODELS / family, "--decode", 2, "--dump", tmp_path / "cpu")
    reference(MODELS / family, "--decode", 2, "--device", device, "--dump", tmp_path / "gpu")
    assert_match(tmp_path / "cpu", tmp_path / "gpu")


def test_the_command_runs_as_typed_from_any_folder(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = reference_process("--dump", "ref/", "--rows-argmax", "--decode", 2, cwd=tmp_path, env=offline)
    dump = Dump(tmp_path / "ref")
    rows, text = len(dump["ids"]), "".join(dump.manifest["tokens"][str(token)] for token in dump["decode.ids"])
    text = "".join(letter if letter.isprintable() or letter.isspace() else "\ufffd" for letter in text)
    assert result.stdout == (
        f"rows-argmax: {' '.join(map(str, dump['argmax']))}\n{text}\n"
        f"dumped {rows} ids, 3 x {rows} positions and {dump['pooled'].size} row values to ref/\n"
    )
    assert ["built-in" in line for line in result.stderr.splitlines()] == [True] * 3
    assert rows > 128
    assert len(dump.manifest["image_spans"]) > 1
    assert dump.manifest["model"] == "built-in"
    assert (dump.folder / dump.manifest["request"]["pictures"][0]).read_bytes() == DEFAULT_PICTURE.read_bytes()
