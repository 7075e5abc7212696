"""--min-agreement and --baseline on one pair of dumps."""

import json
import shutil

import numpy as np
import pytest
from ports import GOLDEN, GOLDENS, clearest_rows, margins, port
from support import ROOT, Dump, compare, write_json

GOLD = Dump(GOLDEN)
ROWS = len(GOLD["ids"])


def test_min_agreement_is_the_least_share_that_passes(ours):
    port(ours, clearest_rows(10))
    assert compare(GOLDEN, ours, "--json", expect=1).json["verdict"] == "diverged"
    passed = compare(GOLDEN, ours, "--min-agreement", (ROWS - 10) / ROWS)
    assert "Gate passed" in passed.stdout
    assert "the divergence at argmax does not count" in passed.stdout
    failed = compare(GOLDEN, ours, "--min-agreement", (ROWS - 9.5) / ROWS, expect=1)
    assert f"Gate failed: {ROWS - 10} of {ROWS} rows agree" in failed.stdout


def test_min_agreement_counts_near_ties(ours):
    port(ours, [margins().argmin()])
    compare(GOLDEN, ours)
    compare(GOLDEN, ours, "--min-agreement", 1, expect=1)


@pytest.mark.parametrize("share", ["95", "-0.1", "nan", "95%", ""])
def test_a_share_is_from_0_to_1(share):
    assert "from 0 to 1" in compare(GOLDEN, GOLDEN, "--min-agreement", share, expect=2).stderr


def shifted(tap):
    values = GOLD[tap]
    values.flat[-1] += 1
    return values


@pytest.mark.parametrize(
    ("taps", "why"),
    [
        ({"ids": shifted("ids")}, "ids are wrong"),
        ({"ids": GOLD["ids"][1:], "positions": None, "argmax": GOLD["argmax"][1:]}, "ids are wrong"),
        ({"positions": shifted("positions")}, "positions are wrong"),
        ({"argmax": None}, "no argmax"),
        ({"argmax": GOLD["argmax"][-1:]}, f"only 1 of {ROWS} rows"),
        ({"final_norm": np.full((ROWS, 64), np.nan, np.float32)}, "NaN or Inf in final_norm"),
    ],
)
def test_what_fails_at_any_agreement(ours, baseline, taps, why):
    recorded = baseline.read_bytes()
    for flags in (["--min-agreement", 0], ["--baseline", baseline], ["--baseline", baseline, "--update-baseline"]):
        gate = compare(GOLDEN, port(ours, **taps), *flags, "--json", expect=1).json["gate"]
        assert not gate["passed"]
        assert why in gate["failures"][0]
    assert baseline.read_bytes() == recorded


@pytest.mark.parametrize("precision", ["bf16", "q4"])
def test_garbage_never_becomes_the_baseline(tmp_path, ours, baseline, precision):
    recorded, flags = baseline.read_bytes(), ["--update-baseline", "--precision", precision]
    for golden in GOLDEN, port(tmp_path / "without margins"):
        for garbage in 0 * GOLD["argmax"], np.roll(GOLD["argmax"], 50):
            result = compare(golden, port(ours, argmax=garbage), "--baseline", baseline, *flags, expect=1)
            assert "too few for a baseline" in result.stdout
    assert baseline.read_bytes() == recorded
    compare(GOLDEN, port(ours, range(ROWS - 40)), "--baseline", baseline, *flags, "--min-agreement", 0.05)


def test_a_reference_without_argmax_is_refused(tmp_path):
    error = compare(port(tmp_path / "ref", argmax=None), GOLDEN, "--min-agreement", 0, expect=2).stderr
    assert "--taps ids,positions,argmax" in error


def test_a_regression_lists_the_lost_rows_as_text_with_their_margins(tmp_path, ours):
    path, (old, *new) = tmp_path / "new folder" / "baseline.json", clearest_rows(4)
    compare(GOLDEN, port(ours, [old]), "--baseline", path, "--update-baseline")
    compare(GOLDEN, ours, "--baseline", path)

    text = compare(GOLDEN, port(ours, [old, *new]), "--baseline", path, expect=1).stdout
    listed = {int(line.split()[0]): line for line in text.split("Gate failed: 3 rows lost")[1].splitlines()[2:-1]}
    assert list(listed) == new
    for row, line in listed.items():
        assert line.endswith(f"{margins()[row]:.3f}")
        for token in GOLD["topk.ids"][row, :2]:
            assert json.dumps(GOLD.manifest["tokens"][str(token)], ensure_ascii=False) in line


def test_rows_gained_do_not_pay_for_rows_lost(tmp_path, ours):
    path, (lost, *gained) = tmp_path / "baseline.json", clearest_rows(4)
    compare(GOLDEN, port(ours, gained), "--baseline", path, "--update-baseline")
    assert "3 gained" in compare(GOLDEN, port(ours), "--baseline", path).stdout
    changes = compare(GOLDEN, port(ours, [lost]), "--baseline", path, "--json", expect=1).json["gate"]["baseline"]
    assert ([choice["row"] for choice in changes["lost"]], changes["gained"]) == ([lost], gained)


