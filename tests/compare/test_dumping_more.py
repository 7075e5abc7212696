"""Dumping more never makes an answer worse."""

from random import Random

import numpy as np
import pytest
import torch
from bare import noisy, only, save, tap_entry, taps_of, verdict
from PIL import Image
from support import PHOTO, Dump, edited_checkpoint, reference
from test_floors import rounded_differently

SEEDS = range(6)
MATRICES = [
    "blocks.1.mlp.linear_fc2.weight",
    "visual.merger.linear_fc2.weight",
    "layers.0.self_attn.o_proj.weight",
    "layers.1.mlp.down_proj.weight",
    "layers.2.self_attn.v_proj.weight",
    "language_model.norm.weight",
]


def in_order(ref):
    """The prompt's taps as data flows."""
    names = [tap for tap in Dump(ref).manifest["shapes"] if not tap.startswith(("decode", "topk.logits"))]
    return ["ids", *(tap for tap in names if tap not in ("ids", "positions"))]


@pytest.mark.parametrize("seed", SEEDS)
def test_true_taps_never_turn_diverged_into_a_pass_or_move_the_place_away(ref, request_flags, tmp_path, ours, seed):
    """Each port has another decoder, its own rounding and one wrong weight, and shows ever more of its taps."""
    random = Random(seed)
    precision, size = ["bf16", "q8", "q4"][seed % 3], random.uniform(0.2, 0.8)

    def edit(weights):
        rounded_differently(precision)(weights)
        [name] = [name for name in weights if name.endswith(MATRICES[seed])]
        weights[name] = weights[name] * (1 + (2 if precision == "q4" else 1) * size * torch.randn(weights[name].shape))

    picture = np.asarray(Image.open(PHOTO)).astype(int)
    picture += np.random.default_rng(seed).integers(-1, 2, picture.shape)
    Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(decoded := tmp_path / "decoded.png")
    flags = [decoded if flag == PHOTO else flag for flag in request_flags]
    model = edited_checkpoint("qwen3_vl", tmp_path / "model", tensors=edit)
    reference(model, *flags, "--taps", "all", "--floor", "none", "--dump", tmp_path / "run")
    run, order = Dump(tmp_path / "run"), in_order(ref)
    truth = order.index(
        ["vision.layer.1.out", "pooled", "layer.0.attn", "layer.1.mlp", "layer.2.attn", "final_norm"][seed]
    )

    for _ in range(6):
        # Without its pixels, a port with another decoder is rightly wrong in the tower.
        shown, place = ["ids", "pixels"], None
        for tap in random.sample(order[2:], len(order) - 2):
            shown += [tap, "topk.logits"] if tap == "topk.ids" else [tap]
            report = verdict(ref, save(ours, {name: run[name] for name in shown}), "--precision", precision)
            if place is not None:
                assert report["verdict"] == "diverged", shown
                assert abs(order.index(report["tap"]) - truth) <= abs(order.index(place) - truth), shown
            place = report["tap"]
        assert place is not None


@pytest.mark.parametrize("size", [0.05, 0.3, 0.8])
@pytest.mark.parametrize("tap", ["pooled", "layer.1.out"])
def test_pixels_one_level_off_change_no_later_answer(judge, taps, image_rows, tap, size):
    text = [f"layer.{layer}.out" for layer in range(3)]
    port = only(taps, "ids") | {name: noisy(taps[name], 0.003) for name in ["vision.layer.2.out", "pooled", *text]}
    port["pooled"] = noisy(port["pooled"], size * (tap == "pooled"))
    for name in text[tap != "pooled" :]:
        port[name] = noisy(port[name], size * np.isin(np.arange(len(taps["ids"])), image_rows))
    pixels = taps["pixels"] + 2 / 255 * np.random.default_rng(0).integers(-1, 2, taps["pixels"].shape)
    without, beside = judge(port), judge(port | {"pixels": pixels.astype(np.float32)})
    assert without["tap"] == beside["tap"] == tap
    assert tap_entry(beside, "layer.2.out")["status"] == "diverged"
    assert tap_entry(beside, "layer.2.out")["floor"] < 0.03


def test_a_blocks_lone_row_counts_the_same_beside_the_layers_output(text_ref, ours):
    taps = taps_of(text_ref)
    for size, expected in (0.3, 1), (0.0, 0):
        block = noisy(taps["layer.1.mlp"], np.where(np.arange(len(taps["ids"])) == 50, 3 * size, 0.005))
        port = {"layer.1.mlp": block, "layer.1.out": taps["layer.1.out"] + block - taps["layer.1.mlp"]}
        for shown in only(port, "layer.1.mlp"), port:
            assert verdict(text_ref, save(ours, shown))["tap"] == ("layer.1.mlp" if expected else None)
