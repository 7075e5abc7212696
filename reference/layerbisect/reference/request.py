"""What the model is asked: the flags turned into a conversation, pictures and frames."""

from dataclasses import asdict, dataclass, field
from typing import Any

from . import builtin
from .checkpoint import Checkpoint
from .errors import InputError, notice
from .given import Given, read_given
from .messages import Chat, read_chat
from .options import Options
from .pictures import Picture, open_picture, solid_picture
from .video import DEFAULT_FPS, DEFAULT_MAX_FRAMES, Video, open_video

_DOWNSAMPLING = ("minicpmv4_6", "minicpmv4_7")
_LARGEST_GROUP = {"V 4.5": 6}  # of frames that the temporal resampler takes at once


@dataclass(frozen=True)
class Request:
    options: Options
    text: str = ""
    pictures: list[Picture] = field(default_factory=list)
    video: Video | None = None
    conversation: Chat | None = None
    given: Given | None = None

    @property
    def frames(self) -> list[Picture]:
        return self.video.frames if self.video else []

    def chat(self) -> Chat:
        """The conversation of --messages, or else one user turn: the pictures, the video, the text."""
        media = [{"type": "image"} for _ in self.pictures] + ([{"type": "video"}] if self.video else [])
        return self.conversation or Chat([{"role": "user", "content": [*media, {"type": "text", "text": self.text}]}])

    def describe(self, files: list[str]) -> dict[str, Any]:
        """The manifest's `request`. `files` are the dump's copies of the pictures, then of the frames."""
        options = self.options
        described: dict[str, Any] = {
            "prompt": None if self.conversation or self.given else self.text,
            "raw": options.raw,
            "no_slices": options.no_slices,
            "pictures": files,
            "downsample": options.downsample,
            "inputs_from": str(self.given.path.resolve()) if self.given else None,
        }
        if self.conversation:
            described["messages"] = asdict(self.conversation)
        if self.video:
            described["video"] = {"fps": self.video.fps, "samples": self.video.samples, "group": self.video.group}
        return described


def read_request(options: Options, checkpoint: Checkpoint) -> Request:
    if options.downsample and checkpoint.architecture not in _DOWNSAMPLING:
        raise InputError(f"--downsample is for MiniCPM-V 4.6 and 4.7, and this model is {checkpoint.architecture}")
    if options.inputs_from:
        return Request(options, given=read_given(options.inputs_from))
    if options.messages:
        chat, pictures = read_chat(options.messages)
        request = Request(options, pictures=pictures, conversation=chat)
    else:
        request = Request(options, _text(options), _pictures(options, checkpoint), _video(options, checkpoint))
    if (request.pictures or request.video) and not checkpoint.has_tower:
        raise InputError(f"{checkpoint.name}: is a text-only model, so it takes no picture or video")
    return request


def _text(options: Options) -> str:
    if options.prompt is None:
        notice("no --prompt: using the built-in one")
        return builtin.PROMPT.read_text().removesuffix("\n")
    if any("\ud800" <= letter <= "\udfff" for letter in options.prompt):
        raise InputError("--prompt is not valid UTF-8")
    return options.prompt


def _pictures(options: Options, checkpoint: Checkpoint) -> list[Picture]:
    pictures = [open_picture(path) for path in options.image]
    if options.solid:
        pictures.append(solid_picture(options.solid, options.size))
    if pictures or options.prompt is not None or options.none or options.video or not checkpoint.has_tower:
        return pictures
    notice("no picture: using the built-in one (--none for no picture)")
    return [open_picture(builtin.PICTURE)]


def _video(options: Options, checkpoint: Checkpoint) -> Video | None:
    if options.video is None:
        return None
    largest_group = _LARGEST_GROUP.get(checkpoint.generation or "", 1)
    return open_video(
        options.video, options.fps or DEFAULT_FPS, options.max_frames or DEFAULT_MAX_FRAMES, largest_group
    )
