"""The Python environments that real engines and quantisers run in."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from .files import ROOT, installing

# Each lies on top of our own packages. The tools pin older releases of torch than ours and run on ours all the same,
# so they come without their dependencies, and what else they need is listed apart. That also leaves
# openvino-telemetry out.
_ENVIRONMENTS = {
    "tools": (
        "auto-round==0.16.1 compressed-tensors==0.20.1 llmcompressor==0.15.0 mindstudio-probe==26.2.0 mlx-lm==0.32.2 "
        "mlx-vlm==0.8.6 onnxruntime-genai==0.18.0",
        "datasets einops llguidance matplotlib miniaudio nvidia-ml-py opencv-python-headless openpyxl py-cpuinfo pytz "
        "sentencepiece tensorboard",
    ),
    "openvino": (
        "huggingface-hub==1.8.0 nncf==3.4.0 openvino==2026.5.1 optimum==2.3.1 optimum-intel==2.4.0 "
        "tokenizers==0.22.2 transformers==5.15.1",
        "httpx pydot requests rich scikit-learn setuptools tabulate",
    ),
}
# Engines talk to loopback only, and report nothing to their makers.
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
}


def installed(name):
    """The Python of an environment under scratch/, which is made on first use."""
    tools, needs = _ENVIRONMENTS[name]
    with installing(f"environments/{name}") as folder:
        python = folder / "bin" / "python"
        if not (finished := folder / ".installed").exists() or finished.read_text() != tools + needs:
            subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
            Path(sysconfig.get_path("purelib", vars={"base": folder}), "ours.pth").write_text(
                sysconfig.get_path("purelib")
            )
            install = ["uv", "pip", "install", "--quiet", "--python", python]
            subprocess.run([*install, "--constraints", ROOT / "requirements.txt", *needs.split()], check=True)
            subprocess.run([*install, "--no-deps", *tools.split()], check=True)
            finished.write_text(tools + needs)
    return python


def named_by(variable, what):
    """The path in a variable, for an engine that we don't install."""
    if not (path := os.environ.get(variable)):
        pytest.skip(f"NOT TESTED: set {variable} to {what}")
    return Path(path).absolute()


def environment():
    paths = os.pathsep.join([str(ROOT / "reference"), str(ROOT / "tests" / "engines")])
    return (
        {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        | os.environ
        | _PRIVATE
        | {"PYTHONPATH": paths}
    )


def run_script(python, *arguments, cwd):
    """Gives what it printed."""
    done = subprocess.run([python, *arguments], capture_output=True, text=True, env=environment(), cwd=cwd)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def run_tool(python, script, *arguments):
    """Runs a script of tests/engines/tools in the folder that is its last argument."""
    return run_script(python, ROOT / "tests" / "engines" / "tools" / script, *arguments, cwd=arguments[-1])
