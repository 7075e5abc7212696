"""The verdict, its place and its row pattern."""

import shutil

import numpy as np
import pytest
from bare import broken_from, noisy, only, place, refusal, save, tap_entry, taps_of, text_taps_from, verdict
from support import Dump, row_errors


def test_a_copy_matches(ref):
    report = verdict(ref, ref)
    assert place(report) == ("match", None, None, None)
    assert (report["precision"], report["unchecked"], report["capture"]) == ("f32", [], None)
    assert {entry["tap"] for entry in report["taps"]} == Dump(ref).taps
    assert "cause" not in report


@pytest.mark.parametrize(("size", "expected"), [(2e-5, "match"), (9e-5, "match"), (2e-4, "diverged")])
def test_f32_rounding_ends_at_1e_4(judge, taps, size, expected):
    assert judge(broken_from(taps, "layer.1.out", size), "--precision", "f32")["verdict"] == expected


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_row_errors_are_numpys(judge, taps, dtype):
    sizes = np.random.default_rng(1).lognormal(-3, 1, len(taps["ids"]))
    wrong = noisy(taps["layer.1.out"], sizes).astype(dtype)
    entry = tap_entry(judge({"layer.1.out": wrong}), "layer.1.out")
    errors = row_errors(taps["layer.1.out"], wrong)
    assert [entry["median"], entry["max"]] == pytest.approx([np.median(errors), errors.max()], rel=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_one_huge_row_hides_nothing(tmp_path, scale):
    rows = np.random.default_rng(0).standard_normal((40, 100)) * scale
    rows[0, 7] *= 1e6
    wrong = noisy(rows, np.r_[0, np.full(39, 0.2)])
    ids = np.arange(40, dtype=np.int32)
    expected = save(tmp_path / "ref", {"ids": ids, "layer.0.out": rows.astype(np.float32)})
    report = verdict(expected, save(tmp_path / "ours", {"layer.0.out": wrong}))
    assert place(report) == ("diverged", "layer.0.out", 1, "uniform")
    assert tap_entry(report, "layer.0.out")["median"] == pytest.approx(0.2, rel=1e-4)


def test_the_first_wrong_tap_is_named(judge, taps):
    report = judge(broken_from(taps, "layer.2.out", 0.3))
    assert (report["stage"], report["tap"], report["layer"], report["precision"]) == (
        "layers",
        "layer.2.out",
        2,
        "bf16",
    )
    assert {"pixels", "layer.2.attn", "decode.ids"} <= set(report["unchecked"])
    assert "layer.2.attn" in report["next"]


def test_a_small_error_is_followed_back_to_its_start(judge_text, text_ref, text_taps):
    floors = Dump(text_ref).manifest["floors"]["bf16"]
    times = {"layer.0.out": 1, "layer.1.out": 2, "layer.2.out": 4}
    port = {tap: noisy(text_taps[tap], factor * floors[tap]["median"]) for tap, factor in times.items()}
    assert judge_text(port)["tap"] == "layer.1.out"
    assert judge_text(only(port, "layer.0.out", "layer.1.out"))["verdict"] == "noise"


def test_a_steadily_noisy_port_is_blamed_where_it_jumps(judge_text, text_ref, text_taps):
    floors = Dump(text_ref).manifest["floors"]["bf16"]
    times = {"layer.0.out": 2, "layer.1.out": 2, "layer.2.out": 30}
    port = {tap: noisy(text_taps[tap], factor * floors[tap]["median"]) for tap, factor in times.items()}
    assert judge_text(port)["tap"] == "layer.2.out"


def test_an_f32_port_of_unknown_precision_is_placed_where_it_stops_being_exact(judge_text, text_taps):
    port = broken_from(text_taps, "layer.1.out", 0.001)
    assert "--precision f32" in judge_text(port)["next"]
    port |= {tap: noisy(port[tap], 0.3) for tap in text_taps_from(port, "layer.2.out")}
    assert judge_text(port)["tap"] == "layer.1.out"


PATTERNS = {
    "uniform": (1, lambda row: 0.5 * (row > 0)),
    "grows-with-position": (None, lambda row: 0.004 * row),
    "from-row": (37, lambda row: 0.5 * (row >= 37)),
    "chunk-boundary": (32, lambda row: 0.6 * (row >= 32) * (row % 32 < 3)),
    "isolated-rows": (41, lambda row: 0.8 * np.isin(row, [41, 70])),
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_row_patterns(judge_text, text_ref, text_taps, pattern, precision):
    first_row, size = PATTERNS[pattern]
    rows = np.arange(len(text_taps["ids"]))
    floor = Dump(text_ref).manifest["floors"]["bf16"]["layer.1.out"]["median"] if precision == "bf16" else 1e-6
    rounding = floor * np.random.default_rng(2).lognormal(0, 0.3, len(rows))
    report = judge_text(broken_from(text_taps, "layer.1.out", size(rows) + rounding), "--precision", precision)
    assert (report["tap"], report["pattern"]) == ("layer.1.out", pattern)
    assert first_row in (None, report["first_row"])


def test_patterns_around_a_picture(judge, taps, image_rows):
    rows = np.arange(len(taps["ids"]))
    in_picture = judge(broken_from(taps, "layer.0.out", 0.5 * np.isin(rows, image_rows)))
    assert place(in_picture) == ("diverged", "layer.0.out", image_rows[0], "image-rows")
    after = judge(broken_from(taps, "layer.0.out", 0.5 * (rows > image_rows[-1])))
    assert place(after) == ("diverged", "layer.0.out", image_rows[-1] + 1, "after-image")


def test_the_finding_speaks_of_the_rows_that_failed(judge, taps, image_rows):
    rows = np.arange(len(taps["ids"]))
    for words, size in [
        ("The median text row is off by 30%", 0.3 * ~np.isin(rows, image_rows)),
        (f"In 1 of {len(image_rows)} image rows", 0.9 * (rows == image_rows[3])),
    ]:
        assert tap_entry(judge(broken_from(taps, "embed", size)), "embed")["detail"].startswith(words)


def test_image_rows_are_found_without_a_manifest(tmp_path, taps, image_rows):
    port = broken_from(taps, "layer.0.out", 0.5 * np.isin(np.arange(len(taps["ids"])), image_rows))
    assert verdict(save(tmp_path / "ref", taps), save(tmp_path / "ours", port))["pattern"] == "image-rows"


def test_other_ids_are_shown_as_text(judge, ref, taps):
    ids = np.insert(taps["ids"], 1, taps["ids"][0])
    report = judge({"ids": ids, "layer.0.out": np.insert(taps["layer.0.out"], 1, 1, axis=0)})
    assert (report["stage"], report["tap"], report["layer"], report["first_row"]) == ("inputs", "ids", None, 1)
    start = Dump(ref).manifest["tokens"][str(ids[0])]
    _, after, expected, found = tap_entry(report, "ids")["detail"].splitlines()
    assert (after, found.split()[1]) == (f'after:     "{start}"', f'"{start}"')
    assert expected.split()[1:3] == found.split()[2:4]
    assert "layer.0.out" in report["unchecked"]


def test_positions_come_before_the_layers_and_name_the_plane(judge, taps, image_rows):
    report = judge(broken_from(taps, "layer.0.out", 0.5) | {"positions": taps["positions"][[0, 2, 1]]})
    assert place(report) == ("diverged", "positions", image_rows[1], "image-rows")
    assert report["stage"] == "positions"
    assert "h, w planes are wrong" in tap_entry(report, "positions")["detail"]


def test_positions_that_restart_are_a_chunk_boundary(judge_text, text_taps):
    report = judge_text({"positions": text_taps["positions"] % 64})
    assert place(report) == ("diverged", "positions", 64, "chunk-boundary")


def test_another_picture_size_is_a_finding(judge, taps):
    report = judge(only(taps, "ids", "final_norm") | {"pixels": taps["pixels"][:-4]})
    assert (report["verdict"], report["stage"], report["tap"]) == ("diverged", "inputs", "pixels")


def test_inputs_alone_are_never_a_pass(judge, taps):
    report = judge(only(taps, "ids", "positions", "pooled"))
    assert report["verdict"] == "inconclusive"
    assert "layer.N.out" in report["next"]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("tap", ["layer.1.out", "layer.99.out"])
def test_nan_in_the_port_always_diverges(judge, taps, value, tap):
    taps[tap] = taps["layer.1.out"].copy()
    taps[tap][17, 3] = value
    assert place(judge(taps, "--precision", "q4"))[:3] == ("diverged", tap, 17)


def test_nan_in_the_reference_is_an_error(tmp_path, ref, taps):
    shutil.copytree(ref, tmp_path / "ref")
    taps["layer.1.out"][17, 3] = np.nan
    taps["layer.1.out"].tofile(tmp_path / "ref" / "layer.1.out.f32")
    assert "layer.1.out.f32: the reference has NaN or Inf in row 17" in refusal(tmp_path / "ref", ref)


def test_a_decode_fault_comes_after_the_whole_prompt(judge, ref):
    taps = taps_of(ref, decode=True)
    for tap in [*text_taps_from(taps, "layer.0.out"), "logits"]:
        taps[f"decode.{tap}"] = noisy(taps[f"decode.{tap}"], 0.8)
    assert place(judge(taps)) == ("diverged", "decode.layer.0.out", 0, "decode-only")
    assert judge(taps | broken_from(taps, "layer.2.out", 0.5) | {"logits": -taps["logits"]})["tap"] == "layer.2.out"


def test_steps_after_the_tokens_part_are_not_compared(judge, ref):
    dump, taps = Dump(ref), taps_of(ref, decode=True)
    runner_up, logits = dump["decode.topk.ids"][1, 1], dump["decode.topk.logits"][1]
    taps["decode.argmax"][1] = taps["decode.ids"][2] = runner_up
    taps["decode.layer.0.out"][2:] *= -1
    report = judge(taps, "--precision", "q4")
    assert report["verdict"] == "noise"
    assert (report["parting"]["step"], report["parting"]["ours"]) == (2, runner_up)
    assert report["parting"]["margin"] == pytest.approx(logits[0] - logits[1], rel=1e-4)
    assert tap_entry(report, "decode.layer.0.out")["rows"] == 2
    assert place(judge(taps, "--precision", "f32")) == ("diverged", "decode.argmax", 1, "decode-only")
    del taps["decode.argmax"]
    assert judge(taps, "--precision", "f32")["tap"] == "decode.ids"


def test_a_fault_that_spares_the_first_rows_is_followed_back_by_its_rows(judge_text, text_ref, text_taps):
    floors, rows = Dump(text_ref).manifest["floors"]["bf16"], len(text_taps["ids"])
    is_late = np.arange(rows) >= 0.9 * rows

    def port(first_layer):
        factors = {"layer.0.out": first_layer, "layer.1.out": 30}
        sizes = {
            tap: np.where(is_late, factor * floors[tap]["p90"], floors[tap]["median"])
            for tap, factor in factors.items()
        }
        return only(text_taps, "ids") | {tap: noisy(text_taps[tap], size) for tap, size in sizes.items()}

    assert judge_text(port(1.5), "--precision", "bf16")["tap"] == "layer.0.out"
    assert judge_text(port(1.0), "--precision", "bf16")["tap"] == "layer.1.out"


def test_two_grey_levels_of_a_dim_picture_under_clips_statistics(taps, tmp_path, ours):
    mean, deviation = np.array([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])[..., None]
    random = np.random.default_rng(0)
    greys = random.integers(100, 150, (3, 1024))

    def dump(folder, levels):
        values = (greys + random.integers(-levels, levels + 1, greys.shape)) / 255
        return save(folder, only(taps, "ids", "argmax") | {"pixels": ((values - mean) / deviation).astype(np.float32)})

    ref = dump(tmp_path / "dim", 0)
    assert [verdict(ref, dump(ours, levels))["tap"] for levels in (2, 4)] == [None, "pixels"]


def test_every_row_of_nan_is_counted_in_a_tap_that_the_reference_lacks(taps, tmp_path, ours):
    ref = save(tmp_path / "short", only(taps, "ids", "embed"))
    report = verdict(ref, save(ours, only(taps, "ids") | {"layer.0.out": taps["layer.0.out"] * np.nan}))
    assert f"in {len(taps['ids'])} rows" in tap_entry(report, "layer.0.out")["detail"]
