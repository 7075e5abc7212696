"""layerbisect-capture, the install for an engine's environment."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
from support import ROOT, Dump

USE = """
import sys
sys.path[:0] = sys.argv[1:]
import layerbisect
with layerbisect.Writer("ours", precision="bfloat16") as dump:
    dump.append("ids", [1, 2, 3])
assert layerbisect.vllm.SETTINGS and layerbisect.sglang.settings("ours")
assert layerbisect.__file__.startswith(sys.argv[1])
"""


def test_it_works_with_numpy_alone_and_asks_for_nothing_else(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT / "capture" / "python", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    metadata = next(site.glob("*.dist-info/METADATA")).read_text().splitlines()
    assert [line for line in metadata if line.startswith("Requires-Dist")] == ["Requires-Dist: numpy"]
    assert not (site / "layerbisect" / "reference").exists()
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (site / part.name).symlink_to(part)
    subprocess.run([sys.executable, "-I", "-S", "-c", USE, site], cwd=tmp_path, check=True)
    assert Dump(tmp_path / "ours")["ids"].tolist() == [1, 2, 3]