def test_a_near_tie_is_one_at_the_ports_precision(ours, baseline):
    row = int(abs(margins() - 0.02).argmin())
    changes = compare(GOLDEN, port(ours, [row]), "--baseline", baseline, "--json").json["gate"]["baseline"]
    assert (changes["near_ties"], changes["lost"]) == ([row], [])
    compare(GOLDEN, ours, "--baseline", baseline, "--precision", "f32", expect=1)


@pytest.mark.parametrize("precision", ["bf16", "q8", "q4"])
def test_a_far_token_at_a_near_tie_is_lost(ours, baseline, precision):
    row, argmax = int(margins().argmin()), GOLD["argmax"]
    argmax[row] = min(set(range(9)) - set(GOLD["topk.ids"][row]))
    result = compare(GOLDEN, port(ours, argmax=argmax), "--baseline", baseline, "--precision", precision, expect=1)
    assert "1 row lost" in result.stdout


def test_without_margins_every_flip_is_lost(tmp_path, ours):
    bare, path = port(tmp_path / "ref"), tmp_path / "baseline.json"
    compare(bare, bare, "--baseline", path, "--update-baseline")
    assert "no logits" in compare(bare, port(ours, [margins().argmin()]), "--baseline", path, expect=1).stdout


def test_the_baseline_changes_by_one_line_for_each_row(ours, baseline):
    first, second, third = clearest_rows(3)
    versions = []
    for rows in ([first, third], [first, second, third]):
        compare(GOLDEN, port(ours, rows), "--baseline", baseline, "--update-baseline")
        versions.append(baseline.read_text().splitlines())
    assert [line.strip() for line in versions[1] if line not in versions[0]] == [f"{second},"]
    assert len(versions[1]) == len(versions[0]) + 1
    assert json.loads(baseline.read_text())["version"] == 1


def test_a_baseline_of_another_prompt_or_model_is_refused(tmp_path, baseline):
    other_prompt = port(tmp_path / "prompt", ids=shifted("ids"))
    other_model = port(tmp_path / "model", clearest_rows(30))
    for golden, what in ((other_prompt, "prompt"), (GOLDENS / "llama", "prompt"), (other_model, "model")):
        assert f"made for another {what}" in compare(golden, golden, "--baseline", baseline, expect=2).stderr


def test_a_baseline_of_the_first_release_is_read():
    """Release 0.1.0 wrote it for a port that differed in rows 3 and 11, and it is never remade."""
    dump = ROOT / "dump/tests/version-1"
    gate = compare(dump, dump, "--baseline", ROOT / "dump/tests/version-1-baseline.json", "--json").json["gate"]
    assert (gate["passed"], gate["baseline"]["gained"], gate["baseline"]["lost"]) == (True, [3, 11], [])


def test_a_baseline_survives_a_move_and_an_editor(tmp_path, ours, baseline):
    moved = shutil.copytree(GOLDEN, tmp_path / "moved")
    known, new = clearest_rows(2)
    compare(GOLDEN, port(ours, [known]), "--baseline", baseline, "--update-baseline")
    text = json.dumps(json.loads(baseline.read_text()), sort_keys=True, indent="\t").replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        baseline.write_bytes(text.encode(encoding))
        compare(moved, port(ours, [known]), "--baseline", baseline)
        compare(moved, port(ours, [new]), "--baseline", baseline, expect=1)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("<<<<<<< HEAD", "not valid JSON"),
        ('{"cases": []}', "not a baseline"),
        ('{"format": "layerbisect-baseline", "version": 2}', "update layerbisect"),
        ('{"format": "layerbisect-baseline", "version": 1, "cases": {".": {}}}', "damaged"),
    ],
)
def test_another_file_is_neither_read_nor_replaced(tmp_path, content, why):
    path = tmp_path / "file.json"
    path.write_text(content)
    for flags in ([], ["--update-baseline"]):
        error = compare(GOLDEN, GOLDEN, "--baseline", path, *flags, expect=2).stderr
        assert why in error
        assert str(path) in error
    assert path.read_text() == content


def test_a_baseline_must_be_recorded_first(tmp_path):
    assert "--update-baseline" in compare(GOLDEN, GOLDEN, "--baseline", tmp_path / "none.json", expect=2).stderr
    assert "--baseline" in compare(GOLDEN, GOLDEN, "--update-baseline", expect=2).stderr
    empty = write_json(tmp_path / "empty.json", {"format": "layerbisect-baseline", "version": 1, "cases": {}})
    assert "--update-baseline" in compare(GOLDEN, GOLDEN, "--baseline", empty, expect=2).stderr
