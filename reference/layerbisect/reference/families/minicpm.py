"""MiniCPM-V 4.6 and 4.7: an overview, then slices."""

from dataclasses import replace
from typing import Any

from ..prompt import WHOLE, Crop, Prompt, cells
from ..request import Request
from .vision import VisionFamily


class MiniCPM(VisionFamily):
    patch_axis = -1

    def prepare(self, request: Request) -> Prompt:
        prompt = super().prepare(request)
        return replace(prompt, inputs=prompt.inputs | {"downsample_mode": self._downsample(request)})

    def processor_options(self, request: Request) -> dict[str, dict[str, Any]]:
        options: dict[str, Any] = {"downsample_mode": self._downsample(request)}
        if request.options.no_slices:
            options["max_slice_nums"] = 1
        return {"images_kwargs": options, "videos_kwargs": options.copy()}

    def crops(self, request: Request, prompt: Prompt) -> list[Crop]:
        merged = 2 if self._downsample(request) == "4x" else 4
        keys = [key for key in ("target_sizes", "target_sizes_videos") if key in prompt.inputs]
        grids = iter([grid for key in keys for grid in (prompt.inputs[key] // merged).tolist()])
        crops = []
        for index, picture in enumerate(request.pictures + request.frames):
            slicer = self.processor.image_processor if index < len(request.pictures) else self.processor.video_processor
            most = slicer.max_slice_nums if slicer.slice_mode and not request.options.no_slices else 1
            slices = slicer.get_sliced_grid(picture.image.size[::-1], most, slicer.scale_resolution) or (0, 0)
            for region, (rows, columns) in zip([WHOLE, *cells(*slices)], grids, strict=False):
                crops.append(Crop(index, rows, columns, region))
        return crops

    def _downsample(self, request: Request) -> str:
        return request.options.downsample or self.config.downsample_mode
