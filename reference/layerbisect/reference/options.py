"""The command line. Everything here is checked before torch is imported, so a wrong call fails at once."""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import shtab

from .._precisions import PRECISIONS, precision_of
from .._taps import TapSet, is_tap
from .._version import __version__
from .errors import InputError

MAX_PIXELS = 178_956_970  # Pillow's own limit
FLOORS = PRECISIONS[1:]
_DEFAULT_FLOORS = ("bf16",)

_EXAMPLES = """examples:
  reference --dump ref/
  reference HuggingFaceTB/SmolVLM-256M-Instruct --image photo.jpg --prompt "Describe it." --dump ref/
  reference ./checkpoint --inputs-from ours/ --floor q8 --dump ref/
  reference ./checkpoint --suite cases.json --taps ids,positions,argmax --dump goldens/"""


@dataclass
class Options:
    model: str | None = None
    revision: str | None = None
    prompt: str | None = None
    raw: bool = False
    image: list[Path] = field(default_factory=list)
    solid: tuple[int, int, int] | None = None
    size: tuple[int, int] | None = None
    none: bool = False
    video: Path | None = None
    fps: float | None = None
    max_frames: int | None = None
    messages: Path | None = None
    no_slices: bool = False
    downsample: str | None = None
    inputs_from: Path | None = None
    suite: Path | None = None
    dump: str | None = None  # kept as typed, for the line that reports it
    taps: TapSet = field(default_factory=TapSet)
    rows_argmax: bool = False
    decode: int = 0
    floor: tuple[str, ...] = _DEFAULT_FLOORS
    weights: list[Path] = field(default_factory=list)
    reports_weights: bool = True  # no flag: the worker is silent about weights that were reported before
    fault: list[str] = field(default_factory=list)
    device: str = "cpu"
    tower_mask: str = "auto"
    weight_budget: int | None = None
    trust_remote_code: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(re.sub(r"^argument (\S+): (?=wants)", r"\1 ", message) + " (see reference --help)")


def parse(arguments: Sequence[str]) -> Options:
    options = _parser().parse_args(arguments, Options())
    if options.weights and options.floor is _DEFAULT_FLOORS:  # built-in floors would allow for other weights
        options.floor = FLOORS[1:]
    if options.fault:  # a faulty run stands for a port, and a port has no floors
        options.floor = ()
    if options.suite is None:  # the cases of a suite bring flags of their own
        check(options)
    return options


def check(options: Options) -> None:
    """Refuses flags that contradict each other."""
    pictures = ["image", "solid", "video"]
    conflicts = {
        "none": pictures,
        "messages": ["prompt", "raw", "none", *pictures],
        "inputs_from": ["prompt", "raw", "none", "messages", *pictures],
    }
    for name, others in conflicts.items():
        for other in others:
            if _is_given(options, name) and _is_given(options, other):
                raise InputError(f"{_flag(name)} can't be used with {_flag(other)}")
    for name, needed in {"size": "solid", "fps": "video", "max_frames": "video"}.items():
        if _is_given(options, name) and not _is_given(options, needed):
            raise InputError(f"{_flag(name)} needs {_flag(needed)}")
    if options.dump == "":
        raise InputError("--dump wants a folder")
    if options.dump and options.inputs_from and _would_replace(Path(options.dump), options.inputs_from):
        raise InputError("--dump would replace the dump that --inputs-from reads; give it another folder")


def _would_replace(folder: Path, source: Path) -> bool:
    if source.is_file():  # an archive that lies among other files has no taps beside it to lose
        return folder.resolve() == source.resolve().parent and any(is_tap(file.stem) for file in folder.iterdir())
    return folder.resolve() == source.resolve()


