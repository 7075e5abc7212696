"""Rows that are not the prompt's never pass for padding in silence, and are never blamed on the model."""

import numpy as np
import pytest
from bare import broken_from, noisy, only, refusal, save, taps_of, text_taps_from, verdict
from support import compare


@pytest.fixture
def good(text_taps):
    return broken_from(text_taps, "embed", 0.003) | only(text_taps, "argmax")


def joined(*runs):
    """As files that were opened with "ab"."""
    return {tap: np.concatenate([run[tap].ravel() for run in runs if tap in run]) for tap in runs[0]}


def without(taps, *names):
    return {tap: values for tap, values in taps.items() if tap not in names}


def assert_mistake(report, words):
    assert (report["verdict"], report["tap"]) == ("inconclusive", None)
    assert words in report["capture"]


@pytest.mark.parametrize("size", [0.003, 0.3, 3.0])
@pytest.mark.parametrize("left_out", [(), ("ids",), ("ids", "positions", "embed", "argmax", "layer.0.out")])
def test_a_second_run_in_the_same_files(judge_text, text_taps, good, size, left_out):
    broken = good | {tap: noisy(text_taps[tap], size, seed=1) for tap in text_taps_from(text_taps, "layer.1.out")}
    for runs in (good, broken), (broken, good), (good, good, broken):
        assert_mistake(judge_text(without(joined(*runs), *left_out)), "More than one run")
    assert_mistake(judge_text(without(joined(good, without(broken, "ids", "positions")), *left_out)), "one run")


def test_a_second_run_that_stopped_early_or_is_padded(judge_text, good):
    layers = without(good, "ids", "positions", "argmax")
    assert_mistake(judge_text(joined(good, {tap: rows[:16] for tap, rows in layers.items()})), "More than one run")
    padded = {tap: np.pad(rows, [(0, 9), (0, 0)]) for tap, rows in layers.items()}
    assert judge_text(padded)["verdict"] == "noise"
    assert_mistake(judge_text(joined(padded, padded)), "More than one run")


def test_a_second_run_fails_the_gate(text_ref, ours, good):
    save(ours, {"argmax": np.concatenate([good["argmax"], np.roll(good["argmax"], 1)])})
    assert "More than one run" in compare(text_ref, ours, "--min-agreement", 0.9, expect=1).stdout


@pytest.mark.parametrize("times", [1, 3])
def test_the_rows_of_a_pad_token_are_padding(judge_text, good, times):
    def padded(rows):
        return np.vstack([rows, noisy(np.tile(rows[5], (times * len(rows), 1)), 0.05)])

    assert judge_text(good | {tap: padded(v) for tap, v in good.items() if v.dtype.kind == "f"})["verdict"] == "noise"


@pytest.mark.parametrize("left_out", [(), ("ids",), ("ids", "positions")])
@pytest.mark.parametrize(("before", "after"), [(2, 0), (37, 0), (5, 11), ("as many", 0)])
def test_left_padding(judge_text, good, left_out, before, after):
    before = len(good["ids"]) if before == "as many" else before
    rows = (before, after)
    padded = {
        tap: np.pad(values, [rows, (0, 0)], "edge")
        if values.dtype.kind == "f"
        else np.pad(values.T, [rows] + [(0, 0)] * (values.ndim - 1)).T
        for tap, values in good.items()
    }
    assert_mistake(judge_text(without(padded, *left_out)), f"Left padding: the prompt starts after {before} rows")


def test_one_more_token_at_the_start_is_a_bug(judge_text, good):
    longer = {tap: np.concatenate([values[:1], values]) for tap, values in without(good, "positions").items()}
    assert judge_text(longer)["tap"] == "ids"


@pytest.mark.parametrize("batched", [("layer.0.out",), ("ids",), ("ids", "layer.0.out"), ("argmax",)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_batch_is_named_and_refused(text_ref, ours, good, batched, axis):
    save(ours, without(good, *batched))
    for tap in batched:
        second = good[tap] * np.nan if good[tap].dtype.kind == "f" else good[tap]
        np.save(ours / f"{tap}.npy", np.stack([good[tap], second], axis))
    message = refusal(text_ref, ours)
    assert f"{batched[0]}.npy: has shape" in message and "is a batch" in message


def test_chunks_of_one_prompt_are_no_batch(text_ref, ours, good):
    ours.mkdir()
    for tap in ("ids", "layer.0.out"):
        padded = np.pad(good[tap], [(0, -len(good[tap]) % 16 + 16)] + [(0, 0)] * (good[tap].ndim - 1))
        np.save(ours / f"{tap}.npy", padded.reshape(-1, 16, *padded.shape[1:]))
    assert verdict(text_ref, ours)["verdict"] == "noise"


@pytest.mark.parametrize("form", ["npy", "bare", "bare, last row"])
def test_logits_of_a_padded_vocabulary(ref, ours, form):
    taps = taps_of(ref, decode=True)
    for size, expected in [(0.003, "noise"), (0.5, "diverged")]:
        save(ours, only(taps, "ids", "decode.ids"))
        for tap in ("logits", "decode.logits"):
            padded = np.pad(noisy(taps[tap], size), [(0, 0), (0, 48)], constant_values=-np.inf)
            if form == "npy":
                np.save(ours / f"{tap}.npy", padded[None])
            else:
                (padded if form == "bare" else padded[-1]).tofile(ours / f"{tap}.f32")
        report = verdict(ref, ours)
        assert [tap["status"] for tap in report["taps"] if "logits" in tap["tap"]] == [expected] * 2
        assert "logits" in str(report["notices"]) and "taken for padding" in str(report["notices"])
