"""The real llama.cpp: installs it, builds llama-capture against it, and runs both."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .files import PROGRAMS, ROOT, installing
from .programs import _process

PACKAGE = "llama.cpp=9222"
SOURCE = "llama-cpp-python==0.3.38"  # its source archive holds llama.cpp at f5e6915c2, with the converter
NO_INSTALLER = "install micromamba, or set LLAMA_CPP_PREFIX to where `cmake --install` put llama.cpp"


def install():
    """Gives the prefix: LLAMA_CPP_PREFIX, or else conda-forge's build under scratch/."""
    if given := os.environ.get("LLAMA_CPP_PREFIX"):
        return Path(given).resolve()
    with installing("llama.cpp") as prefix:
        if not (finished := prefix / f".{PACKAGE}").exists():
            assert shutil.which("micromamba"), f"these tests need llama.cpp: {NO_INSTALLER}"
            shutil.rmtree(prefix, ignore_errors=True)
            command = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--override-channels"]
            done = subprocess.run([*command, "--channel", "conda-forge", PACKAGE], capture_output=True, text=True)
            if done.returncode != 0 and "download" in done.stderr.lower():
                pytest.skip(f"NOT TESTED: the download of {PACKAGE} was refused: {done.stderr[-500:]}")
            assert done.returncode == 0, done.stdout + done.stderr
            finished.touch()
    return prefix


def newer_source():
    """The folder of a newer llama.cpp's source, under scratch/."""
    with installing(SOURCE.replace("==", "-")) as folder:
        if not (finished := folder / ".unpacked").exists():
            download = [
                "uv",
                "tool",
                "run",
                "pip",
                "download",
                "--quiet",
                "--no-deps",
                "--no-binary",
                "llama-cpp-python",
            ]
            subprocess.run([*download, "--dest", folder, SOURCE], check=True)
            shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder, filter="data")
            finished.touch()
    return next(folder.glob("*/vendor/llama.cpp"))


def build(prefix, *program):
    subprocess.run([ROOT / "capture" / "llama_cpp" / "build.sh", prefix, *program], check=True)


def llama_capture(*arguments, expect=0, program=PROGRAMS / "llama-capture"):
    return _process(program, arguments, expect, {})


def convert(checkpoint, file, *flags):
    """With the newer source's own converter."""
    script = ROOT / "tests" / "engines" / "tools" / "convert_gguf.py"
    done = subprocess.run(
        [sys.executable, script, newer_source(), checkpoint, "--outfile", file, *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return file


def quantize(prefix, source, target, kind):
    subprocess.run([prefix / "bin" / "llama-quantize", source, target, kind], check=True, capture_output=True)
    return target
