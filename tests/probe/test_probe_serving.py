"""--tower-mask, --repeat, --prefix-cache, --expect and --json."""

import json
import re

import numpy as np
import pytest
from support import MODELS, PHOTO, PORTRAIT, Dump, assert_match, compare, probe, reference, row_errors, write_json
from support.parity import assert_parity

from fixtures.make.checkpoint import build, tiny_sizes
from fixtures.make.sizes import published_preprocessing

CACHED = ["--repeat", 3, "--prefix-cache", "--decode", 4]


@pytest.fixture(scope="module")
def padding_model(tmp_path_factory):
    """A tiny MiniCPM-V 4.0 that slices as the published one does."""
    return build("minicpmv4_0", tmp_path_factory.mktemp("model"), published_preprocessing(tiny_sizes("minicpmv4_0")))


@pytest.mark.parametrize(
    ("pictures", "is_padded"),
    [
        (["--solid", "200,30,90", "--size", "560x315"], False),
        (["--solid", "200,30,90", "--size", "1024x800"], True),
        (["--image", PHOTO, "--image", PORTRAIT, "--no-slices"], True),
    ],
    ids=["560x315", "1024x800", "two-pictures"],
)
def test_auto_matches_always_and_never_is_caught(tmp_path, padding_model, pictures, is_padded):
    reference(padding_model, *pictures, "--floor", "none", "--dump", tmp_path / "ref")
    for mask, is_masked in {"auto": is_padded, "always": True, "never": False}.items():
        run = probe(padding_model, *pictures, "--tower-mask", mask, "--json", "--dump", tmp_path / mask)
        path = "mask built, masked attention" if is_masked else "no mask, unmasked attention"
        assert path in run.stderr and path in run.json["attention"]
    assert_match(tmp_path / "ref", tmp_path / "auto")
    assert_match(tmp_path / "always", tmp_path / "auto")
    report = compare(tmp_path / "ref", tmp_path / "never", "--json", expect=int(is_padded)).json
    assert (report["verdict"], report["tap"]) == (("diverged", "vision.layer.0.out") if is_padded else ("match", None))


def test_without_a_mask_both_programs_attend_to_the_same_padding(tmp_path):
    assert_parity(tmp_path, MODELS / "minicpmv2_6", "--image", PHOTO, "--tower-mask", "never")


def test_a_tower_that_never_pads_says_so():
    assert "--tower-mask has no effect" in probe("--tower-mask", "never").stderr


def test_repeat_as_json():
    run = probe("--repeat", 3, "--decode", 4, "--dtype", "bf16", "--json").json
    assert run["text"] + "\n" == probe("--decode", 4, "--dtype", "bf16").stdout
    assert (run["identical"], run["device"], run["dtype"], run["cached_rows"]) == (True, "cpu", "bf16", [0, 0, 0])
    parts = np.array([run[f"{part}_ms"] for part in ("preprocess", "tower", "prefill")])
    assert parts.shape == (3, 3) and parts.min() > 0 and run["decode_tok_s"] > 0
    np.testing.assert_allclose(parts.sum(axis=0), run["ttft_ms"], atol=0.01)
    assert "commit" in run


def test_repeat_for_people():
    *_, first, second, verdict = probe("--none", "--repeat", 2, "--prefix-cache", "--decode", 2).stdout.splitlines()
    times = r"first token in N ms \(preprocess N, tower N, prefill N\), decode N tokens/s".replace("N", r"[0-9.]+")
    assert re.fullmatch(f"request 1: {times}", first)
    assert re.fullmatch(f"request 2: {times}, [0-9]+ rows from the cache", second)
    assert verdict == "all 2 results are identical"


@pytest.mark.parametrize(
    ("family", "flags"),
    [("minicpmv4_7", ["--chunk", 0]), ("qwen3_vl", ["--chunk", 7]), ("qwen3_5_text", ["--raw", "--prompt", "A"])],
)
def test_a_cached_prefix_changes_nothing(tmp_path, family, flags):
    common = [MODELS / family, *flags, "--taps", "all", "--rows-argmax", "--json"]
    plain = probe(*common, "--decode", 4, "--dump", tmp_path / "plain").json
    cached = probe(*common, *CACHED, "--dump", tmp_path / "cached").json
    assert cached["identical"] and cached["cached_rows"] == [0, *[plain["rows"] - 1] * 2]
    assert cached["tower_ms"][1:] == [0, 0]
    assert (cached["text"], cached["rows_argmax"]) == (plain["text"], plain["rows_argmax"])
    assert_match(tmp_path / "plain", tmp_path / "cached")


def test_the_cache_is_keyed_on_the_pictures_and_the_settings(tmp_path):
    red, blue = ["--solid", "255,0,0"], ["--solid", "0,0,255"]
    flags = [red, red, blue, blue, [*blue, "--dtype", "q4"]]
    suite = write_json(tmp_path / "suite.json", {"cases": [{"name": str(n), "args": a} for n, a in enumerate(flags)]})
    runs = list(map(json.loads, probe("--suite", suite, "--prefix-cache", "--json").stdout.splitlines()))
    assert [run["cached_rows"][0] > 0 for run in runs] == [False, True, False, True, False]


def test_a_cache_without_the_recurrent_state_is_not_repeatable(tmp_path):
    fault = ["--fault", "prefix-cache-state-missing@2"]
    run = probe(*CACHED, *fault, "--json", "--dump", tmp_path / "served", expect=1).json
    assert (run["identical"], run["first_difference"]) == (False, {"request": 2, "tap": "layer.2.attn"})

    probe("--decode", 4, "--dump", tmp_path / "healthy")
    errors = row_errors(Dump(tmp_path / "healthy")["layer.2.out"], Dump(tmp_path / "served")["layer.2.out"])
    assert errors[:-1].max() < 1e-4 < 1e-2 < errors[-1]
    probe("--decode", 4, "--fault", f"prefix-cache-state-missing={run['rows'] - 1}@2", "--dump", tmp_path / "alone")
    assert_match(tmp_path / "served", tmp_path / "alone")


def test_a_cache_that_ignores_the_picture_answers_for_another(tmp_path):
    probe("--solid", "0,255,255", "--decode", 4, "--dump", tmp_path / "cyan")
    probe("--solid", "255,0,0", *CACHED, "--fault", "prefix-cache-ignores-image", "--dump", tmp_path / "red")
    assert_match(tmp_path / "cyan", tmp_path / "red")


def test_expect():
    answer = probe("--decode", 6, "--json").json["text"]
    assert answer != answer.swapcase()
    assert probe("--decode", 6, "--expect", answer[1:].swapcase(), "--json").json["expected"]
    missed = probe("--decode", 6, "--expect", "zebra", expect=1)
    assert missed.stdout == answer + "\n" and 'does not contain "zebra"' in missed.stderr


@pytest.mark.real
def test_a_cached_request_on_real_weights(smolvlm):
    question = ["--solid", "255,0,0", "--no-slices", "--prompt", "What colour is this picture? One word."]
    run = probe(smolvlm, *question, *CACHED, "--expect", "red", "--json").json
    assert run["identical"]
    # The hit skips the tower and all rows but one, which leaves this bound a margin of ten times or more.
    assert run["ttft_ms"][1] < run["ttft_ms"][0] / 5
