"""What llama.cpp's own debugging tools print and save."""

import numpy as np
import pytest
from bare import broken_from, place, text_taps_from, verdict


def printed(name, values):
    """One tensor as common_debug_cb_eval prints it."""

    def corners(items, show, gap):
        shown = [show(item) for item in (items if len(items) <= 6 else [*items[:3], *items[-3:]])]
        return shown if len(items) <= 6 else [*shown[:3], gap, *shown[3:]]

    def row(numbers):
        return "            [" + ", ".join(corners(numbers, "{:12.4f}".format, "   ...")) + "  ],"

    shape = f"{{{values.shape[1]}, {len(values)}, 1, 1}}"
    header = f"common_debug_cb_eval: {name:>24} = (f32)        ADD(a{shape}, b{shape}}}) = {shape}"
    total = f"    sum = {np.cumsum(values, dtype=np.float32)[-1]:f}"
    body = corners(values, row, "            ..., ")
    return "\n".join([header, "    [", "        [", *body, "        ],", "    ]", total, ""])


@pytest.fixture
def judge_print_out(text_ref, text_taps, tmp_path):
    def run(port, ids=text_taps["ids"], flags=()):
        layers = [port[tap] for tap in text_taps_from(port, "layer.0.out")[:-1]]
        tensors = [("l_out-0", layers[1][:2]), ("embd", port["embed"]), ("Qcur-0", layers[0])]
        tensors += [(f"l_out-{number}", values) for number, values in enumerate([*layers[:-1], layers[-1][-1:]])]
        tokens = " ".join(f"(x)\n({token})" if row == 3 else f"a({token})" for row, token in enumerate(ids))
        log = "".join(printed(*tensor) for tensor in tensors) + f"Token ids ({len(ids)}):\n{tokens} \n"
        (tmp_path / "debug.txt").write_text(log)
        return verdict(text_ref, tmp_path / "debug.txt", *flags)

    return run


def test_a_healthy_print_out_passes_as_weak_evidence(judge_print_out, text_taps):
    for size, precision in [(0, "f32"), (0.003, "bf16")]:
        report = judge_print_out(broken_from(text_taps, "embed", size), flags=["--precision", precision])
        assert report["verdict"] == "noise"
        assert [entry["rows"] for entry in report["taps"]][1:] == [6] * (len(report["taps"]) - 2) + [1]
        assert any("weak evidence" in notice for notice in report["notices"])


def test_corners_sums_ids_and_nan_each_show_a_bug(judge_print_out, text_taps):
    assert judge_print_out(broken_from(text_taps, "layer.1.out", 0.6))["tap"] == "layer.1.out"
    assert judge_print_out(text_taps, ids=text_taps["ids"][1:])["tap"] == "ids"
    text_taps["layer.1.out"][3:-3] += text_taps["layer.1.out"].std()
    by_sum = judge_print_out(text_taps)
    assert by_sum["tap"] == "layer.1.out"
    assert any("printed sum" in entry.get("detail", "") for entry in by_sum["taps"])
    text_taps["layer.0.out"][2, 0] = np.nan
    assert place(judge_print_out(text_taps))[:3] == ("diverged", "layer.0.out", 2)


def test_saved_logits(text_ref, text_taps, ours):
    ours.mkdir()
    text_taps["ids"].tofile(ours / "llamacpp-model.q8_0-tokens.bin")
    for row, expected in [(-1, "match"), (-2, "diverged")]:
        text_taps["logits"][row].tofile(ours / "llamacpp-model.q8_0.bin")
        report = verdict(text_ref, ours)
        assert (report["verdict"], [entry["tap"] for entry in report["taps"]]) == (expected, ["ids", "logits"])


def test_a_print_out_of_one_micro_batch_says_why_it_is_not_compared(text_ref, text_taps, tmp_path):
    (tmp_path / "debug.log").write_text(printed("l_out-0", text_taps["layer.0.out"][-16:]))
    report = verdict(text_ref, tmp_path / "debug.log")
    assert report["verdict"] == "inconclusive"
    assert any("has 16 rows" in notice for notice in report["notices"])
