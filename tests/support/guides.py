"""Runs a guide's code blocks in order, as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from .engines import run_script
from .files import PROGRAMS, ROOT
from .programs import reference

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_guide(page, folder, start="", python=None):
    """Runs the page from the text `start` on.

    A `sh` command must exit 0, or as its `# exit N` says. The lines of a `text` block must be in what the block before
    it printed, with `...` standing for anything. A `c` block is saved under the name in its first line.
    With another `python` than ours, each Python block is a script of its own.
    """
    for shared in ("fixtures", "capture"):
        (folder / shared).symlink_to(ROOT / shared)
    names, printed, text = {}, "", (ROOT / "docs" / page).read_text()
    with chdir(folder):
        for language, code in BLOCK.findall(text, text.index(start)):
            if language == "sh":
                printed = "".join(_run(line, python) for line in code.replace("\\\n", "").splitlines())
            elif language == "python" and python:
                (folder / "guide.py").write_text(code)
                printed = run_script(python, folder / "guide.py", cwd=folder)
            elif language == "python":
                exec(compile(code, page, "exec"), names)
            elif language == "c":
                Path(re.match(r"/\* (\S+) \*/", code)[1]).write_text(code)
            elif language == "text":
                _assert_printed(code, printed)
            else:
                raise AssertionError(f"{page} has a {language} block, which nothing would run")


def _run(command, python):
    expect = int(match[1]) if (match := re.search(r"# exit (\d)", command)) else 0
    words = shlex.split(command, comments=True)
    if words[0] == "reference":  # in this process, which saves its imports
        result = reference(*words[1:], expect=expect)
        return result.stderr + result.stdout
    if words[0] == "python" and python:
        return run_script(python, *words[1:], cwd=Path.cwd())
    # The tests already run inside ./dev, which would only set up again before it calls just.
    command = re.sub(r"^\./dev", f"just --justfile {shlex.quote(str(ROOT / 'justfile'))}", command)
    path = os.pathsep.join([str(PROGRAMS), str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.returncode == expect, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stderr + done.stdout


def _assert_printed(lines, printed):
    for line in lines.splitlines():
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
        assert re.search(pattern, " ".join(printed.split())), f"{line}\nis not in:\n{printed}"
