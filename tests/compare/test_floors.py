"""Rounding against bugs, on ports that transformers runs with other rounding than the floor run's."""

import json
import shutil

import numpy as np
import pytest
import torch
from bare import broken_from, noisy, only, place, save, tap_entry, taps_of, verdict
from PIL import Image
from support import PHOTO, Dump, edited_checkpoint, reference

LEVELS = {"q8": 127, "q4": 7}


def rounded_differently(precision):
    """Symmetric integers in groups of 64, which llama.cpp never uses, or weights that round to bf16 the other way."""

    def edit(weights):
        for name, weight in weights.items():
            if precision == "bf16":
                weights[name] = (weight.float() * (1 + 2**-9 * torch.randn_like(weight.float()))).bfloat16().float()
            elif "visual" not in name and weight.ndim == 2:
                groups = weight.float().reshape(-1, 64)
                scale = groups.abs().amax(-1, keepdim=True) / LEVELS[precision]
                weights[name] = ((groups / scale).round() * scale).reshape(weight.shape)

    torch.manual_seed(0)
    return edit


@pytest.fixture
def port(tmp_path, request_flags):
    def run(precision=None, config=None, flags=request_flags):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        tensors = precision and rounded_differently(precision)
        model = edited_checkpoint("qwen3_vl", tmp_path / "model", config=config, tensors=tensors)
        reference(model, *flags, "--floor", "none", "--dump", tmp_path / "run")
        return taps_of(tmp_path / "run", decode=True)

    return run


def other_theta(config):
    config["text_config"]["rope_parameters"]["rope_theta"] /= 100


@pytest.mark.parametrize("precision", ["bf16", "q8", "q4"])
def test_other_rounding_is_noise_and_a_bug_beside_it_is_not(judge, port, ref, tmp_path, precision):
    healthy, broken = port(precision), port(precision, other_theta)
    assert judge(healthy, "--precision", precision)["verdict"] == "noise"
    assert judge(only(healthy, "ids", "argmax"), "--precision", precision)["verdict"] == "noise"
    assert judge(healthy, "--precision", "f32")["verdict"] == "diverged"
    assert judge(broken, "--precision", precision)["tap"] == "layer.0.out"

    bare_ref = save(tmp_path / "bare", taps_of(ref))
    by_built_in = verdict(bare_ref, save(tmp_path / "healthy", healthy), "--precision", precision)
    assert by_built_in["verdict"] == "noise"
    assert any("built-in" in notice for notice in by_built_in["notices"])


@pytest.mark.parametrize("precision", ["bf16", "q8"])
def test_argmax_alone_shows_a_bug(judge, port, precision):
    report = judge(only(port(precision, other_theta), "ids", "argmax"), "--precision", precision)
    assert (report["verdict"], report["stage"], report["tap"]) == ("diverged", "layers", "argmax")


def test_quantisation_without_the_flag_diverges_with_a_hint(judge, port):
    report = judge(port("q4"))
    assert report["verdict"] == "diverged"
    assert "--precision q4" in report["next"]
    assert "--precision" not in judge(port(config=other_theta))["next"]


def test_the_manifest_gives_the_precision_and_the_flag_overrules_it(ref, ours, port):
    save(ours, port("q4"))
    (ours / "manifest.json").write_text(json.dumps({"version": 1, "precision": "q4"}))
    assert verdict(ref, ours)["verdict"] == "noise"
    assert verdict(ref, ours, "--precision", "bf16")["verdict"] == "diverged"


def test_a_tap_that_is_exact_in_the_floor_run_may_still_be_rounded(judge_text, text_ref, text_taps, tmp_path):
    exact = shutil.copytree(text_ref, tmp_path / "exact")
    manifest = Dump(exact).manifest
    manifest["floors"]["bf16"]["embed"] = {"median": 0, "p90": 0, "max": 0}
    (exact / "manifest.json").write_text(json.dumps(manifest))
    for size, expected in [(0.002, "noise"), (0.02, "diverged")]:
        ours = save(tmp_path / "ours", broken_from(text_taps, "embed", size))
        assert tap_entry(verdict(exact, ours), "embed")["status"] == expected


