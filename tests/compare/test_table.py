"""What a person sees."""

import json
import os
import shutil
import subprocess

import pytest
from bare import broken_from, refusal, save
from support import PROGRAMS, Dump, compare
from support.system import on_a_terminal

COMPARE = PROGRAMS / "compare"


@pytest.fixture
def broken(taps, ours):
    return save(ours, broken_from(taps, "layer.2.out", 0.3) | {"argmax": taps["argmax"] + 1})


def test_the_verdict_comes_first_then_stages_taps_agreement_and_the_next_step(ref, broken):
    lines = compare(ref, broken, expect=1).stdout.splitlines()
    assert lines[0] == "Diverged at layer.2.out, in the layers stage: uniformly, from row 0 on."
    starts = ["inputs     match", "positions  match", "layers     diverged", "layer.2.out", "argmax     0%", "Next"]
    found = [next(at for at, line in enumerate(lines) if line.startswith(start)) for start in starts]
    assert found == sorted(found)
    assert lines[found[3]].split()[1] == "30%"
    assert lines[found[3]].endswith("<- first")


def test_a_pipe_gets_no_colour(ref, broken):
    assert b"\x1b[" in on_a_terminal(COMPARE, ref, broken)
    assert "\x1b" not in compare(ref, broken, expect=1).stdout


def test_a_tap_of_nan_has_no_median(ref, taps, ours):
    save(ours, taps | {"final_norm": taps["final_norm"] * float("nan")})
    [line] = [line for line in compare(ref, ours, expect=1).stdout.splitlines() if line.startswith("final_norm")]
    assert line.split()[1:3] == ["NaN/Inf", "NaN/Inf"]


def test_text_is_wrapped_to_the_terminal(ref, broken):
    def longest(columns):
        lines = on_a_terminal(COMPARE, ref, broken, columns=columns, NO_COLOR="1").decode().splitlines()
        return max(len(line) for line in lines if "`probe" not in line)  # a command stays whole

    assert longest(80) <= 80 < longest(200) <= 100


def test_tokens_and_file_names_stay_text(ref, taps, ours, tmp_path):
    manifest = Dump(copy := shutil.copytree(ref, tmp_path / "ref")).manifest
    manifest["tokens"][str(taps["ids"][0])] = "\x1b[2J\r</script>"
    (copy / "manifest.json").write_text(json.dumps(manifest))
    taps["ids"][1] += 1
    (save(ours, taps) / "stray\x1b[2J\n").touch()
    shown = on_a_terminal(COMPARE, copy, ours)
    assert b"\x1b[2J" not in shown
    assert rb'"\u{1b}[2J\r</script>"' in shown
    assert rb"stray\u{1b}[2J\n" in shown
    assert "\x1b" not in refusal(ref, tmp_path / "\x1b[2J")


def test_a_closed_pipe_is_quiet_and_keeps_the_exit_code(ref, broken):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([COMPARE, ref, broken], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
