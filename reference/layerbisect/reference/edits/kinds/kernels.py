"""Mistakes of a kernel that are the same in every call: rows past its launch grid, and zero points off by one."""

from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

from ..edit import Choice, Fault, Plainness, Rows
from ..offers import Offers, Wording, worded
from ..patches import Patches
from ..trace import is_float
from .modules import edit_output

_UNWRITTEN = Wording(
    "rows-unwritten",
    Plainness.MODULE + 6,
    "writes only the first {value} rows of the output of {site} in each call, and leaves zeros in the rest",
    "Launch the kernel of {site} over all rows: look for a cap on its grid, or a number of tiles that is rounded down.",
    is_rare=True,
)
_ZERO_POINTS = Wording(
    "zero-points-shifted",
    Plainness.WEIGHT + 6,
    "reads the 4-bit zero points of {site} off by one ({value}: group size, range, and levels added to each weight)",
    "Read the zero points as the file's format stores them: GPTQ v1 stores each less one, and v2 as it is.",
    is_rare=True,
)
_SHIFTS = tuple(map(",".join, product(("32", "64", "128"), ("symmetric", "asymmetric"), ("-1", "+1"))))
_STEPS = 15  # between the 16 levels of 4 bits


def offer(offers: Offers) -> None:
    for module, call in offers.trace.calls.items():
        place = offers.places.of[module]
        has_kernel = is_float(call.output) and not isinstance(module, nn.Dropout | nn.Identity)
        if has_kernel and place.path and len(call.output.shape) in (2, 3) and not offers.is_decoding:
            offers.add(_UNWRITTEN, module, "", Rows(spares_earlier_rows=True))
        if isinstance(module, nn.Linear) and place.layer is not None:
            # One kernel serves all matrices, or all of one block.
            shifts = tuple(shift for shift in _SHIFTS if module.in_features % _group_size(shift) == 0)
            for name, described in offers.places.groups(module).items() if shifts else ():
                edit = worded(_ZERO_POINTS, name, Choice(shifts), place.stack, site=described)
                offers.add_edit(edit, place.layers)


def _group_size(shift: str) -> int:
    return int(shift.partition(",")[0])


def _leave_rows(patches: Patches, fault: Fault) -> None:
    def first_rows(_: Any, __: Tensor, output: Tensor) -> Tensor:
        kept = output.clone()
        kept[..., written:, :] = 0
        return kept

    written = fault.whole(1)
    edit_output(patches, fault, first_rows)


def _shifted(shift: str, weight: Tensor) -> Tensor:
    _, kind, levels = shift.split(",")
    groups: Tensor = weight.unflatten(-1, (-1, _group_size(shift)))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    span = 2 * high.maximum(-low) if kind == "symmetric" else high - low
    return (groups + int(levels) * span / _STEPS).flatten(-2)


def _shift_zero_points(patches: Patches, fault: Fault) -> None:
    shift = fault.choice(_SHIFTS)
    modules = patches.places.find(fault, fault.target)
    matrices = [each for each in modules if isinstance(each, nn.Linear) and each.in_features % _group_size(shift) == 0]
    if not matrices:
        raise fault.error(f"{fault.target!r} has no matrix whose inputs split into groups of that size")
    for matrix in matrices:
        patches.edit_weight(matrix, "weight", partial(_shifted, shift))


MAKERS = {_UNWRITTEN.kind: _leave_rows, _ZERO_POINTS.kind: _shift_zero_points}
