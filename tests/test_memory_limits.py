"""Under `ulimit -v`, each program works or gives one error line and exit 2."""

import resource
import subprocess
import sys

from support import MODELS, PROGRAMS, probe, reference_process


def limited(megabytes):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20, megabytes << 20))}


def assert_one_line(stderr):
    (line,) = (line for line in stderr.splitlines() if not line.startswith("note: "))
    assert line.startswith("error: ") and "memory" in line and "bug in probe" not in line


def least_to_start(*command):
    """In megabytes, by bisection."""
    low, high = 0, 1 << 13
    while high - low > 4:
        middle = (low + high) // 2
        starts = subprocess.run(command, capture_output=True, **limited(middle)).returncode == 0
        low, high = (low, middle) if starts else (middle, high)
    return high


def test_too_little_address_space(tmp_path):
    dumps = [tmp_path / "ref", tmp_path / "ours"]
    probe(MODELS / "llama", "--dump", dumps[0])
    probe(MODELS / "llama", "--dump", dumps[1], "--fault", "rope-theta=100")
    least, codes = least_to_start(PROGRAMS / "probe", "--version"), []
    for more in (0, 4, 12, 30):
        result = probe("--explain", *dumps, expect=None, **limited(least + more))
        codes.append(result.code)
        if "rope-theta" not in result.stdout:
            assert result.code == 2
            assert_one_line(result.stderr)
    assert 2 in codes

    (guess := tmp_path / "guess.py").write_text("def apply(model): pass")  # which needs the worker
    assert_one_line(probe("--explain", *dumps, "--hypothesis", guess, expect=2, **limited(least + 200)).stderr)

    command = [sys.executable, "-m", "_layerbisect_commands", "probe", "--explain", *dumps]
    done = subprocess.run(command, capture_output=True, text=True, **limited(least - 50))
    assert done.returncode == 2
    assert_one_line(done.stderr)

    for megabytes in (least // 3, least + 200):  # too little to map torch, and to import it
        assert_one_line(reference_process(MODELS / "llama", expect=2, **limited(megabytes)).stderr)
