"""What the tests share: the real programs, the fixtures, and a dump reader that uses none of our code."""

from .dumps import Dump, assert_match, row_errors
from .files import (
    DEFAULT_PICTURE,
    FAMILIES,
    MODELS,
    PHOTO,
    PORTRAIT,
    PROGRAMS,
    ROOT,
    VIDEO_FAMILIES,
    VISION_FAMILIES,
    download,
    edited_checkpoint,
    names,
    write_frames,
    write_json,
)
from .marks import sweep
from .programs import check, compare, probe, reference, reference_process, warm_check, warm_programs

__all__ = [
    "DEFAULT_PICTURE",
    "FAMILIES",
    "MODELS",
    "PHOTO",
    "PORTRAIT",
    "PROGRAMS",
    "ROOT",
    "VIDEO_FAMILIES",
    "VISION_FAMILIES",
    "Dump",
    "assert_match",
    "check",
    "compare",
    "download",
    "edited_checkpoint",
    "names",
    "probe",
    "reference",
    "reference_process",
    "row_errors",
    "sweep",
    "warm_check",
    "warm_programs",
    "write_frames",
    "write_json",
]
