"""Samples the frames of a video. The rule is the same for every model; docs/inputs.md states it."""

import math
import re
import shutil
import subprocess
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO

from PIL import Image, ImageSequence

from .errors import InputError, blame
from .files import read_bytes
from .options import MAX_PIXELS
from .pictures import MAX_FILE_BYTES, Picture, opaque, open_image, open_picture

DEFAULT_FPS = 1.0
DEFAULT_MAX_FRAMES = 32
_FRAME_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".ppm")

# Given the ascending numbers of some samples, decodes those and no others.
Pick = Callable[[list[int]], Iterator[Picture]]


@dataclass(frozen=True)
class Video:
    frames: list[Picture]
    samples: list[int]  # frame i was taken at samples[i] / fps seconds
    fps: float
    group: int  # how many frames in a row share one set of image rows


def open_video(path: Path, fps: float, max_frames: int, largest_group: int) -> Video:
    """Takes a sample every 1 / `fps` seconds, then thins them evenly to `max_frames` groups."""
    count, pick = _source(path, fps)
    if count == 0:
        raise InputError(f"{path}: has no frames at {fps:g} a second; check the file, or raise --fps")
    group = min(math.ceil(count / max_frames), largest_group)
    kept = min(count, max_frames * group)
    samples = [(2 * index + 1) * count // (2 * kept) for index in range(kept)]
    frames: list[Picture] = []
    for frame in pick(samples):
        if frames and frame.image.size != frames[0].image.size:
            raise InputError(f"{path}: its frames differ in size")
        if kept * frame.image.height * frame.image.width > 4 * MAX_PIXELS:
            raise InputError(f"{path}: {kept} frames have more than {4 * MAX_PIXELS:,} pixels; lower --max-frames")
        frames.append(frame)
    return Video(frames, samples, fps, group)


def _source(path: Path, fps: float) -> tuple[int, Pick]:
    if path.is_dir():
        files = sorted(filter(_is_frame, path.iterdir()), key=_natural_order)
        return len(files), lambda samples: (open_picture(files[sample]) for sample in samples)
    if not path.is_file():
        raise InputError(f"{path}: is not a file or a folder of frames")
    with blame(str(path)), path.open("rb") as file:
        is_gif = file.read(4) == b"GIF8"
    if is_gif:
        return _gif(path, fps)
    # Decoding twice costs less than holding every frame of a long video.
    count = sum(1 for _ in _ffmpeg(path, fps))
    return count, lambda samples: (Picture(frame) for index, frame in enumerate(_ffmpeg(path, fps)) if index in samples)


def _is_frame(path: Path) -> bool:
    return path.suffix.lower() in _FRAME_SUFFIXES and not path.name.startswith(".")


def _natural_order(path: Path) -> tuple[str, str]:
    """Puts frame2 before frame10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path.name), path.name


def _gif(path: Path, fps: float) -> tuple[int, Pick]:
    gif = open_image(read_bytes(path, MAX_FILE_BYTES), str(path))
    with blame(f"{path}: can't be decoded"):
        # Viewers show a frame that states no delay for 100 ms.
        ends = list(accumulate(frame.info.get("duration") or 100 for frame in ImageSequence.Iterator(gif)))

    def pick(samples: list[int]) -> Iterator[Picture]:
        for sample in samples:
            with blame(f"{path}: can't be decoded"):
                gif.seek(min(bisect_right(ends, sample * 1000 / fps), len(ends) - 1))
                frame = opaque(gif)
            yield Picture(frame)

    return math.ceil(ends[-1] * fps / 1000), pick


def _ffmpeg(path: Path, fps: float) -> Iterator[Image.Image]:
    if shutil.which("ffmpeg") is None:
        raise InputError(f"{path}: only ffmpeg can decode this; install it, or give a GIF or a folder of frames")
    command = ["ffmpeg", "-nostdin", "-v", "error", "-protocol_whitelist", "file", "-i", f"file:{path}"]
    command += [
        "-map",
        "0:v:0",
        "-vf",
        f"fps={fps}:round=up",
        "-pix_fmt",
        "rgb24",
        "-c:v",
        "ppm",
        "-f",
        "image2pipe",
        "-",
    ]
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout is not None
            yield from _ppm_frames(process.stdout, path)
        if process.returncode != 0:
            log.seek(0)
            raise InputError(f"{path}: ffmpeg can't decode it: {log.readline().decode(errors='replace').strip()}")


def _ppm_frames(stream: IO[bytes], path: Path) -> Iterator[Image.Image]:
    while stream.readline() == b"P6\n":
        with blame(f"{path}: ffmpeg stopped within a frame"):
            width, height = map(int, stream.readline().split())
            stream.readline()
            frame = Image.frombytes("RGB", (width, height), stream.read(3 * width * height))
        yield frame
