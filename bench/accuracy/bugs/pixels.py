"""Other pixels."""

import torch
from PIL.Image import Resampling
from torch import Tensor
from transformers.utils import constants

from ..port import Port
from .registry import ANY_TOWER, PICTURED, Draw, bug

_STATISTICS = {
    "clip": (constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD),
    "imagenet": (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD),
    "none": ([0.0] * 3, [1.0] * 3),
}


@bug("pixel-bgr", ANY_TOWER)
def pixel_bgr(port: Port, _: Draw) -> None:
    port.edit("pixels", lambda pixels: pixels.reshape(len(pixels), 3, -1).flip(1).reshape(pixels.shape))


@bug("pixel-mean-std", ANY_TOWER)
def pixel_mean_std(port: Port, draw: Draw) -> None:
    mean, deviation = _STATISTICS[draw.value(*_STATISTICS)]
    port.swap(port.processor.image_processor, "image_mean", tuple(mean))
    port.swap(port.processor.image_processor, "image_std", tuple(deviation))


@bug("resize-filter", ANY_TOWER)
def resize_filter(port: Port, draw: Draw) -> None:
    name = draw.value("nearest", "bilinear", "lanczos")
    port.swap(port.processor.image_processor, "resample", Resampling[name.upper()])


@bug("exif-ignored", ANY_TOWER)
def exif_ignored(port: Port, _: Draw) -> None:
    port.turns_pictures_upright = False


@bug("patch-order", PICTURED)
def patch_order(port: Port, draw: Draw) -> None:
    side = port.processor.image_processor.patch_size

    def transposed(strip: Tensor) -> Tensor:
        return strip.reshape(3, side, -1, side).transpose(1, 3).reshape(strip.shape)

    def by_columns(strip: Tensor) -> Tensor:
        grids = port.processed["target_sizes"].tolist()
        crops = strip.reshape(3, side, -1, side).split([rows * columns for rows, columns in grids], dim=2)
        turned = [
            crop.unflatten(2, grid).transpose(2, 3).flatten(2, 3) for crop, grid in zip(crops, grids, strict=True)
        ]
        return torch.cat(turned, dim=2).reshape(strip.shape)

    def frames_first(patches: Tensor) -> Tensor:
        return patches.reshape(len(patches), 3, -1, side * side).transpose(1, 2).flatten(1)

    def channels_last(patches: Tensor) -> Tensor:
        return patches.reshape(len(patches), 3, -1).transpose(1, 2).flatten(1)

    orders = (
        {"transposed": transposed, "by columns": by_columns}
        if port.is_minicpm
        else {"frames first": frames_first, "channels last": channels_last}
    )
    port.edit("pixels", orders[draw.form(*orders)])