def test_flips_are_judged_by_their_margins_not_their_number(judge_text, text_ref, text_taps):
    dump = Dump(text_ref)
    by_margin = np.argsort(dump["topk.logits"][:, 0] - dump["topk.logits"][:, 1])

    def flipped(rows):
        argmax = text_taps["argmax"].copy()
        argmax[rows] = dump["topk.ids"][rows, 1]
        return judge_text({"argmax": argmax})

    near_ties, clear = flipped(by_margin[:6]), flipped(by_margin[-1:])
    assert near_ties["verdict"] == "noise"
    assert near_ties["argmax"]["agreement"] == pytest.approx(1 - 6 / len(by_margin))
    assert place(clear) == ("diverged", "argmax", by_margin[-1], "isolated-rows")


@pytest.mark.parametrize(("rows", "expected"), [([40], "noise"), (range(40, 56), "diverged")])
def test_one_row_may_be_several_times_the_floors_worst(judge_text, text_ref, text_taps, rows, expected):
    """As a healthy 8-bit SmolVLM's is, in the layer that gives some tokens huge activations."""
    floor = Dump(text_ref).manifest["floors"]["q8"]["layer.1.out"]
    sizes = np.full(len(text_taps["ids"]), floor["median"])
    sizes[list(rows)] = 6 * floor["max"]
    taps = only(text_taps, "ids") | {"layer.1.out": noisy(text_taps["layer.1.out"], sizes)}
    assert judge_text(taps, "--precision", "q8")["verdict"] == expected


def test_agreement_is_flat_or_falls(judge_text, text_taps):
    argmax, rows = text_taps["argmax"], np.arange(len(text_taps["ids"]))
    flat, falling = (judge_text({"argmax": argmax + wrong}) for wrong in (rows % 2, rows >= 60))
    assert (flat["argmax"]["falls_from"], flat["pattern"]) == (None, "uniform")
    assert (falling["argmax"]["falls_from"], falling["pattern"]) == (60, "from-row")
    assert (falling["argmax"]["along"][0], falling["argmax"]["along"][-1]) == (1, 0)


def test_a_few_flips_without_margins_are_inconclusive(tmp_path, text_taps):
    expected, argmax = save(tmp_path / "ref", only(text_taps, "ids", "argmax")), text_taps["argmax"]
    for share, result in [(0.05, "inconclusive"), (0.6, "diverged")]:
        ours = save(tmp_path / "ours", {"argmax": argmax + (np.arange(len(argmax)) % 20 < 20 * share)})
        assert verdict(expected, ours)["verdict"] == result


@pytest.fixture
def other_decoder(tmp_path, request_flags):
    """The request's flags, with one byte in ten of the picture off by a grey level or two."""
    picture = np.asarray(Image.open(PHOTO)).astype(int)
    picture += np.random.default_rng(0).choice([0, 1, -1, 2], picture.shape, p=[0.9, 0.045, 0.045, 0.01])
    Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(tmp_path / "decoded.png")
    return [tmp_path / "decoded.png" if flag == PHOTO else flag for flag in request_flags]


def test_two_grey_levels_are_not_a_bug_and_hide_none(judge, port, other_decoder):
    report = judge(port(flags=other_decoder), "--precision", "f32")
    assert report["verdict"] == "noise"
    assert any("decoder or resize rounding" in notice for notice in report["notices"])
    assert "--inputs-from" in report["next"]
    assert judge(port(config=other_theta, flags=other_decoder), "--precision", "f32")["tap"] == "layer.0.out"


def test_three_grey_levels_are_a_bug(judge, taps):
    taps["pixels"][5, 5] += 3 * 2 / 255
    assert judge(only(taps, "pixels", "final_norm"))["tap"] == "pixels"


def test_a_tower_that_amplifies_pixel_rounding_is_inconclusive(judge, taps):
    taps["pixels"][::3, ::7] += 2 / 255
    report = judge(only(taps, "pixels", "final_norm") | {"pooled": noisy(taps["pooled"], 0.16)}, "--precision", "f16")
    assert (report["verdict"], report["capture"]) == ("inconclusive", None)
    assert "--inputs-from" in report["next"]
