"""A pass rests on enough that was really compared, and says how large a bug could hide in it."""

import json

import numpy as np
import pytest
from bare import broken_from, noisy, only, place, save, tap_entry, taps_of, text_taps_from, verdict
from support import Dump, compare


def at_the_floor(ref, taps, precision, times=1.0):
    """The residual stream of a port whose typical row is as far off as the floor's, and errs one way throughout."""
    floors, names = Dump(ref).manifest["floors"][precision], text_taps_from(taps, "layer.0.out")
    return only(taps, "ids") | {tap: noisy(taps[tap], times * floors[tap]["median"]) for tap in names}


@pytest.mark.parametrize("precision", ["q8", "q4"])
@pytest.mark.parametrize("rows", [slice(-1, None), slice(16, 32)])
def test_no_precision_explains_a_row_of_zeros(judge_text, text_ref, text_taps, precision, rows):
    port = at_the_floor(text_ref, text_taps, precision)
    del port["final_norm"]
    port["layer.2.out"][rows] = 0
    report, zeros = judge_text(port, "--precision", precision), np.arange(len(port["ids"]))[rows].tolist()
    assert place(report)[:3] == ("diverged", "layer.2.out", zeros[0])
    assert tap_entry(report, "layer.2.out")["unwritten"] == zeros
    assert "never written" in tap_entry(report, "layer.2.out")["detail"]


def test_no_precision_explains_an_unrelated_row(judge_text, text_ref, text_taps):
    port = at_the_floor(text_ref, text_taps, "q4")
    assert judge_text(port, "--precision", "q4")["verdict"] == "noise"
    port["final_norm"][40] = np.random.default_rng(0).permutation(port["final_norm"][40])
    assert place(judge_text(port, "--precision", "q4"))[:3] == ("diverged", "final_norm", 40)


def test_decode_taps_that_were_never_written(judge, ref):
    taps = taps_of(ref, decode=True)
    taps |= {tap: 0 * rows for tap, rows in taps.items() if "decode" in tap and rows.dtype == np.float32}
    report = judge(taps, "--precision", "q4")
    assert (report["tap"], tap_entry(report, "decode.layer.1.out")["unwritten"]) == ("decode.embed", [0, 1, 2, 3])
    assert "every chunk and decode step" in report["next"]

    taps["decode.ids"] = taps["decode.ids"] + 1
    report = judge(taps, "--precision", "q4")
    assert report["verdict"] == "inconclusive"
    assert "its own argmax" in tap_entry(report, "decode.ids")["detail"] and "decode.ids" in report["next"]


@pytest.mark.parametrize("precision", ["bf16", "q8", "q4"])
def test_a_bug_shows_above_blind_below_and_hides_under_it(judge_text, text_ref, text_taps, precision):
    port = only(at_the_floor(text_ref, text_taps, precision), "ids", "layer.0.out", "layer.2.out")
    blind = judge_text(port, "--precision", precision)["blind_below"]

    def verdicts(size):
        ports = [port | {tap: noisy(port[tap], size, seed=1)} for tap in ("layer.0.out", "layer.2.out")]
        return {judge_text(each, "--precision", precision)["verdict"] for each in ports}

    assert verdicts(1.15 * blind) == {"diverged"}
    assert "noise" in verdicts(0.7 * blind)


def test_blind_below_is_shown_on_a_pass_alone(text_ref, text_taps, ours, tmp_path):
    save(ours, at_the_floor(text_ref, text_taps, "q4"))
    table = compare(text_ref, ours, "--precision", "q4", "--html", tmp_path / "page.html").stdout
    size = f"less than {verdict(text_ref, ours, '--precision', 'q4')['blind_below']:.0%}"
    assert size in table and size in (tmp_path / "page.html").read_text()
    assert verdict(text_ref, ours)["blind_below"] is None
    assert verdict(text_ref, text_ref)["blind_below"] == 1e-4


def test_token_ids_say_what_they_can_show(judge_text, text_ref, text_taps, ours):
    report = judge_text(only(text_taps, "ids", "argmax"))
    assert report["verdict"] == "match"
    assert "only a bug that changes a choice" in compare(text_ref, ours).stdout.splitlines()[0]
    for times, expected in (3, "diverged"), (0.3, "noise"):
        choices = noisy(text_taps["logits"], times * report["blind_below"]).argmax(-1)
        assert judge_text({"argmax": choices})["verdict"] in (expected, "match" if times < 1 else None)


