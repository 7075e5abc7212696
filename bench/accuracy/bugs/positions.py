"""Other positions. Each fault comes twice: in the `positions` tap, and only inside the engine."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..port import Port
from .chunks import draw_chunk
from .registry import EVERY, PICTURED, Draw, bug

Change = Callable[[Tensor], Tensor]
Maker = Callable[[Port, Draw], Change]


def positions_bug(fault: str, models: tuple[str, ...]) -> Callable[[Maker], Maker]:
    def register(make: Maker) -> Maker:
        bug(fault, models)(lambda port, draw: port.edit("positions", make(port, draw)))
        bug(f"{fault}.inside", models)(lambda port, draw: port.edit("engine positions", make(port, draw)))
        return make

    return register


@positions_bug("positions-1d", PICTURED)
def one_dimensional(_: Port, __: Draw) -> Change:
    return _counted


@positions_bug("positions-hw-swapped", PICTURED)
def swapped(_: Port, __: Draw) -> Change:
    return lambda planes: planes[[0, 2, 1]]


@positions_bug("positions-shift-after-image", PICTURED)
def shifted(port: Port, draw: Draw) -> Change:
    offset: int = draw.value(*range(-8, 0), *range(1, 61))

    def change(planes: Tensor) -> Tensor:
        # All rows of a picture share one t, so a larger t is past that picture.
        pictures: Tensor = planes[0, : len(port.is_image)][port.is_image].unique()
        return planes + offset * (planes[0, :, None] > pictures).sum(1)

    return change


@positions_bug("positions-restart-per-chunk", EVERY)
def restarted(port: Port, draw: Draw) -> Change:
    chunk = draw_chunk(port, draw)
    counts = draw.form("counts from 0", "reads the first chunk's") == "counts from 0"

    def change(planes: Tensor) -> Tensor:
        rows = len(port.is_image)
        source = _counted(planes) if counts else planes
        return torch.cat([source[:, torch.arange(rows) % chunk], planes[:, rows:]], dim=1)

    return change


@positions_bug("decode-delta-lost", PICTURED)
def delta_lost(port: Port, _: Draw) -> Change:
    port.is_teacher_forced = True  # or rounding alone could change the first token, and leave no step to compare
    return lambda planes: torch.where(_counted(planes) < len(port.is_image), planes, _counted(planes))


def _counted(planes: Tensor) -> Tensor:
    return torch.arange(planes.shape[1]).expand(3, -1)
