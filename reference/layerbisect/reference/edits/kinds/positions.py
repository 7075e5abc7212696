"""Rope tables or position embeddings that are made for the wrong positions, or laid out in another way."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..edit import Choice, Fault, Offset, Parameter, Plainness, Rows, Scale, scale_around
from ..offers import Offers, Wording
from ..patches import Patches, named_arguments, with_arguments
from ..places import is_position_table
from ..rotaries import AroundRotary, rotaries, with_positions, wrap_rotaries

_FIX = "Give {site} the positions that the model uses. They may be right in the dump, and wrong where they are used."
_OF_DECODING = "decode-positions-"


@dataclass(frozen=True)
class _Rule:
    wording: Wording
    parameter: Parameter
    move: Callable[[Tensor, Any], Tensor]  # (positions, value)
    needs_planes: bool = False  # only for a rope with a position on each of several axes


def _rule(kind: str, what: str, parameter: Parameter, move: Any, needs_planes: bool = False) -> _Rule:
    wording = Wording(f"positions-{kind}", Plainness.MODULE + 6, what, _FIX, needs_all_rows=kind == "by-token")
    return _Rule(wording, parameter, move, needs_planes)


def _counting(positions: Tensor, _: None) -> Tensor:
    return (positions[..., :1] + torch.arange(positions.shape[-1], device=positions.device)).expand_as(positions)


def _by_token(positions: Tensor, _: None) -> Tensor:
    return positions.movedim(0, -1).reshape(positions.shape)


def _is_image(positions: Tensor) -> Tensor:
    is_image = (positions != positions[:1]).any(0)
    is_image[..., :-1] |= is_image[..., 1:].clone()  # a picture's first patch has the same position on all axes
    return is_image


def _text_on_first_axis(positions: Tensor, _: None) -> Tensor:
    return torch.cat([positions[:1], positions[1:] * _is_image(positions)])


@dataclass
class _Carried:
    """A mistake that the decode steps go on from. `in_prompt` gives the prompt's positions, and the steps' shift."""

    in_prompt: Callable[[Tensor, Any], tuple[Tensor, int]]
    shift: int = 0

    def __call__(self, positions: Tensor, value: Any) -> Tensor:
        if positions.min() > 0:
            return positions + self.shift
        moved, self.shift = self.in_prompt(positions, value)
        return moved


_SPANS = ("one", "height", "width", "rows")


def _after_pictures(positions: Tensor, span: str) -> tuple[Tensor, int]:
    """Moves all that follows a picture, as if it took another number of positions than its longest axis has."""
    moved = positions.clone()
    edges = functional.pad(_is_image(positions)[0].int(), (1, 1)).diff().nonzero()
    for start, end in edges.view(-1, 2).tolist():
        picture = positions[..., start:end].flatten(1)
        sizes = (picture.amax(1) - picture.amin(1) + 1).tolist()
        moved[..., end:] += dict(zip(_SPANS, (1, *sizes[-2:], end - start), strict=True))[span] - max(sizes)
    return moved, int((moved - positions)[0, 0, -1])


def _in_decoding(kind: str, what: str, start: Callable[[int], int], needs_planes: bool = False) -> _Rule:
    """Moves the positions of decode steps, so that they go on from `start(rows of the prompt)`."""

    def in_prompt(positions: Tensor, _: None) -> tuple[Tensor, int]:
        return positions, start(positions.shape[-1]) - int(positions.max()) - 1

    wording = Wording(f"{_OF_DECODING}{kind}", Plainness.MODULE + 4, what, _FIX)
    return _Rule(wording, None, _Carried(in_prompt), needs_planes)


_SCALED = _rule("scaled", "multiplies the positions by {value} in {site}", scale_around(1.0, 0.25, 0.125), torch.mul)
_SHIFTED = _rule("shifted", "adds {value} to the positions in {site}", Offset(), torch.add)
_RULES = [
    _SCALED,
    _SHIFTED,
    _rule("wrapped", "restarts the positions at 0 every {value} rows in {site}", Rows(), torch.remainder),
    _rule("restarted", "restarts the positions once, at {value}, in {site}", Rows(), lambda p, n: p - n * (p >= n)),
    _rule("stuck", "stops counting positions at {value} in {site}", Rows(), lambda p, n: p.clamp(max=n)),
    _rule("gap", "skips position {value} in {site}", Rows(), lambda p, n: p + (p >= n)),
    _rule("negated", "turns the other way in {site}, as with negative positions", None, lambda p, _: -p),
    _in_decoding("restarted", "counts the decode steps from 0 in {site}", lambda _: 0),
    _in_decoding("by-row", "gives a decode step its row for a position in {site}", lambda rows: rows, True),
    _rule("flat", "counts a picture's rows like text in {site}", None, _counting, True),
    _rule(
        "one-axis", "uses the first axis' position for all axes in {site}", None, lambda p, _: p[:1].expand_as(p), True
    ),
    _rule(
        "transposed", "exchanges height and width in {site}", None, lambda p, _: p[[*range(len(p) - 2), -1, -2]], True
    ),
    _rule("by-token", "reads positions axis by axis that are stored token by token, in {site}", None, _by_token, True),
    _rule("first-axis", "gives text a position on the first axis alone in {site}", None, _text_on_first_axis, True),
    _rule(
        "after-picture",
        "lets a picture take another number of positions in {site} ({value})",
        Choice(_SPANS),
        _Carried(_after_pictures),
        True,
    ),
]
_LAYOUT = Wording(
    "rope-table-layout",
    Plainness.MODULE + 6,
    "lays out the rope's cos and sin for the other pairing of channels than it rotates",
    "Repeat the frequencies as the rotation pairs the channels: in neighbours (2i, 2i+1), or in halves (i, i+n/2).",
)
_AXES = Wording(
    "rope-axes",
    Plainness.MODULE + 6,
    "gives the rope's frequencies to time, height and width {value}",
    "Assign the frequencies to the axes as the model's rope does with `mrope_section`.",
)
_AXIS_ORDERS = ("in-sections", "in-turns")


def offer(offers: Offers) -> None:
    trace, places = offers.trace, offers.places
    for module in trace.calls:
        if is_position_table(places, module):
            _offer_rules(offers, module, [rule for rule in _RULES if rule is not _SCALED and not rule.needs_planes])
    for module in trace.layers:
        if module in trace.model.layers and rotaries(trace.model) and module in trace.layers_with_rope:
            # A rope sees only distances, so a shift of all rows changes nothing.
            rules = [rule for rule in _rules_of_rope(trace.model) if rule is not _SHIFTED or offers.is_decoding]
            _offer_rules(offers, module, rules, site="the layer's rope")
            offers.add(_LAYOUT, module)
            if _has_planes(trace.model):
                offers.add(_AXES, module, "", Choice(_AXIS_ORDERS))


def fault_that_gives(model: Any, expected: Tensor, found: Tensor, prompt_rows: int) -> Fault | None:
    """The edit of the rope that turns the model's positions into a port's: planes x rows, decode steps included."""
    first = int((expected != found).any(0).int().argmax())
    right, wrong, rules = int(expected[0, first]), int(found[0, first]), _rules_of_rope(model)
    calls = expected[:, None].tensor_split(list(range(prompt_rows, expected.shape[1])), -1)
    guesses: list[tuple[_Rule, int | str | None]] = [(rule, None) for rule in rules if rule.parameter is None]
    guesses += [(rule, name) for rule in rules if isinstance(rule.parameter, Choice) for name in rule.parameter.names]
    if first < prompt_rows:  # a count that starts with the decode steps would hold for this prompt alone
        guesses += [(rule, rows) for rule in rules if rule.parameter == Rows() for rows in (right, wrong) if rows > 0]
    for rule, value in guesses:
        move = copy(rule.move)
        if torch.equal(torch.cat([move(call, value) for call in calls], -1)[:, 0], found):
            return Fault(f"{rule.wording.kind}:layer", None if value is None else str(value))
    return None


def _has_planes(model: Any) -> bool:
    return any(hasattr(rotary, "mrope_section") for rotary in rotaries(model))


def _rules_of_rope(model: Any) -> list[_Rule]:
    return [rule for rule in _RULES if rotaries(model) and (_has_planes(model) or not rule.needs_planes)]


def _offer_rules(offers: Offers, module: Any, rules: list[_Rule], site: str = "{site}") -> None:
    for rule in rules:
        if rule.wording.kind.startswith(_OF_DECODING) and not offers.is_decoding:
            continue
        what, fix = (text.replace("{site}", site) for text in (rule.wording.what, rule.wording.fix))
        offers.add(replace(rule.wording, what=what, fix=fix), module, "", rule.parameter)


def _move(rule: _Rule, patches: Patches, fault: Fault) -> None:
    value: float | str | None = None
    if rule.parameter is None:
        fault.no_value()
    elif isinstance(rule.parameter, Choice):
        value = fault.choice(rule.parameter.names)
    elif isinstance(rule.parameter, Scale):
        value = fault.number()
    else:
        value = fault.whole(1) if isinstance(rule.parameter, Rows) else fault.whole()

    move, modules = copy(rule.move), patches.places.find(fault, fault.target)  # a move may remember the prompt

    def moved(positions: Tensor) -> Tensor:
        return move(positions, value) if positions.ndim == 3 or not rule.needs_planes else positions

    def moved_within(table: Any, positions: Tensor) -> Tensor:
        return moved(positions).long().clamp(0, table.num_embeddings - 1)

    if not is_position_table(patches.places, modules[0]):
        return edit_tables(patches, fault, with_positions(moved))
    for table in modules:
        patches.wrap(table, partial(with_positions(partial(moved_within, table)), table))


def _with_other_layout(_: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A table holds each frequency twice: in neighbouring channels, or once in each half."""

    def rearranged(table: Tensor) -> Tensor:
        is_in_halves = torch.equal(*table.chunk(2, -1))
        return torch.unflatten(table, -1, (2, -1) if is_in_halves else (-1, 2)).mT.flatten(-2)

    return tuple(map(rearranged, forward(*args, **kwargs)))


