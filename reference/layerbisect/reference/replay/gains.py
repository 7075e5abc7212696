"""Pins an error to one module, by fitting gains or offsets to the channels or the rows that pass it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..edits.attention_calls import AttentionCalls
from ..edits.kinds.experts import mixing_weights
from ..edits.kinds.layouts import head_width
from ..edits.patches import Patches, named_arguments
from ..edits.places import is_norm, places_of
from ..errors import InputError
from .channel import Message
from .directions import best_directions
from .fits import BlockGains, ChannelGains, ChannelOffsets, Fit, NormsSpot, RowGains, Spot
from .keys import KeyGains
from .optimiser import GLANCE, THOROUGH, Optimiser
from .origin import find_origin
from .shapes import groupings

_MOST_SPOTS = 80  # a step with more spans several layers, and the user is told to dump those
_FINALISTS = 3
_FOR_KEYS = 120  # iterations
# The outputs of one matrix are often the inputs of the next. Fits this near, in the logarithm of the loss, are a tie.
_TIE = 0.05
# Gains on rows can't be tested on other rows, so each must answer for this many values of the output.
_VALUES_PER_ROW_GAIN = 8
_VALUES_PER_KEY_GAIN = 1.5  # these must explain nearly all of the error, which chance can't
_VALUES_PER_GAIN = 4  # with fewer, gains on a matrix would fit the rows that they see and no others
_SIDES = (16, 32, 64, 128)


class GainFitter:
    def __init__(self, optimiser: Optimiser) -> None:
        self._optimiser, self._step = optimiser, optimiser.step
        self._output_size = optimiser.output_shape.numel()

    def best(self, pattern: str) -> tuple[Message, Tensor]:
        """What was found, and the step's output with it. `pattern` is one of `Pattern` in explain/src/backend.rs."""
        if pattern == "origin":
            origin = find_origin(self._optimiser, self._passing())
            return {"site": origin.site, "shape": origin.shape}, self._optimiser.replay(origin.fit)
        *rivals, fit = [best_directions(self._optimiser)] if pattern == "directions" else self._tied(pattern)
        places = places_of(self._step.stage.model)
        site, head = places.of[fit.spot.module].path, head_width(places.parent.get(fit.spot.module))
        values = fit.gains.tolist() if isinstance(fit, ChannelGains) else []
        others = sorted({places.of[other.spot.module].path for other in rivals} - {site})
        found = {"site": site, "shape": fit.in_words(site, head), "alternatives": others, "values": values}
        return found, self._optimiser.replay(fit)

    def _tied(self, pattern: str) -> list[Fit]:
        """The best fits, in the order in which their spots run."""
        optimiser, candidates = self._optimiser, list(self._candidates(pattern))
        if not 0 < len(candidates) <= _MOST_SPOTS:
            raise InputError("it has no matrix, or too many to try each")
        glanced = sorted((optimiser.optimised(fit, GLANCE) for fit in candidates), key=lambda fit: fit.loss)
        iterations = _FOR_KEYS if pattern == "key_gains" else THOROUGH
        finalists = [self._simplified(optimiser.optimised(fit, iterations)) for fit in glanced[:_FINALISTS]]
        least, spots = min(map(optimiser.score, finalists)), [fit.spot for fit in candidates]
        tied = [fit for fit in finalists if optimiser.score(fit) <= least + _TIE]
        return sorted(tied, key=lambda fit: spots.index(fit.spot))

    def _candidates(self, pattern: str) -> Iterator[Fit]:
        if pattern == "key_gains":
            return self._key_gains()
        fits = {
            "channel_gains": self._channel_gains,
            "block_gains": self._block_gains,
            "channel_offsets": self._offsets,
            "row_gains": self._row_gains,
        }
        passing = self._passing()
        passing |= self._norms_together(passing) if pattern == "row_gains" else {}
        return (fit for spot, tensors in passing.items() for fit in fits[pattern](spot, tensors))

    def _norms_together(self, passing: dict[Spot, list[Tensor]]) -> dict[Spot, list[Tensor]]:
        """Those of the residual stream. Where their kernel is wrong, no one of them explains the step."""
        parent, layers = places_of(self._step.stage.model).parent, self._step.modules()
        norms = [spot for spot in passing if is_norm(spot.module) and parent.get(spot.module) in layers]
        if len(norms) < 2:
            return {}
        first, *others = (spot.module for spot in norms)
        return {NormsSpot(first, None, tuple(others)): [tensor for spot in norms for tensor in passing[spot]]}

    def _passing(self) -> dict[Spot, list[Tensor]]:
        """The tensors that pass each matrix and norm of the step, in the order in which they run."""
        stage, found = self._step.stage, defaultdict(list)

        def note(module: Any, args: Any, kwargs: Any, output: Any) -> None:
            if self._optimiser.is_judged() and isinstance(output, Tensor):
                given = named_arguments(module, args, kwargs)
                names = list(given)[:1] if isinstance(module, nn.Linear | Conv1D) else mixing_weights(given)
                for name, tensor in [*((name, given[name]) for name in names), (None, output)]:
                    found[Spot(module, name)].append(tensor)

        with ExitStack() as stack:
            for module in stage.model.module.modules():
                if _holds_matrices(module) or is_norm(module):
                    stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self._step.rehearse()
        return found

    def _channel_gains(self, spot: Spot, tensors: list[Tensor]) -> Iterator[Fit]:
        if _holds_matrices(spot.module) and (spot.argument is None or isinstance(spot.module, nn.Linear | Conv1D)):
            # The few rows of decode steps can tell only the gains of blocks of channels.
            width, most = tensors[0].shape[-1], self._optimiser.fitted_values // _VALUES_PER_GAIN
            groups = torch.arange(width) >> ((width - 1) // max(most, 1)).bit_length()
            yield ChannelGains(spot, torch.ones(int(groups[-1]) + 1), groups)

    def _block_gains(self, spot: Spot, _: list[Tensor]) -> Iterator[Fit]:
        if isinstance(spot.module, nn.Linear | Conv1D) and spot.argument is None:
            yield from list(self._in_blocks(spot))[:1]

    def _in_blocks(self, spot: Spot) -> Iterator[BlockGains]:
        """With the smallest blocks first."""
        rows, columns = spot.module.weight.shape
        for side in _SIDES:
            count = rows * columns // side**2
            if rows % side == columns % side == 0 and count * _VALUES_PER_GAIN <= self._optimiser.fitted_values:
                yield BlockGains(spot, torch.ones(count), side)

    def _offsets(self, spot: Spot, tensors: list[Tensor]) -> Iterator[Fit]:
        if _holds_matrices(spot.module) and spot.argument is None:
            yield ChannelOffsets(spot, torch.zeros(tensors[0].shape[-1]), float(tensors[0].std()))

    def _row_gains(self, spot: Spot, tensors: list[Tensor]) -> Iterator[Fit]:
        parent = places_of(self._step.stage.model).parent.get(spot.module)
        width, head = tensors[0].shape[-1], head_width(parent)
        if spot.argument is None:
            others = " and of the layer's other norms" if isinstance(spot, NormsSpot) else ""
            size, part = width, "each row's output of {site}" + others
        elif not isinstance(spot.module, nn.Linear | Conv1D):
            size, part = 1, "the weight of each expert that a row takes in {site}"
        elif head and width % head == 0:
            size, part = head, "each head of each row that enters {site}"
        else:
            return
        counts = tuple(tensor.numel() // size for tensor in tensors)
        if 0 < sum(counts) * _VALUES_PER_ROW_GAIN <= self._output_size:
            yield RowGains(spot, torch.ones(sum(counts)), counts, part)

    def _key_gains(self) -> Iterator[Fit]:
        is_judged, found = self._optimiser.is_judged, defaultdict(list)
        with Patches(self._step.stage.model) as patches:
            patches.part(AttentionCalls).watch(lambda call: found[call.module].extend([call] * is_judged()))
            self._step.rehearse()
        for module, calls in found.items():
            size = sum(call.query.shape[2] * call.key.shape[2] for call in calls)
            if 0 < size * _VALUES_PER_KEY_GAIN <= self._output_size:
                yield KeyGains.of(module, calls)

    def _simplified(self, fit: Fit) -> Fit:
        """The fit with as few different gains as the data call for."""
        optimiser = self._optimiser
        if isinstance(fit, BlockGains):
            larger = [optimiser.optimised(each, THOROUGH) for each in self._in_blocks(fit.spot) if each.side > fit.side]
            return min([fit, *larger], key=optimiser.score)
        if not isinstance(fit, ChannelGains):
            return fit
        fits = [fit]
        for groups in groupings(fit.gains):
            values = torch.stack([fit.gains[groups == group].median() for group in range(int(groups.max()) + 1)])
            fits.append(optimiser.measured(replace(fit, groups=groups, values=values)))
        best = [optimiser.optimised(each, GLANCE) for each in sorted(fits, key=optimiser.score)[:2]]
        runs = [each for each in fits if len(each.values) == 2 and int(each.groups.diff().abs().sum()) <= 2]
        best += map(self._with_best_edges, sorted(runs, key=optimiser.score)[:1])
        return min(best, key=optimiser.score)

    def _with_best_edges(self, fit: ChannelGains) -> ChannelGains:
        """Few rows leave single gains uncertain, but still tell where a run of equal ones begins and ends."""
        optimiser, channels = self._optimiser, torch.arange(len(fit.groups))
        for _ in range(2):
            fit = optimiser.optimised(fit, GLANCE)
            for stride in (2**power for power in reversed(range(max(1, len(channels).bit_length() - 2)))):
                for moves in ((stride, 0), (-stride, 0), (0, stride), (0, -stride)):
                    inside = fit.groups.nonzero()
                    run = (channels >= inside[0] + moves[0]) & (channels <= inside[-1] + moves[1])
                    if run.any() and not run.all():
                        fit = min(fit, optimiser.measured(replace(fit, groups=run.long())), key=optimiser.score)
        return optimiser.optimised(fit, GLANCE)


def _holds_matrices(module: Any) -> bool:
    is_table = isinstance(module, nn.Embedding | nn.modules.conv._ConvNd)
    return not is_table and any(weight.ndim > 1 for weight in module.parameters(recurse=False))
