"""The three ways to install, from the last commit. `./dev test-install` runs this; it is too slow for `./dev test`."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from support import PROGRAMS, ROOT

# A user's shell: nothing of ./dev's environment, and no program of .venv.
USERS = {
    name: value for name, value in os.environ.items() if not name.startswith(("LIBTORCH", "PYTHON", "VIRTUAL_ENV"))
}
USERS["PATH"] = os.pathsep.join(folder for folder in os.get_exec_path() if not folder.startswith(sys.prefix))
UV = shutil.which("uv")


def run(*command, expect=0, cwd=None, env=USERS):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == expect, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    """An environment that builds in a copy of target/, which spares compiling tch and leaves the real one alone."""
    target = tmp_path_factory.mktemp("target")
    shutil.copytree(PROGRAMS, target / "release", ignore=shutil.ignore_patterns("incremental"))
    for program in ("probe", "compare"):
        (target / "release" / program).unlink()
    yield USERS | {"CARGO_TARGET_DIR": str(target)}
    shutil.rmtree(target)


@pytest.fixture
def checkout(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "checkout")
    return tmp_path / "checkout"


@pytest.fixture
def venv(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    yield tmp_path / "venv" / "bin"
    shutil.rmtree(tmp_path / "venv")  # gigabytes


def assert_the_commands_work(venv, folder):
    """From an empty folder, with no variable set and the environment not even activated."""
    folder.mkdir()

    def command(name, *arguments, expect=0, env=None):
        return run(venv / name, *arguments, expect=expect, cwd=folder, env=env or {})

    command("reference", "--dump", "ref")
    command("probe", "--dump", "ours", "--chunk", "64")
    assert command("compare", "ref", "ours").startswith("Match")

    command("layerbisect", "reference", "--taps", "ids,positions,argmax", "--dump", "golden")
    command("layerbisect", "probe", "--fault", "qk-norm-missing", "--dump", "broken")
    assert "Gate failed" in command("layerbisect", "compare", "golden", "broken", "--min-agreement", "0.95", expect=1)
    assert "qk-norm-missing" in command("probe", "--explain", "ref", "broken", "--html", "report.html", expect=1)

    package = command("python", "-c", "import layerbisect; layerbisect.Writer; print(layerbisect.__path__[0])").strip()
    assert package.startswith(str(venv.parent))
    # Without the launcher it finds no libtorch, so it can't have used that of the build.
    run(f"{package}/bin/probe", "--version", env={}, expect=127 if sys.platform == "linux" else 0)
    # Nor does it use another that the user has on the loader's path.
    (folder / "libtorch_cpu.so").write_text("another release")
    command("probe", "--version", env={"LD_LIBRARY_PATH": str(folder)})


def test_a_wheel(tmp_path, checkout, venv, builders):
    run(UV, "build", "--python", venv / "python", "--out-dir", tmp_path / "dist", checkout, env=builders)
    shutil.rmtree(checkout)
    (wheel,) = (tmp_path / "dist").glob("*-py3-none-*.whl")
    assert not wheel.name.endswith("any.whl")
    run(UV, "pip", "install", "--python", venv / "python", wheel)
    assert_the_commands_work(venv, tmp_path / "elsewhere")


def test_pip_install_from_git(tmp_path, checkout, venv, builders):
    # uv links these in from its cache. The wheel's test shows that they are all that is needed.
    dependencies = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["dependencies"]
    run(UV, "pip", "install", "--python", venv / "python", *dependencies)
    run(venv / "pip", "install", "--no-compile", f"git+{checkout.as_uri()}", env=builders)
    shutil.rmtree(checkout)
    assert_the_commands_work(venv, tmp_path / "elsewhere")


def test_cargo_install_needs_only_rust(tmp_path, checkout):
    # cc has to work: Rust links through it, and psm, a crate under npyz, assembles one file with it.
    (refusing := tmp_path / "refusing").mkdir()
    for name in ("python", "python3", "c++", "g++", "clang++", "cmake"):
        (refusing / name).symlink_to(shutil.which("false"))
    only_rust = USERS | {"PATH": f"{refusing}{os.pathsep}{USERS['PATH']}", "CXX": "false"}
    source = ("--git", checkout.as_uri(), "layerbisect-compare")
    run("cargo", "install", "--locked", *source, "--root", tmp_path / "root", cwd=tmp_path, env=only_rust)
    shutil.rmtree(checkout)
    (compare,) = (tmp_path / "root" / "bin").iterdir()
    goldens = ROOT / "fixtures" / "goldens"
    run(compare, goldens, goldens, "--baseline", goldens / "baseline.json", env={})
