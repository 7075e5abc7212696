"""What every program offers on its command line. tests/install checks the same commands once they are installed."""

import re
import subprocess
import sys
import tomllib

import pytest
from ports import GOLDEN
from support import ROOT
from support.system import on_a_terminal

LAYERBISECT = [sys.executable, "-m", "_layerbisect_commands"]
PROGRAMS = ("compare", "probe", "reference")


def layerbisect(*arguments, expect=0):
    done = subprocess.run([*LAYERBISECT, *arguments], capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("program", [*PROGRAMS, "layerbisect"])
def test_version_help_and_completions(program):
    words = [program] if program in PROGRAMS else []
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert layerbisect(*words, "--version") == f"{program} {version}\n"
    assert re.search(rf"(?i)\nexamples:\n  {program} ", layerbisect(*words, "--help"))
    assert layerbisect(*words, "--completions", "zsh").startswith(f"#compdef {program}")
    assert "error:" in layerbisect(*words, "--no-such-flag", expect=2)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("compare --min", "--min-agreement"),
        ("probe --expl", "--explain"),
        ("reference --flo", "--floor"),
        ("layerbisect check --long", "--longest"),
        ("layerbisect compare --min", "--min-agreement"),
        ("layerbisect probe --expl", "--explain"),
        ("layerbisect reference --flo", "--floor"),
    ],
)
def test_bash_completes_a_flag(line, expected):
    program, *_ = words = line.split()
    script = layerbisect(*([program] if program in PROGRAMS else []), "--completions", "bash")
    script += f"""
        COMP_WORDS=({line}); COMP_CWORD={len(words) - 1}
        $(complete -p {program} | sed 's/.*-F //; s/ .*//') {program} {words[-1]} {words[-2]}; echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == [expected]


@pytest.mark.parametrize(
    "arguments", [["compare", GOLDEN, GOLDEN, "--min-agreement", "1"], ["probe", "--explain", GOLDEN, GOLDEN]]
)
def test_no_color(arguments, monkeypatch):
    monkeypatch.chdir(ROOT)  # a golden names its model from here
    assert b"\x1b[1m\x1b[32mMatch" in on_a_terminal(*LAYERBISECT, *arguments)
    plain = on_a_terminal(*LAYERBISECT, *arguments, NO_COLOR="1")
    assert b"Match" in plain
    assert not re.search(rb"\x1b\[[\d;]*m", plain)
