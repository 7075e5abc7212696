"""The `probe`, `compare` and `layerbisect` commands.

They stand outside the package, whose import of NumPy would take longer than most runs of `compare`.
"""

import importlib.util
import os
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_PROGRAMS = {
    "check": "Say whether a port's dump or a running server is right, and name the bug if it isn't",
    "reference": "Run a model as transformers defines it, and dump it",
    "probe": "Run a model step by step and dump it, or name the bug in a port's dump",
    "compare": "Say where a port leaves its reference, and whether that is a bug or rounding",
}
_SHELLS = ("bash", "zsh", "fish", "tcsh")
_HELP = """Finds where a ported vision-language model leaves its reference, and names the bug.

Usage: layerbisect PROGRAM [ARGUMENTS]

Programs, of which the last three are the steps of `check` and also commands of their own:
{programs}

Options:
      --completions SHELL  Print the completion script for {shells}
  -h, --help               Print help; each program has its own
  -V, --version            Print version

Examples:
  layerbisect check HuggingFaceTB/SmolLM2-135M-Instruct ours/
  layerbisect check HuggingFaceTB/SmolLM2-135M-Instruct --server http://localhost:8080
  layerbisect reference --dump ref/
  layerbisect probe --fault qk-norm-missing --dump ours/
  layerbisect compare ref/ ours/
  layerbisect probe --explain ref/ ours/ --html report.html"""


def probe() -> int:
    return _run("probe", sys.argv[1:])


def compare() -> int:
    return _run("compare", sys.argv[1:])


def main() -> int:
    match sys.argv[1:]:
        case [name, *arguments] if name in _PROGRAMS:
            return _run(name, arguments)
        case ["-h" | "--help" | "help"]:
            print(_help())
        case ["-V" | "--version"]:
            from layerbisect import __version__

            print(f"layerbisect {__version__}")
        case ["--completions", shell] if shell in _SHELLS:
            print(_completions(shell))
        case ["--completions", *_]:
            return _fail(f"--completions wants one of {', '.join(_SHELLS)}")
        case [other, *_]:
            return _fail(f"{other!r} is none of {', '.join(_PROGRAMS)} (see layerbisect --help)")
        case _:
            print(_help(), file=sys.stderr)
            return 2
    return 0


def _run(name: str, arguments: Sequence[str]) -> int:
    if name == "reference":
        from layerbisect.reference.cli import main as reference

        sys.argv[1:] = arguments
        return reference()
    if name == "check":
        from importlib.metadata import version

        # A kept reference is good only for the releases that made it.
        os.environ["LAYERBISECT_LIBRARIES"] = " ".join(map(version, ("torch", "torchvision", "transformers", "pillow")))
        name, arguments = "probe", ["--check", *arguments]
    packaged = _HERE / "layerbisect" / "bin"
    is_checkout = not packaged.is_dir()
    program = (_HERE.parent / "target" / "release" if is_checkout else packaged) / name
    if name == "probe" and not _find_libtorch():
        return _fail("probe needs the libtorch of Python's torch package, which is missing; reinstall layerbisect")
    # `probe --explain` may start `reference`, which is installed beside this command.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.argv[0]).resolve().parent), os.environ.get("PATH", os.defpath)])
    try:
        if name == "probe" and not _starts_within_limits(program):
            return _fail("libtorch can't be loaded under this limit on memory; raise `ulimit -v` or `ulimit -d`")
        os.execv(program, [name, *arguments])
    except OSError as error:
        return _fail(f"{program}: {error.strerror}; {'run ./dev build' if is_checkout else 'reinstall layerbisect'}")


def _starts_within_limits(program: Path) -> bool:
    """Loading libtorch takes gigabytes of address space, and fails before the program could say so."""
    if all(
        resource.getrlimit(kind)[0] == resource.RLIM_INFINITY for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    ):
        return True
    import subprocess

    return subprocess.run([program, "--version"], capture_output=True).returncode == 0


def _find_libtorch() -> bool:
    """Puts torch's libraries first on the loader's path, ahead of any other libtorch, without the slow import."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        return False
    variable = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    folders = [str(Path(torch.origin).parent / "lib"), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, folders))
    return True


def _help() -> str:
    programs = "\n".join(f"  {name:11}{job}" for name, job in _PROGRAMS.items())
    return _HELP.format(programs=programs, shells=", ".join(_SHELLS))


def _completions(shell: str) -> str:
    """Each program's own parser gives its flags, so that they can't fall behind."""
    import argparse
    import json
    import subprocess

    import shtab
    from layerbisect.reference.options import _parser as reference_parser

    parser = argparse.ArgumentParser(prog="layerbisect")
    parser.add_argument("-V", "--version", action="store_true")
    parser.add_argument("--completions", choices=_SHELLS)
    programs = parser.add_subparsers()
    programs.add_parser("reference", help=_PROGRAMS["reference"], add_help=False, parents=[reference_parser()])
    for name in ("check", "probe", "compare"):
        program = programs.add_parser(name, help=_PROGRAMS[name], add_help=False)
        vars(program.add_argument("paths", nargs="*"))["complete"] = shtab.FILE
        listed = subprocess.run([sys.executable, __file__, name, "--completions", "json"], stdout=subprocess.PIPE)
        # A program that can't start has said why, and the others' flags are still of use.
        for flag, takes_value in json.loads(listed.stdout or "{}").items():
            if takes_value:
                vars(program.add_argument(flag))["complete"] = shtab.FILE
            else:
                program.add_argument(flag, action="store_true")
    return str(shtab.complete(parser, shell))


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
