"""Other token ids."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..port import Port
from .registry import PICTURED, SLICED, Draw, bug


@bug("bos-doubled")
def bos_doubled(port: Port, _: Draw) -> None:
    port.edit("ids", lambda ids: torch.cat([ids[:1], ids]))


@bug("bos-missing")
def bos_missing(port: Port, _: Draw) -> None:
    port.edit("ids", lambda ids: ids[1:])


@bug("template-whitespace")
def template_whitespace(port: Port, draw: Draw) -> None:
    changes = {
        "newline after the prompt": lambda text: text + "\n",
        "space after the prompt": lambda text: text + " ",
        "no newline between turns": lambda text: text.replace(">\n<|im_start|>", "><|im_start|>").replace(">\nA", ">A"),
    }
    port.edit("text", changes[draw.form(*changes)])


@bug("slice-markers-missing", SLICED)
def slice_markers_missing(port: Port, _: Draw) -> None:
    config = port.model.config

    def without_markers(layout: Tensor) -> Tensor:
        ids = layout[0]
        between_slices = (ids.roll(1) == config.slice_end_id) & (ids.roll(-1) == config.slice_start_id)
        return layout[:, (ids != config.slice_start_id) & (ids != config.slice_end_id) & ~between_slices]

    port.edit("layout", without_markers)


@bug("slice-grid-swapped", SLICED)
def slice_grid_swapped(port: Port, draw: Draw) -> None:
    slicer = port.processor.image_processor
    choose_grid, write_markers = slicer.get_sliced_grid, port.processor.replace_image_token

    def swapped_markers(pictures: Any, **options: Any) -> Any:
        return write_markers(dict(pictures) | {"grids": [grid[::-1] for grid in pictures["grids"]]}, **options)

    if draw.form("in the cut", "in the markers only") == "in the cut":
        port.swap(slicer, "get_sliced_grid", lambda *size: (grid := choose_grid(*size)) and grid[::-1])
    else:
        port.swap(port.processor, "replace_image_token", swapped_markers)


@bug("image-row-count", PICTURED)
def image_row_count(port: Port, draw: Draw) -> None:
    pictures = port.processor.image_processor
    if port.is_minicpm:
        limit = draw.form("max_slice_nums", "scale_resolution")
        port.swap(pictures, limit, 1 if limit == "max_slice_nums" else pictures.scale_resolution * 3 // 4)
        return
    source: Any = sys.modules[type(pictures).__module__]
    fit, unit = source.smart_resize, pictures.patch_size * pictures.merge_size

    def one_column_less(*size: Any, **options: Any) -> tuple[int, int]:
        height, width = fit(*size, **options)
        return height, width - unit

    port.swap(source, "smart_resize", one_column_less)
