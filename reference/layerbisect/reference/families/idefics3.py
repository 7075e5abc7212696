"""Idefics3 and SmolVLM: tiles, then a global view."""

import math
from typing import Any

from ..prompt import WHOLE, Crop, Prompt, cells
from ..request import Request
from .vision import VisionFamily


class Idefics3(VisionFamily):
    patch_axis = 1

    def processor_options(self, request: Request) -> dict[str, dict[str, Any]]:
        pictures = {"do_image_splitting": False} if request.options.no_slices else {}
        return {"images_kwargs": pictures, "videos_kwargs": {}}

    def crops(self, request: Request, prompt: Prompt) -> list[Crop]:
        side = math.isqrt(self.processor.image_seq_len)
        options = self.processor_options(request)["images_kwargs"]
        crops = []
        for index, picture in enumerate(request.pictures):
            size = picture.image.height, picture.image.width
            count, rows, columns = self.processor.image_processor.get_number_of_image_patches(*size, options)
            crops += [
                Crop(index, side, side, region) for region in [*(cells(rows, columns) if count > 1 else []), WHOLE]
            ]
        return crops
