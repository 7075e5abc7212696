"""A kill, a full disk, a second writer and a closed pipe, from `reference` through to `compare`."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from layerbisect.reference.cli import main
from support import MODELS, compare, reference, write_json
from support.system import full_disk

RUN = [str(MODELS / "llama"), "--prompt", "Hello", "--floor", "none"]
STALLED_WRITER = """
import sys, layerbisect
dump = layerbisect.Writer(sys.argv[1])
dump.append("ids", [1, 2])
print(flush=True)
input()
"""


@pytest.fixture
def dump(tmp_path):
    reference(*RUN, "--dump", tmp_path / "dump")
    return tmp_path / "dump"


def assert_unfinished_until_dumped_again(dump):
    assert "is unfinished" in compare(dump, dump, expect=2).stderr
    reference(*RUN, "--dump", dump)
    assert compare(dump, dump, "--json").json["verdict"] == "match"


def test_a_second_writer_and_then_a_kill(dump):
    command = [sys.executable, "-c", STALLED_WRITER, dump]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        assert "another program is writing" in reference(*RUN, "--dump", dump, expect=2).stderr
        assert sorted(file.name for file in dump.iterdir()) == [".unfinished", "ids.i64"]
        first.kill()
        assert first.wait() == -signal.SIGKILL
    assert_unfinished_until_dumped_again(dump)


def test_a_kill_of_the_program_while_it_dumps(dump):
    command = [sys.executable, "-m", "layerbisect.reference", *RUN, "--decode", "500", "--dump", dump]
    with subprocess.Popen(command) as running:
        while running.poll() is None and not (dump / "decode.ids.i32").exists():
            time.sleep(0.01)
        running.kill()
        assert running.wait() == -signal.SIGKILL
    assert_unfinished_until_dumped_again(dump)


def test_a_full_disk(dump):
    with full_disk():
        error = reference(*RUN, "--dump", dump, expect=2).stderr
    assert "embed.f32: can't be written" in error
    assert_unfinished_until_dumped_again(dump)


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return os.fdopen(writing, "w")


def test_closed_pipes_cost_no_dump(tmp_path):
    suite = write_json(tmp_path / "suite.json", {"cases": [{"name": "first"}, {"name": "second"}]})
    with closed_pipe() as out, closed_pipe() as err, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        assert main([*RUN, "--suite", str(suite), "--dump", str(tmp_path)]) == 0
    compare(tmp_path / "first", tmp_path / "second")


def test_a_closed_pipe_is_quiet():
    command, buffered = [sys.executable, "-m", "layerbisect.reference", "--help"], os.environ | {"PYTHONUNBUFFERED": ""}
    with closed_pipe() as stdout:
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=buffered)
    assert (done.returncode, done.stderr) == (0, b"")
