"""Reads the pattern off the gains of a matrix's channels."""

from collections.abc import Iterator

import torch
from torch import Tensor

_SHARES = {2: "half", 4: "quarter", 8: "eighth"}
_BLOCKS = (8, 16, 32, 64, 128, 256)
# A gain counts as wrong from this share of the largest distance from one, and two count as equal within it.
_TOLERANCE = 0.15
_LISTED_RUNS = 4


def groupings(gains: Tensor) -> Iterator[Tensor]:
    """Ways in which channels may share their gains: all alike, in equal blocks, and as the wrong ones and the rest."""
    width, distance = len(gains), (gains - 1).abs()
    sizes = {*_BLOCKS, *(width // parts for parts in (1, *_SHARES))}
    yield from (torch.arange(width) // size for size in sorted(sizes) if 1 < size <= width and width % size == 0)
    for level in (distance.max() / 2, distance.quantile(0.9) / 2):
        # The one run of channels that lies furthest above the level, in sum.
        sums = torch.cat([torch.zeros(1), (distance - level).cumsum(0)])
        lowest = sums.cummin(0)
        end = int((sums - lowest.values).argmax())
        in_run = (torch.arange(width) >= lowest.indices[end]) & (torch.arange(width) < end)
        yield from (wrong.long() for wrong in (in_run, distance > level) if wrong.any() and not wrong.all())


def in_words(gains: Tensor, channels: str, site: str, head: int | None) -> str:
    """Such as "input channels 64-127 of `self_attn.o_proj` contribute nothing: one rank's half"."""
    tolerance = _TOLERANCE * float((gains - 1).abs().max())
    is_wrong = (gains - 1).abs() >= tolerance
    values, runs = gains[is_wrong], _runs(is_wrong)
    if values.max() - values.min() > tolerance or len(runs) > 2 * _LISTED_RUNS:
        block = int(gains.unique_consecutive(return_counts=True)[1].min())
        which = f"each block of {block} {channels}" if block > 1 else f"each of the {channels}"
        return f"{which} of `{site}` has its own scale, from {gains.min():.2g} to {gains.max():.2g}"
    gain = float(values.median())
    effect = "contribute nothing" if abs(gain) < _TOLERANCE / 2 else f"are scaled by {gain:.3g}"
    if is_wrong.all():
        return f"all {channels} of `{site}` {effect}"
    words = f"{channels} {_listed(runs)} of `{site}` {effect}"
    if head and len(gains) % head == 0 and all(edge % head == 0 for run in runs for edge in run):
        heads = [(start // head, end // head) for start, end in runs]
        words += f" ({'head' if int(is_wrong.sum()) == head else 'heads'} {_listed(heads)})"
    (start, end), *others = runs
    share = _SHARES.get(len(gains) // (end - start)) if len(gains) % (end - start) == 0 else None
    return f"{words}: one rank's {share}" if share and not others and start % (end - start) == 0 else words


def _runs(is_marked: Tensor) -> list[tuple[int, int]]:
    edges = torch.diff(is_marked.int(), prepend=torch.zeros(1), append=torch.zeros(1)).nonzero().flatten().tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _listed(runs: list[tuple[int, int]]) -> str:
    words = [str(start) if end == start + 1 else f"{start}-{end - 1}" for start, end in runs]
    return ", ".join(words if len(words) <= _LISTED_RUNS else [*words[: _LISTED_RUNS - 1], "...", words[-1]])