def _is_given(options: Options, name: str) -> bool:
    return getattr(options, name) not in (None, False, [])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="reference",
        usage="reference [MODEL] [INPUT] [--dump DIR] [--taps SET] [--rows-argmax] [--decode N] [--floor LIST]",
        description="Runs a model as transformers defines it, in f32, and dumps it: the ground truth for compare.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a folder or a Hugging Face id (default: built in)")
    parser.add_argument("-V", "--version", action="version", version=f"reference {__version__}")

    add = parser.add_argument_group("input").add_argument
    add("--prompt", metavar="TEXT", help="one user turn, after the pictures")
    add("--raw", action="store_true", help="skip the chat template")
    add("--image", metavar="FILE", type=Path, action="append", help="a picture; repeatable")
    add("--solid", metavar="R,G,B", type=_colour, help="a picture of one colour")
    add("--size", metavar="HxW", type=_size, help="the size of --solid (default: 448x448)")
    add("--none", action="store_true", help="no picture")
    add("--video", metavar="FILE", type=Path, help="a folder of frames, a GIF, or any file that ffmpeg reads")
    add("--fps", metavar="RATE", type=_rate, help="frames to take per second of --video (default: 1)")
    add("--max-frames", metavar="N", type=_positive, help="thin --video evenly to this many frames (default: 32)")
    add("--messages", metavar="FILE", type=Path, help="an OpenAI-style chat request")
    add("--no-slices", action="store_true", help="keep only the overview of each picture")
    add("--downsample", choices=["16x", "4x"], help="for MiniCPM-V 4.6 and 4.7 (default: the checkpoint's)")
    add("--inputs-from", metavar="DUMP", type=Path, help="run the layers on a dump's ids, positions and image rows")
    add("--suite", metavar="FILE", type=Path, help="run a list of cases, each into a sub-folder of --dump")

    add = parser.add_argument_group("output").add_argument
    add("--dump", metavar="DIR", help="write the taps there, replacing an earlier dump")
    add("--taps", metavar="SET", type=_taps, help="inputs, layers (default), all, or globs such as ids,layer.*.out")
    add("--rows-argmax", action="store_true", help="print the next-token choice at every prompt row")
    add("--decode", metavar="N", type=_steps, help="run N greedy steps and print the text")
    add(
        "--floor", metavar="LIST", type=_floors, help="measure noise at f16, bf16 (default), q8, int8, fp8, q4; or none"
    )

    add = parser.add_argument_group("how to run").add_argument
    add("--revision", metavar="REV", help="the branch, tag or commit of a Hugging Face id (default: main)")
    add("--device", type=_device, help="cpu (default), cuda[:N], xpu[:N], mps, or auto to spread over all GPUs")
    add("--tower-mask", choices=["auto", "always", "never"], help="mask the padding in MiniCPM-V 2.5 to 4.5's tower")
    add("--weights", metavar="PATH", type=Path, action="append", help="check and use an engine's weights; repeatable")
    add("--fault", metavar="TEXT", action="append", help="make the mistake that a cause names; repeatable")
    add("--weight-budget", metavar="MB", type=_positive, help="widen a model larger than this a layer at a time")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the checkpoint")

    shtab.add_argument_to(parser, "--completions", help="print a completion script for a shell")
    for action in parser._actions:
        if action.metavar in ("MODEL", "FILE", "PATH", "DIR", "DUMP"):
            vars(action)["complete"] = shtab.FILE
    return parser


def _numbers(text: str, pattern: str, limits: range, wanted: str) -> list[int]:
    """The numbers that stand for each N in `pattern`."""
    match = re.fullmatch(pattern.replace("N", " *([0-9]{1,12}) *"), text)
    if match is None or any(int(number) not in limits for number in match.groups()):
        raise argparse.ArgumentTypeError(f"wants {wanted}")
    return [int(number) for number in match.groups()]


def _colour(text: str) -> tuple[int, ...]:
    return tuple(_numbers(text, "N,N,N", range(256), "three numbers from 0 to 255, such as 0,0,255"))


def _size(text: str) -> tuple[int, int]:
    height, width = _numbers(text, "N[xX]N", range(1, 10**12), "a height and a width, such as 480x640")
    if height * width > MAX_PIXELS:
        raise argparse.ArgumentTypeError(f"wants at most {MAX_PIXELS:,} pixels")
    return height, width


def _steps(text: str) -> int:
    return _numbers(text, "N", range(2**31), "a number of steps")[0]


def _positive(text: str) -> int:
    return _numbers(text, "N", range(1, 2**31), "a whole number above 0")[0]


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0.001 <= rate <= 1000:
        raise argparse.ArgumentTypeError("wants a number of frames per second from 0.001 to 1000")
    return rate


def _taps(text: str) -> TapSet:
    try:
        return TapSet.parse(text)
    except ValueError as error:
        raise InputError(str(error)) from error


def _floors(text: str) -> tuple[str, ...]:
    floors = [] if text == "none" else [precision_of(word.strip()) for word in text.split(",")]
    if not set(floors) <= set(FLOORS):
        raise argparse.ArgumentTypeError(f"wants none, or some of {','.join(FLOORS)}")
    return tuple(dict.fromkeys(filter(None, floors)))


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|auto|mps|(cuda|xpu)(:(0|[1-9][0-9]?))?", text):
        raise argparse.ArgumentTypeError("wants cpu, cuda, cuda:N, xpu, xpu:N, mps or auto")
    return text