def _with_other_axes(in_turns: bool, rotary: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Makes the tables for each axis alone, and picks the axis of each frequency anew."""
    planes, counts = named_arguments(rotary, args, kwargs)["position_ids"], torch.tensor(rotary.mrope_section)
    calls = [with_arguments(rotary, args, kwargs, {"position_ids": plane.expand_as(planes)}) for plane in planes]
    tables = [torch.stack(each, -1) for each in zip(*(forward(*call[0], **call[1]) for call in calls), strict=True)]
    axes, index = torch.arange(len(counts)).repeat_interleave(counts), torch.arange(int(counts.sum()))
    if in_turns:
        axes = torch.where(index // len(counts) < counts[index % len(counts)], index % len(counts), 0)
    axes = axes.repeat(2) if torch.equal(*tables[0].chunk(2, -2)) else axes.repeat_interleave(2)
    return tuple(table[..., torch.arange(len(axes)), axes] for table in tables)


def _lay_out_tables(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    edit_tables(patches, fault, _with_other_layout)


def _assign_axes(patches: Patches, fault: Fault) -> None:
    in_turns = fault.choice(_AXIS_ORDERS) == _AXIS_ORDERS[1]
    edit_tables(patches, fault, partial(_with_other_axes, in_turns))


def edit_tables(patches: Patches, fault: Fault, around: AroundRotary) -> None:
    if fault.target != "layer":
        raise fault.error("wants the target `layer`")
    wrap_rotaries(patches, fault, around)


MAKERS: dict[str, Callable[[Patches, Fault], None]] = {
    **{rule.wording.kind: partial(_move, rule) for rule in _RULES},
    _LAYOUT.kind: _lay_out_tables,
    _AXES.kind: _assign_axes,
}
