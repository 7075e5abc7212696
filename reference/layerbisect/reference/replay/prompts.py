"""What the model is fed in a replay: the reference's request, or the port's own ids and positions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calls import Calls
from ..errors import InputError, blame, notice
from ..given import Given
from ..messages import Chat
from ..options import Options
from ..pictures import open_picture
from ..prompt import Prompt
from ..request import Request
from ..session import Session
from ..video import Video
from .channel import Message
from .dumps import Taps


@dataclass(frozen=True)
class Course:
    """A prompt, and the tokens that are fed after it."""

    prompt: Prompt
    decode_ids: list[int]
    decode_positions: Tensor | None = None
    is_the_references: bool = True  # whether a healthy run of the prompt must give the reference's taps

    def run(self, calls: Calls, with_decode: bool) -> Iterator[Any]:
        """The model's output for each call."""
        yield calls.prefill()
        for step, token in enumerate(self.decode_ids if with_decode else []):
            positions = None if self.decode_positions is None else self.decode_positions[:, step : step + 1]
            yield calls.decode([token], positions)


def courses(session: Session, opening: Message, dumps: list[Taps]) -> tuple[Course | None, Course | None]:
    """Those for the tower's steps and for the text model's, as far as there are any. They are one wherever possible.

    Image rows that the tower can't make are taken from the first of `dumps` that has them.
    """
    ids, decode_ids, family = torch.tensor(opening["ids"], dtype=torch.long), opening["decode_ids"], session.family
    has_same_ids = opening["ids"] == opening["reference_ids"]
    requested = _requested(session, opening)
    if not len(ids) or not all(0 <= token < family.vocabulary for token in [*opening["ids"], *decode_ids]):
        return Course(requested, []) if requested else None, None

    planes = torch.tensor(opening["positions"]).T if opening["positions"] else None
    is_the_references = has_same_ids and not opening["has_own_positions"]
    if requested and has_same_ids:
        prompt = requested
    elif family.image_rows(ids).any():
        prompt, is_the_references = _without_pictures(session, ids, planes, dumps), False
    else:
        prompt = Prompt(ids, torch.zeros_like(ids, dtype=torch.bool))
    # A reference that was itself given its positions keeps them.
    if planes is not None and (not is_the_references or opening["request"].get("inputs_from")):
        prompt = replace(prompt, positions=planes[:, : len(ids)])
        text = Course(prompt, decode_ids, planes[:, len(ids) :], is_the_references)
    else:
        text = Course(prompt, decode_ids, None, is_the_references)
    if requested is None:
        return None, text
    return (text if prompt is requested else Course(requested, [])), text


def _requested(session: Session, opening: Message) -> Prompt | None:
    """The reference's prompt, if its dump says what it was asked and kept the pictures."""
    described = opening["request"]
    if not opening["pictures"] or (described.get("prompt") is None and not described.get("messages")):
        return None
    try:
        with blame("its manifest describes no valid request"):
            prompt = session.prepare(_request(described, [Path(path) for path in opening["pictures"]]))
    except InputError as error:
        notice(f"the replays do without the reference's request: {error}")
        return None
    asked, answered = opening["reference_ids"][: len(prompt.ids)], opening["reference_ids"][len(prompt.ids) :]
    return prompt.followed_by(answered) if prompt.ids.tolist() == asked else None  # as a server answered


def _request(described: Message, files: list[Path]) -> Request:
    options = Options(raw=described["raw"], no_slices=described["no_slices"], downsample=described["downsample"])
    pictures, video = list(map(open_picture, files)), None
    if clip := described.get("video"):
        first_frame = len(pictures) - len(clip["samples"])
        pictures, video = pictures[:first_frame], Video(pictures[first_frame:], **clip)
    chat = described.get("messages")
    conversation = chat and Chat(chat["messages"], chat.get("tools"), chat.get("chat_template_kwargs") or {})
    return Request(options, described["prompt"] or "", pictures, video, conversation)


def _without_pictures(session: Session, ids: Tensor, planes: Tensor | None, dumps: list[Taps]) -> Prompt:
    taps = {"ids": ids.numpy(), "positions": np.arange(len(ids)) if planes is None else planes[:, : len(ids)].numpy()}
    size = int(session.family.image_rows(ids).sum()) * session.family.width
    for tap in ("pooled", *(f"deepstack.{index}" for index in range(session.family.deepstack_sets()))):
        if dump := next((dump for dump in dumps if dump.size(tap) == size), None):
            taps[tap] = dump.rows(tap).flatten().nan_to_num(0, 0, 0).numpy()
    return session.prepare(Request(Options(), given=Given(Path("the port's dump"), taps)))
