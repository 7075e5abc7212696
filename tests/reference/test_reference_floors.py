"""--floor, against transformers' real half precision and gguf's quantisers."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from layerbisect.reference.grids import E4M3, Q4, Q8
from support import MODELS, PHOTO, Dump, assert_match, edited_checkpoint, reference, row_errors

GGUF_TYPES = {"q8": gguf.GGMLQuantizationType.Q8_0, "q4": gguf.GGMLQuantizationType.Q4_0}


def through_gguf(values, precision):
    kind = GGUF_TYPES[precision]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values.detach().numpy(), kind), kind))


@pytest.mark.parametrize(("precision", "quantise"), [("q8", Q8.rounded), ("q4", Q4.rounded)])
def test_blocks_are_rounded_as_gguf_does(precision, quantise):
    values = torch.randn(200, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 3, 200)[:, None]
    values[0] = 0
    values[1] = (torch.arange(96) % 32 - 15.5).index_fill(0, torch.tensor([0, 32, 64]), 127)  # halves
    assert torch.equal(quantise(values), through_gguf(values, precision))


def test_e4m3_is_rounded_as_torch_does():
    values = torch.randn(50, 4096, generator=torch.Generator().manual_seed(0)) ** 5
    values[:, 0] = 448 * 2**12  # a power of two as the scale, so that both divide exactly
    assert torch.equal(E4M3.rounded(values), (values / 2**12).to(torch.float8_e4m3fn).float() * 2**12)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
@pytest.mark.parametrize("family", ["minicpmv4_7", "qwen3_vl"])
def test_half_floors_have_the_size_of_the_real_thing(tmp_path, family, precision, dtype):
    reference(
        MODELS / family, "--image", PHOTO, "--prompt", "Hi", "--taps", "all", "--floor", precision, "--dump", tmp_path
    )
    chat = [{"role": "user", "content": [{"type": "image", "path": str(PHOTO)}, {"type": "text", "text": "Hi"}]}]
    inputs = transformers.AutoProcessor.from_pretrained(MODELS / family).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        real = transformers.AutoModelForImageTextToText.from_pretrained(MODELS / family, dtype=dtype)(**inputs)
    dump = Dump(tmp_path)
    errors = row_errors(dump["logits"], real.logits[0].float())
    assert dump.manifest["floors"][precision]["logits"]["median"] == pytest.approx(np.median(errors), rel=0.25)


def test_a_quantised_floor_is_what_a_quantised_model_gives(tmp_path):
    reference(MODELS / "qwen2", "--taps", "all", "--floor", "q4", "--dump", tmp_path)
    dump = Dump(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS / "qwen2", dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.data = through_gguf(module.weight, "q4")
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args: through_gguf(args[0], "q8"))
    output = model(torch.from_numpy(dump["ids"])[None], output_hidden_states=True)
    logits = output.logits[0].detach().numpy()

    errors, choices = row_errors(dump["logits"], logits), logits.argmax(-1)
    regret = dump["logits"].max(-1) - dump["logits"][np.arange(len(choices)), choices]
    floors = dump.manifest["floors"]["q4"]
    spread = {"median": np.median(errors), "p90": np.quantile(errors, 0.9), "max": errors.max()}
    assert floors["logits"] == pytest.approx(spread, rel=1e-3)
    flips = {"agreement": np.mean(choices == dump["argmax"]), "max_regret": regret.max(), "mean_regret": regret.mean()}
    assert floors["argmax"] == pytest.approx(flips, rel=1e-3)
    best = (np.take_along_axis(logits, dump["topk.ids"], -1) - dump["topk.logits"]).std(-1, ddof=1)
    assert floors["topk.logits"]["median"] == pytest.approx(np.median(best), rel=1e-3)
    before, after = (output.hidden_states[n + 1][0].detach().numpy() - dump[f"layer.{n}.out"] for n in (0, 1))
    added = np.linalg.norm(after - before, axis=-1) / np.linalg.norm(dump["layer.1.out"], axis=-1)
    assert floors["layer.1.added"]["median"] == pytest.approx(np.median(added), rel=1e-3)


def test_floors_cover_every_tap_and_leave_the_taps_alone(tmp_path):
    reference("--decode", 3, "--floor", "none", "--dump", tmp_path / "plain")
    reference("--decode", 3, "--floor", "f16,bf16,q8,q4", "--dump", tmp_path / "floors")
    assert_match(tmp_path / "plain", tmp_path / "floors")
    assert Dump(tmp_path / "plain").manifest["floors"] == {}
    dump = Dump(tmp_path / "floors")
    floors = dump.manifest["floors"]
    beside = {key for key in floors["q4"] if key.endswith((".added", "topk.logits"))}
    assert set(floors["q4"]) - beside == {tap for tap in dump.taps if not tap.endswith(("ids", "positions", "pixels"))}
    for tap in ("final_norm", "decode.final_norm"):
        f16, bf16, eight, four = (floors[low][tap]["median"] for low in ("f16", "bf16", "q8", "q4"))
        assert 0 < 4 * f16 < bf16 < eight < four / 4
    assert floors["q4"]["vision.layer.1.out"] == floors["bf16"]["vision.layer.1.out"]
    assert floors["q4"]["pooled"]["median"] > 5 * floors["bf16"]["pooled"]["median"]  # the projector is quantised
    assert floors["q4+16-bit-projector"]["pooled"] == floors["bf16"]["pooled"]
    assert floors["bf16"]["embed"]["image"] == floors["bf16"]["pooled"]
    assert floors["bf16"]["embed"]["text"]["max"] == 0  # the table is stored in bf16


def test_a_model_that_overflows_f16_gets_floors_up_to_there(tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    model = edited_checkpoint("llama", tmp_path / "model", tensors=lambda weights: weights[name].mul_(3e6))
    assert "overflows by layer.1.out" in reference(model, "--floor", "f16", "--dump", tmp_path / "dump").stderr
    assert list(Dump(tmp_path / "dump").manifest["floors"]["f16"]) == ["embed", "layer.0.out"]
