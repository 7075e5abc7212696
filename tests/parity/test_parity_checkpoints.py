"""probe reads any checkpoint that transformers saves, and names what is wrong with a damaged one."""

import json

import pytest
import torch
import transformers
from support import MODELS, edited_checkpoint, probe, write_json
from support.parity import assert_parity

from fixtures.make.checkpoint import build

LONGROPE = {"rope_type": "longrope", "short_factor": [1 + n / 8 for n in range(16)], "long_factor": [*range(2, 18)]}


def test_sharded_by_transformers(tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODELS / "minicpmv4_6", dtype=torch.float32)
    model.save_pretrained(tmp_path / "model", max_shard_size="400KB")
    transformers.AutoProcessor.from_pretrained(MODELS / "minicpmv4_6").save_pretrained(tmp_path / "model")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    assert_parity(tmp_path, tmp_path / "model")


def test_the_files_of_transformers_4(tmp_path):
    def old_rope_keys(config):
        rope = config["text_config"].pop("rope_parameters")
        config["text_config"] |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}

    model = edited_checkpoint("qwen3_vl", tmp_path / "model", config=old_rope_keys)
    processor = json.loads((model / "processor_config.json").read_text())
    write_json(model / "preprocessor_config.json", processor["image_processor"])
    write_json(model / "video_preprocessor_config.json", processor["video_processor"])
    write_json(model / "chat_template.json", {"chat_template": (model / "chat_template.jinja").read_text()})
    (model / "processor_config.json").unlink()
    (model / "chat_template.jinja").unlink()
    assert_parity(tmp_path, model)


def test_missing_keys_take_the_class_defaults(tmp_path):
    def leave_out(config):
        for key in ("downsample_mode", "merge_kernel_size", "merger_times"):
            del config[key]
        for key in ("layer_types", "rms_norm_eps", "hidden_act", "linear_conv_kernel_dim"):
            del config["text_config"][key]
        for key in ("hidden_act", "layer_norm_eps", "window_kernel_size", "insert_layer_id"):
            del config["vision_config"][key]

    assert_parity(tmp_path, edited_checkpoint("minicpmv4_7", tmp_path / "model", config=leave_out))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
        LONGROPE | {"original_max_position_embeddings": 8192},
        LONGROPE | {"original_max_position_embeddings": 16},  # the prompt is longer, and takes the long factors
    ],
    ids=["linear", "llama3", "yarn", "longrope-short", "longrope-long"],
)
def test_rope_scaling(tmp_path, scaling):
    model = edited_checkpoint(
        "llama", tmp_path / "model", config=lambda config: config["rope_parameters"].update(scaling)
    )
    assert_parity(tmp_path, model, "--decode", 2)


def test_longrope_changes_its_factors_while_decoding(tmp_path):
    scaling = LONGROPE | {"original_max_position_embeddings": 16}
    model = edited_checkpoint(
        "llama", tmp_path / "model", config=lambda config: config["rope_parameters"].update(scaling)
    )
    assert_parity(tmp_path, model, "--raw", "--prompt", "A", "--decode", 20)


def test_a_text_model_nested_under_another_name_keeps_its_qk_norm(tmp_path):
    def add_norms(weights):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in weights if name.endswith(("q_proj.weight", "k_proj.weight")) and "text" in name]:
            weights[name.replace("_proj", "_norm")] = 0.5 + torch.rand(32, generator=generator)

    def rename(config):
        config["text_config"]["model_type"] = "qwen3"

    assert_parity(tmp_path, edited_checkpoint("idefics3", tmp_path / "model", config=rename, tensors=add_norms))


@pytest.mark.parametrize("key", ["sliding_window", "attention_chunk_size"])
def test_a_window_that_only_the_cache_of_transformers_obeys(tmp_path, key):
    keys = {key: 16, "use_sliding_window": True, "max_window_layers": 0}
    model = edited_checkpoint("llama", tmp_path / "model", config=lambda config: config.update(keys))
    assert_parity(tmp_path, model)
    assert_parity(tmp_path, model, "--raw", "--prompt", "A", "--decode", 15)
    assert f"cannot use `{key}`" in probe(model, "--raw", "--prompt", "A", "--decode", 16, expect=2).stderr


def test_attention_that_is_not_causal_is_refused(tmp_path):
    model = edited_checkpoint("llama", tmp_path / "model", config=lambda config: config.update(is_causal=False))
    assert "cannot use `is_causal`" in probe(model, expect=2).stderr


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize("family", ["llama", "minicpmv4_0", "idefics3"])
def test_both_take_the_same_of_two_chat_templates(tmp_path, family, file):
    model = edited_checkpoint(family, tmp_path / "model")
    settings = json.loads((model / file).read_text()) if (model / file).exists() else {}
    write_json(model / file, settings | {"chat_template": "Another template."})
    assert_parity(tmp_path, model, "--none", "--taps", "ids")


def test_the_draft_head_is_ignored(tmp_path):
    extra = {"mtp.norm.weight": torch.ones(64)}
    assert_parity(
        tmp_path, edited_checkpoint("qwen3_5", tmp_path / "model", tensors=lambda weights: weights.update(extra))
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.language_model.layers.3.self_attn.k_norm.weight", None),
        ("model.vision_tower.vit_merger.linear_1.bias", None),
        ("lm_head.weight", None),
        ("model.language_model.layers.0.linear_attn.out_proj.weight", torch.zeros(3, 5)),
        ("model.language_model.layers.0.extra_norm.weight", torch.ones(64)),
    ],
)
def test_a_missing_misshapen_or_unused_tensor_is_named(tmp_path, name, value):
    def edit(weights):
        weights.pop(name) if value is None else weights.update({name: value})

    assert name in probe(edited_checkpoint("minicpmv4_7", tmp_path / "model", tensors=edit), expect=2).stderr


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(build("llama", tmp_path, shard_bytes=100_000).glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in probe(tmp_path, expect=2).stderr


def test_an_unknown_architecture_lists_the_supported_ones(tmp_path):
    model = edited_checkpoint("llama", tmp_path / "model", config=lambda config: config.update(model_type="new"))
    error = probe(model, expect=2).stderr
    assert all(name in error for name in ("new", "idefics3", "minicpmv4_7", "qwen3_vl"))


@pytest.mark.parametrize("count", ["-3", "x", "9" * 30])
def test_a_bad_chunk_size(count):
    assert "--chunk wants a row count (0: one call)" in probe("--chunk", count, expect=2).stderr
