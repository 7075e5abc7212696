"""Models that only transformers knows get the taps that can be found."""

import numpy as np
import pytest
import torch
import transformers
from support import PHOTO, Dump, reference, row_errors

from bench.coverage.trial import Port
from fixtures.make import families, tokenizer
from fixtures.make.checkpoint import write
from fixtures.make.sizes import Sizes
from fixtures.shrink import Architecture

SIZES = Sizes(layers=3, head_dim=16, tower_layers=2)


def qwen2_5_vl():
    words = families.qwen_vision_tokenizer()
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen2_5_VLConfig(
        text_config=families.text_config(SIZES, words, mrope_section=[2, 3, 3]),
        vision_config=tower | {"fullatt_block_indexes": [1]},
        **families.qwen_vision_ids(words),
    )
    pictures = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 50000})
    processor = transformers.Qwen2_5_VLProcessor(
        pictures, words, transformers.Qwen2VLVideoProcessor(), words.chat_template
    )
    return families.Native(transformers.Qwen2_5_VLForConditionalGeneration, config, processor)


def gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = tokenizer.chatml(list(named.values()), {"image": named["boi_token"]}, extra_special_tokens=named)
    text = families.text_config(SIZES, words) | {"sliding_window": 8, "sliding_window_pattern": 2}
    del text["rope_parameters"]
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=families.siglip_config(SIZES, 14, 112) | {"vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{name}_index": words.convert_tokens_to_ids(token) for name, token in named.items()},
    )
    pictures = transformers.Gemma3ImageProcessor(size={"height": 112, "width": 112})
    processor = transformers.Gemma3Processor(pictures, words, words.chat_template, image_seq_length=16)
    return families.Native(transformers.Gemma3ForConditionalGeneration, config, processor)


@pytest.mark.parametrize("blueprint", [qwen2_5_vl, gemma3])
def test_vision_models(tmp_path, blueprint):
    write(blueprint(), folder := tmp_path / "model", SIZES)
    flags = ["--taps", "all", "--decode", 3, "--floor", "bf16,q8"]
    reference(folder, "--image", PHOTO, "--prompt", "Describe the picture.", *flags, "--dump", tmp_path / "ref")
    dump = Dump(tmp_path / "ref")

    parts = [{"type": "image", "path": str(PHOTO)}, {"type": "text", "text": "Describe the picture."}]
    inputs = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        output = model(**inputs, output_hidden_states=True)
    for tap, expected in zip(["embed", "layer.0.out", "layer.1.out", "final_norm"], output.hidden_states, strict=True):
        assert row_errors(expected[0], dump[tap]).max() < 1e-5, tap
    steps = model.generate(
        **inputs, max_new_tokens=4, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    assert row_errors(torch.cat(steps.logits[1:]), dump["decode.logits"]).max() < 1e-5
    np.testing.assert_array_equal(dump["embed"] + dump["layer.0.attn"] + dump["layer.0.mlp"], dump["layer.0.out"])
    assert {"pixels", "vision.embed", "vision.layer.1.out"} <= dump.taps
    assert len(dump["pooled"]) == (inputs["input_ids"] == model.config.image_token_id).sum() > 0
    assert (dump["positions"][0] != dump["positions"][1]).any() == (blueprint is qwen2_5_vl)
    assert 0 < dump.manifest["floors"]["bf16"]["layer.2.out"]["median"] < 0.05

    reference(folder, "--inputs-from", dump.folder, *flags, "--dump", tmp_path / "again")
    assert row_errors(dump["decode.logits"], Dump(tmp_path / "again")["decode.logits"]).max() < 1e-5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 0.1, "intermediate_size": 64, "num_key_value_heads": 2}),
        ("gpt2", {}),
        ("mixtral", {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4}),
    ],
)
def test_text_models_give_their_own_logits(tmp_path, model_type, settings):
    words = tokenizer.chatml([], {})
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(words)}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for part in (model, words):
        part.save_pretrained(tmp_path / "model")
    reference(tmp_path / "model", "--taps", "all", "--decode", 2, "--floor", "bf16,q8", "--dump", tmp_path / "ref")
    dump = Dump(tmp_path / "ref")
    expected = model(torch.tensor([[*dump["ids"], *dump["decode.ids"]]])).logits[0].detach()
    assert row_errors(expected, np.vstack([dump["logits"], dump["decode.logits"]])).max() < 1e-5
    assert {"layer.1.attn", "layer.1.mlp", "layer.1.out"} <= dump.taps
    assert dump.manifest["floors"]["q8"]["layer.1.mlp"]["median"] > 0


def test_a_model_that_takes_its_positions_from_the_mask_decodes_as_generate_does(tmp_path):
    port = Port(Architecture("qwen2_5_omni_thinker"), tmp_path)
    port.make_reference("--decode", "2", "--taps", "all", "--floor", "none")
    inputs = {name: value.float() if value.is_floating_point() else value for name, value in port.inputs.items()}
    model = type(port.model).from_pretrained(port.checkpoint, dtype=torch.float32)
    steps = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    # The port's pixels were rounded to bf16.
    assert row_errors(torch.cat(steps.logits[1:]), Dump(port.reference)["decode.logits"]).max() < 0.01