def test_a_few_generated_tokens_are_no_pass(judge, ref):
    taps = taps_of(ref, decode=True)
    report = judge(only(taps, "ids", "decode.ids", "decode.argmax") | {"argmax": taps["argmax"][-1:]})
    assert (report["verdict"], report["blind_below"]) == ("inconclusive", None)
    assert "Only 5 next tokens" in tap_entry(report, "argmax")["detail"] and "topk" in report["next"]


def test_a_stated_precision_is_not_talked_up(text_ref, text_taps, ours):
    save(ours, broken_from(text_taps, "layer.0.out", 0.09))
    assert "--precision q4" in verdict(text_ref, ours)["next"]
    (ours / "manifest.json").write_text(json.dumps({"version": 1, "precision": "bf16"}))
    assert "--precision" not in verdict(text_ref, ours)["next"]


def test_a_dump_that_is_judged_against_itself_gets_a_notice(text_ref, text_taps, ours, tmp_path):
    (link := tmp_path / "link").symlink_to(text_ref)
    assert "and the reference" in verdict(text_ref, link)["notices"][0]
    save(ours, broken_from(text_taps, "layer.1.out", 0.05))
    assert "and the dump of --floor-from" in verdict(text_ref, ours, "--floor-from", ours)["notices"][0]


def test_wrong_choices_are_not_blamed_on_layers_that_are_a_little_noisy(judge_text, text_ref, text_taps):
    port = at_the_floor(text_ref, text_taps, "q4", times=1.3)
    assert judge_text(port, "--precision", "q4")["verdict"] == "noise"
    assert judge_text(port | {"argmax": 0 * text_taps["argmax"]}, "--precision", "q4")["tap"] == "argmax"


def test_a_layer_is_judged_by_what_it_adds(judge_text, text_ref, text_taps):
    floors = Dump(text_ref).manifest["floors"]["q8"]
    before, after = text_taps["layer.1.out"], text_taps["layer.2.out"]
    handed_on = noisy(before, floors["layer.1.out"]["median"]) - before

    def port(times):
        own = noisy(after, times * floors["layer.2.added"]["median"], seed=1)
        return {"layer.1.out": before + handed_on, "layer.2.out": own + handed_on}

    assert judge_text(port(1), "--precision", "q8")["verdict"] == "noise"
    assert judge_text(only(port(2.9), "layer.2.out"), "--precision", "q8")["verdict"] == "noise"
    assert judge_text(port(2.9), "--precision", "q8")["tap"] == "layer.2.out"


@pytest.mark.parametrize(("is_repeated", "expected"), [(True, "noise"), (False, "diverged")])
def test_rows_that_repeat_are_one_draw_of_noise(tmp_path, is_repeated, expected):
    rows = np.random.default_rng(0).standard_normal((120, 64)).astype(np.float32)
    ids = {"ids": np.full(120, 7) if is_repeated else np.arange(120), "pooled": rows[:0]}
    ref, healthy, ours = (
        save(tmp_path / str(size), ids | {"layer.0.out": noisy(rows, size)}) for size in (0, 0.005, 0.02)
    )
    assert verdict(ref, ours, "--floor-from", healthy)["verdict"] == expected


def test_a_projector_is_allowed_quantisation_only_if_the_port_shows_it(judge, ref, taps, image_rows):
    floors = Dump(ref).manifest["floors"]
    size = floors["q4"]["layer.0.out"]["image"]["median"]
    assert size > 1.6 * floors["q4+16-bit-projector"]["layer.0.out"]["image"]["median"]
    layer = {"layer.0.out": noisy(taps["layer.0.out"], 1.2 * size * np.isin(np.arange(len(taps["ids"])), image_rows))}
    for precision, expected in ("q4", None), ("bf16", "layer.0.out"):
        pooled = noisy(taps["pooled"], floors[precision]["pooled"]["median"])
        assert judge(only(taps, "ids") | layer | {"pooled": pooled}, "--precision", "q4")["tap"] == expected
