"""Puts `probe`, `compare` and the built-in model into the wheel. An editable install uses the checkout's instead."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROGRAMS = ("probe", "compare")
BUILT_IN = ("fixtures/default", "fixtures/models/minicpmv4_7")


class ProgramsHook(BuildHookInterface[Any]):
    def dependencies(self) -> list[str]:
        """probe is built against the torch release that it will run with."""
        torch = [wanted for wanted in self.metadata.core.dependencies if wanted.startswith("torch==")]
        return [*torch, "patchelf; sys_platform == 'linux'"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="layerbisect-wheel-")
        if version == "editable":
            return
        root, scratch = Path(self.root), Path(self._scratch.name)
        built = _build(root, scratch)
        for name in PROGRAMS:
            shutil.copy2(built / name, scratch / name)
            build_data["force_include"][str(scratch / name)] = f"layerbisect/bin/{name}"
        if sys.platform == "linux":
            # probe's rpath names the build's torch, which is often temporary. The launcher finds the installed one.
            subprocess.run(["patchelf", "--remove-rpath", scratch / "probe"], check=True)
        build_data["force_include"] |= {str(root / folder): f"layerbisect/{folder}" for folder in BUILT_IN}
        # The programs don't link Python, so one wheel serves every version of it.
        build_data |= {"pure_python": False, "tag": "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _build(root: Path, scratch: Path) -> Path:
    """Gives the folder that holds the programs."""
    if shutil.which("cargo") is None:
        raise SystemExit("error: building layerbisect needs cargo; install Rust (rustup.rs) and a C++ compiler")
    # Not the checkout's target/ unless asked: cargo would remember the path of a temporary torch there.
    target = root / (os.environ.get("CARGO_TARGET_DIR") or scratch / "target")
    environment = os.environ | _torch_variables(scratch / "path") | {"CARGO_TARGET_DIR": str(target)}
    subprocess.run(["cargo", "build", "--release", "--locked", "--workspace"], cwd=root, env=environment, check=True)
    return target / "release"


def _torch_variables(folder: Path) -> dict[str, str]:
    """torch-sys asks the first `python` or `python3` on PATH for libtorch, and that may not be this one."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        raise SystemExit("error: building layerbisect without build isolation needs torch and patchelf installed")
    folder.mkdir()
    for name in ("python", "python3"):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        (folder / name).chmod(0o755)
    # With LIBRARY_PATH, a target folder that was kept from an earlier build links although that build's torch is gone.
    paths = {"PATH": folder, "LIBRARY_PATH": Path(torch.origin).parent / "lib"}
    variables = {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in paths.items()}
    return variables | {"LIBTORCH_USE_PYTORCH": "1"}
