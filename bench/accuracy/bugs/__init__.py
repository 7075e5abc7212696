"""Mistakes made in transformers, each written from the catalogue's description and not from probe's code."""

from . import attention, chunks, layers, outside, pixels, positions, rope, tokens, tower
from .registry import BUGS, Bug, Draw

__all__ = [
    "BUGS",
    "Bug",
    "Draw",
    "attention",
    "chunks",
    "layers",
    "outside",
    "pixels",
    "positions",
    "rope",
    "tokens",
    "tower",
]
