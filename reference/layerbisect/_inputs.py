"""Notices what each call of the text model is fed besides its rows: ids, positions and deepstack sets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arrays import is_array, is_float, to_numpy
from ._hooks import Arguments

# SGLang gives image rows the picture's hash as their id, from this number up.
_FIRST_HASH = 1_000_000


@dataclass(frozen=True)
class Fed:
    """One call. Its ids and positions are None if the engine did not show them."""

    rows: int
    ids: np.ndarray | None
    positions: np.ndarray | None
    image_rows: list[int]
    deepstack: list[Any]  # the image rows of each set


class Inputs:
    def __init__(self, config: Any) -> None:
        keys = (f"{kind}_token_{end}" for kind in ("image", "video") for end in ("id", "index"))
        self._placeholders = [token for key in keys if (token := getattr(config, key, None)) is not None]
        self._ids = np.zeros(0, np.int64)  # an engine may embed the whole prompt at once, and feed it in chunks
        self._has_given_ids = self._knows_prompt = False
        self._positions: np.ndarray | None = None
        self._decoders: Arguments = {}

    def know_prompt(self, ids: list[int]) -> None:
        """For an engine that says what the prompt is. The model's arguments count again after its last row."""
        self._ids, self._knows_prompt = np.array(ids), True

    def notice_request(self, arguments: Arguments) -> None:
        ids = arguments.get("input_ids", arguments.get("inputs"))
        self._has_given_ids = ids is not None
        self._notice_ids(ids)

    def notice_lookup(self, arguments: Arguments) -> None:
        """The model's own argument wins, since some models look a picture's placeholders up as padding."""
        if not (self._has_given_ids and len(self._ids)):
            self._notice_ids(next(iter(arguments.values()), None))

    def notice_decoder(self, arguments: Arguments) -> None:
        self._positions, self._decoders = None, arguments
        self.notice_layer(arguments)

    def notice_layer(self, arguments: Arguments) -> None:
        """The text model's argument wins over its layer's, which has only the text plane in M-RoPE models."""
        positions = arguments.get("positions", arguments.get("position_ids"))
        if self._positions is None and is_array(positions):
            self._positions = to_numpy(positions).astype(np.int64)

    def take(self, hidden: Any, may_be_a_share: bool) -> Fed:
        """`hidden` is the first layer's input as rows. A rank may have only its share of those."""
        positions, self._positions = self._positions, None
        decoders, self._decoders = self._decoders, {}
        rows = len(hidden)
        if may_be_a_share:
            rows = positions.shape[-1] if positions is not None else len(self._ids) or rows
        ids, self._ids = self._ids[:rows], self._ids[rows:]
        self._knows_prompt &= len(self._ids) > 0
        image_rows = np.flatnonzero(np.isin(ids, self._placeholders)).tolist() if len(ids) == rows else []
        return Fed(
            rows,
            ids if len(ids) == rows else None,
            positions if positions is not None and positions.shape[-1] == rows else None,
            image_rows,
            _deepstack(decoders, image_rows, hidden.shape[-1]),
        )

    def _notice_ids(self, ids: Any) -> None:
        if is_array(ids) and ids.ndim > 0 and not is_float(ids) and not self._knows_prompt:
            self._ids = to_numpy(ids).astype(np.int64).reshape(-1)
            if self._placeholders:
                self._ids[self._ids >= _FIRST_HASH] = self._placeholders[0]


def _deepstack(arguments: Arguments, image_rows: list[int], width: int) -> list[Any]:
    """transformers and MLX pass the image rows of each set. vLLM and SGLang pass all rows, with zeros for text."""
    if (sets := arguments.get("deepstack_visual_embeds")) is not None:
        return list(sets)
    if image_rows and (named := arguments.get("deepstack_input_embeds")) is not None:
        return [rows[image_rows] for _, rows in named.items()]
    if image_rows and (joined := arguments.get("input_deepstack_embeds")) is not None:
        return list(joined[image_rows].split(width, -1))
    return []
