"""Capture mistakes are named as such, never as bugs of the model."""

import numpy as np
import pytest
from bare import bf16_bits, broken_from, noisy, only, save, text_taps_from, verdict


@pytest.fixture
def stream(taps):
    """The residual stream of a healthy bf16 port."""
    return broken_from(taps, "embed", 0.003)


@pytest.fixture
def layers(taps):
    return text_taps_from(taps, "layer.0.out")[:-1]


def assert_mistake(report, words):
    assert (report["verdict"], report["tap"]) == ("inconclusive", None)
    assert words in report["capture"]


def test_layers_numbered_from_one_and_the_map_that_mends_it(judge, stream, layers):
    shifted = {f"layer.{number}.out": stream[tap] for number, tap in enumerate(layers, 1)}
    report = judge(shifted)
    assert_mistake(report, "numbered from 1")
    assert judge(shifted, "--map", report["next"].split("'")[1])["verdict"] == "noise"
    assert_mistake(judge(shifted | {"layer.0.out": stream["embed"]}), "numbered from 1")


def test_a_skipped_layer_is_a_bug(judge, stream, taps):
    report = judge(broken_from(taps, "layer.1.out", 0.5) | {"layer.1.out": stream["layer.0.out"]})
    assert (report["tap"], report["capture"]) == ("layer.1.out", None)


def test_layers_that_do_next_to_nothing_are_a_bug(judge, taps, layers):
    idle = {tap: noisy(taps["embed"], 0.02 * number) for number, tap in enumerate(layers, 1)}
    for port in idle, only(idle, "layer.0.out"):
        assert judge(port | only(taps, "embed"), "--precision", "f16")["tap"] == "layer.0.out"


def test_the_last_layer_after_the_final_norm(judge, stream, layers):
    stream[layers[-1]] = stream["final_norm"]
    assert_mistake(judge(stream), "after the final norm")
    assert_mistake(judge(only(stream, *layers)), "after the final norm")


def test_one_buffer_for_every_layer(judge, stream, layers):
    assert_mistake(judge(stream | dict.fromkeys(layers, stream[layers[-1]])), "same buffer")


def test_layers_that_add_nothing_are_a_bug_if_the_head_shows_it(judge, stream, layers):
    idle = stream | dict.fromkeys(layers, stream["embed"])
    assert_mistake(judge(idle), "same buffer")
    assert judge(idle | {"final_norm": noisy(stream["final_norm"], 1.0)})["tap"] == "layer.0.out"


def test_a_mistake_hides_neither_wrong_positions_nor_nan(judge, taps):
    mistaken = taps | {"vision.embed": taps["vision.embed"] * 3, "layer.1.out": taps["layer.1.out"] * 3}
    assert judge(mistaken | {"positions": taps["positions"] + 1})["tap"] == "positions"
    assert judge(mistaken | {"final_norm": taps["final_norm"] * np.nan})["tap"] == "final_norm"


def test_a_transposed_tap(judge, ref, ours, stream):
    assert_mistake(judge(stream | {"layer.1.out": stream["layer.1.out"].T}), "Transposed")
    np.save(ours / "layer.1.out.npy", stream["layer.1.out"].T)
    (ours / "layer.1.out.f32").unlink()
    assert_mistake(verdict(ref, ours), "Transposed")


@pytest.mark.parametrize(
    ("tap", "real", "named"),
    [
        ("layer.1.out", "f16", "f32"),
        ("layer.1.out", "f32", "f16"),
        ("layer.1.out", "bf16", "f16"),
        ("layer.1.out", "f16", "bf16"),
        ("layer.1.out", "f64", "f32"),
        ("ids", "i64", "i32"),
        ("ids", "f32", "i32"),
        ("positions", "i64", "i32"),
    ],
)
def test_a_wrong_type_suffix(ref, ours, stream, tap, real, named):
    values = stream.pop(tap)
    stored = bf16_bits(values) if real == "bf16" else values.astype(f"{real[0]}{int(real[1:]) // 8}")
    stored.tofile(save(ours, stream) / f"{tap}.{named}")
    assert_mistake(verdict(ref, ours), f"are {real}, but are named {named}")


def test_a_gross_tap_between_good_ones(judge, stream, taps):
    assert_mistake(judge(stream | {"layer.1.out": taps["layer.1.mlp"]}), "layer.1.out")
    assert_mistake(judge(stream | {"layer.1.attn": taps["layer.1.attn"] + taps["layer.0.out"]}), "layer.1.attn")


def test_a_layer_taken_after_the_deepstack_add(judge, stream, taps, image_rows):
    stream["layer.0.out"][image_rows] += taps["deepstack.0"]
    report = judge(stream)
    assert_mistake(report, "layer.0.out")
    assert "deepstack" in report["next"]


def test_pixels_in_another_layout(judge, stream, taps):
    channels_last = taps["pixels"].reshape(len(taps["pixels"]), 3, -1).transpose(0, 2, 1)
    assert_mistake(judge(stream | {"pixels": channels_last, "pooled": noisy(taps["pooled"], 0.003)}), "pixels")


def test_a_bug_before_the_mistake_is_still_reported(judge, taps):
    port = broken_from(taps, "layer.0.out", 0.2)
    report = judge(port | {"layer.2.out": port["layer.2.out"].T})
    assert report["tap"] == "layer.0.out"
    assert "Transposed" in report["capture"]


@pytest.mark.parametrize("head", [(), ("argmax",), ("final_norm",)])
@pytest.mark.parametrize("half", ["branch", "residual"])
def test_a_fused_add_and_norm_tapped_before_the_add(judge, judge_text, taps, text_taps, half, head):
    for run, known in (judge, taps), (judge_text, text_taps):
        port = only(known, "ids", *head)
        for tap in text_taps_from(known, "layer.0.out")[:-1]:
            branch = known[tap.replace("out", "mlp")]
            port[tap] = noisy(branch if half == "branch" else known[tap] - branch, 0.003)
        assert_mistake(run(port), "fused add")


@pytest.mark.parametrize("bug", ["no residual", "no mlp", "half the mlp"])
def test_an_add_that_is_really_wrong_is_a_bug(text_ref, text_taps, ours, bug):
    import layerbisect
    import torch
    from support import MODELS
    from transformers import AutoModelForCausalLM

    model, added = AutoModelForCausalLM.from_pretrained(MODELS / "llama", dtype=torch.float32), []
    for layer in model.model.layers:
        scale = {"no residual": 1, "no mlp": 0, "half the mlp": 0.5}[bug]
        layer.mlp.register_forward_hook(lambda _, __, out, scale=scale: added.append(scale * out) or added[-1])
        if bug == "no residual":
            layer.register_forward_hook(lambda *_: added[-1])
    with layerbisect.capture(model, ours, taps="ids,layer.*.out"):
        model(torch.tensor(text_taps["ids"])[None].long())
    report = verdict(text_ref, ours)
    assert (report["tap"], report["capture"]) == ("layer.0.out", None)
