"""Turns a request's pictures and frames into the text, strips and times that the model takes."""

import re
from dataclasses import dataclass, field

from PIL import Image
from torch import Tensor

from ...errors import InputError
from ...prompt import Crop
from ...request import Request
from ...video import Video
from .composition import NO_TIME
from .slicing import Slicing

PICTURE_MARK = "(<image>./</image>)"
VIDEO_MARK = "(<video>./</video>)"


@dataclass
class Layout:
    slicing: Slicing
    generation: str
    strips: list[Tensor] = field(default_factory=list)
    grids: list[tuple[int, int]] = field(default_factory=list)  # of each strip's patches
    times: list[list[int]] = field(default_factory=list)  # for each set of image rows, the times of its strips
    crops: list[Crop] = field(default_factory=list)

    def expand(self, text: str, request: Request) -> str:
        """Replaces the marks in `text`, collecting the crops that they stand for."""
        for mark, count in ((PICTURE_MARK, len(request.pictures)), (VIDEO_MARK, int(request.video is not None))):
            if count and text.count(mark) != count:
                raise InputError(f"the prompt has {text.count(mark)} of {mark}, but {count} were given to fill them")
        pictures = enumerate(request.pictures)
        pieces = re.split(f"({re.escape(PICTURE_MARK)}|{re.escape(VIDEO_MARK)})", text)
        for index, piece in enumerate(pieces):
            if piece == PICTURE_MARK and request.pictures:
                number, picture = next(pictures)
                pieces[index] = self._picture(number, picture.image, not request.options.no_slices)
            elif piece == VIDEO_MARK and request.video:
                pieces[index] = self._video(len(request.pictures), request.video)
        return "".join(pieces)

    def _picture(self, number: int, image: Image.Image, sliced: bool) -> str:
        crops, (rows, columns) = self.slicing.cut(image, sliced)
        for crop in crops:
            self._add(number, [crop], [NO_TIME])
        return self.slicing.text(number, rows, columns, marks_each_slice=self.generation != "V 2.5")

    def _video(self, first_number: int, video: Video) -> str:
        """Frames are never sliced, and have no id tag."""
        groups = range(0, len(video.frames), video.group)
        for first in groups:
            group = slice(first, first + video.group)
            overviews = [self.slicing.cut(frame.image, sliced=False)[0][0] for frame in video.frames[group]]
            tenths = [round(sample * 10 / video.fps) for sample in video.samples[group]]
            self._add(first_number + first, overviews, tenths if self.generation == "V 4.5" else [NO_TIME])
        return "\n".join([self.slicing.text(None, 0, 0, marks_each_slice=True)] * len(groups))

    def _add(self, number: int, crops: list[Image.Image], times: list[int]) -> None:
        patch = self.slicing.patch_size
        self.strips += map(self.slicing.strip, crops)
        self.grids += [(crop.height // patch, crop.width // patch) for crop in crops]
        self.times.append(times)
        self.crops.append(Crop(number, 1, self.slicing.image_feature_size, None))
