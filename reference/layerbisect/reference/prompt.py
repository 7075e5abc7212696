"""A request as the model sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

Region = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the upright picture
WHOLE: Region = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class Crop:
    """A part of a picture, and the grid of image rows that it becomes. Rows that form no grid have no region."""

    picture: int
    rows: int
    columns: int
    region: Region | None


@dataclass(frozen=True)
class Prompt:
    ids: Tensor
    is_image: Tensor  # for each row, whether an image row replaces its embedding
    inputs: dict[str, Any] = field(default_factory=dict)  # the other arguments of the model's forward
    pixels: Tensor | None = None
    crops: list[Crop] = field(default_factory=list)  # in prompt order
    patch_counts: list[int] = field(default_factory=list)  # of each crop, where the tower pads them into a batch

    # What --inputs-from supplies in place of the model's own.
    positions: Tensor | None = None
    pooled: Tensor | None = None
    deepstack: list[Tensor] = field(default_factory=list)
    decode_ids: list[int] = field(default_factory=list)

    def first(self, rows: int) -> "Prompt":
        """The prompt up to that row, which must come after every picture."""
        if self.is_image[rows:].any():
            raise ValueError("a prompt can't end within its pictures")
        return self._with_rows(lambda values: values[..., :rows])

    def followed_by(self, tokens: list[int]) -> "Prompt":
        """With more text, which is like the last row in all but its ids and positions."""
        longer = self._with_rows(lambda rows: torch.cat([rows, *[rows[..., -1:]] * len(tokens)], -1))
        longer.ids[len(self.ids) :] = torch.tensor(tokens, dtype=torch.long)
        if longer.positions is not None:
            longer.positions[:, len(self.ids) :] = longer.positions.max() + 1 + torch.arange(len(tokens))
        return longer

    def _with_rows(self, change: Callable[[Tensor], Tensor]) -> "Prompt":
        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, Tensor) and value.shape == (1, len(self.ids)) else value

        inputs = {name: changed(value) for name, value in self.inputs.items()}
        positions = None if self.positions is None else change(self.positions)
        return replace(self, ids=change(self.ids), is_image=change(self.is_image), inputs=inputs, positions=positions)

    def image_spans(self) -> list[dict[str, Any]]:
        """The crops as the manifest lists them."""
        image_rows = self.is_image.nonzero().flatten().tolist()
        spans, taken = [], 0
        for crop in self.crops:
            spans.append(vars(crop) | {"start": image_rows[taken]})
            taken += crop.rows * crop.columns
        return spans


def cells(rows: int, columns: int) -> list[Region]:
    """The regions of a grid of slices, row by row."""
    return [(x / columns, y / rows, (x + 1) / columns, (y + 1) / rows) for y in range(rows) for x in range(columns)]
