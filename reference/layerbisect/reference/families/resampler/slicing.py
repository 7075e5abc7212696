"""Cuts pictures into crops, and writes the text that stands for them."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor


@dataclass(frozen=True)
class Slicing:
    """The settings in preprocessor_config.json, under their own names."""

    max_slice_nums: int = 9
    scale_resolution: int = 448
    patch_size: int = 14
    use_image_id: bool = False
    image_feature_size: int = 64
    im_start: str = "<image>"
    im_end: str = "</image>"
    slice_start: str = "<slice>"
    slice_end: str = "</slice>"
    im_id_start: str = "<image_id>"
    im_id_end: str = "</image_id>"
    unk: str = "<unk>"
    norm_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    norm_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    @classmethod
    def read(cls, settings: dict[str, Any]) -> "Slicing":
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def cut(self, image: Image.Image, sliced: bool) -> tuple[list[Image.Image], tuple[int, int]]:
        """The overview and then the slices, and the slices' rows and columns."""
        # MiniCPM-V 4.6 has the same arithmetic. In 4x mode it rounds to two of its patches, so it gets half of ours.
        sizes: Any = transformers.MiniCPMV4_6ImageProcessor()
        fit = (self.scale_resolution, self.patch_size // 2, "4x")
        size = image.height, image.width
        grid = sizes.get_sliced_grid(size, self.max_slice_nums if sliced else 1, self.scale_resolution)
        overview = _resized(image, sizes.find_best_resize(size, *fit, allow_upscale=grid is None))
        if grid is None:
            return [overview], (0, 0)
        rows, columns = grid
        canvas = _resized(image, sizes.get_refine_size(size, grid, *fit, allow_upscale=True))
        height, width = canvas.height // rows, canvas.width // columns
        corners = [(x * width, y * height) for y in range(rows) for x in range(columns)]
        return [overview, *(canvas.crop((x, y, x + width, y + height)) for x, y in corners)], (rows, columns)

    def strip(self, crop: Image.Image) -> Tensor:
        """The crop's patches side by side, in reading order: 3 x patch x (patch * count)."""
        mean, std = (np.asarray(values, np.float32) for values in (self.norm_mean, self.norm_std))
        pixels = torch.from_numpy((np.asarray(crop).astype(np.float32) / 255 - mean) / std)
        return torch.cat(pixels.permute(2, 0, 1).split(self.patch_size, dim=1), dim=-1)

    def text(self, number: int | None, rows: int, columns: int, marks_each_slice: bool) -> str:
        """What stands for one picture. `number` goes into its id tag."""
        pads = self.unk * self.image_feature_size
        overview = self.im_start + pads + self.im_end
        if marks_each_slice:
            slices = "\n".join([(self.slice_start + pads + self.slice_end) * columns] * rows)
        else:
            slices = self.slice_start + "\n".join([overview * columns] * rows) + self.slice_end if rows else ""
        has_tag = self.use_image_id and marks_each_slice and number is not None
        return (f"{self.im_id_start}{number}{self.im_id_end}" if has_tag else "") + overview + slices


def _resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size[::-1], Image.Resampling.BICUBIC)
