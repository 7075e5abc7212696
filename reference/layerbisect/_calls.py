"""Joins an engine's calls into taps: the chunks of the prompt, then decode steps."""

import math
import warnings
from collections import Counter
from typing import Any

from ._taps import has_one_value_a_row, is_per_token
from ._writer import Writer

# Engines often work these out for the last row of a call only.
HEAD_TAPS = ("final_norm", "logits", "argmax")


class Calls:
    """Counts each tap's rows. Those past `prompt_rows` go to its `decode.` twin."""

    def __init__(self, dump: Writer, prompt_rows: int | None) -> None:
        self.dump, self.prompt_rows = dump, prompt_rows
        self.fed = 0  # the rows that the model has been fed
        self.is_empty = True
        self._counts: Counter[str] = Counter()
        self._last_rows: dict[str, Any] = {}
        dump._before_closing.append(self._write_last_rows)

    def begin(self, rows: int) -> None:
        """The model is fed this many more rows in one call."""
        self._keep_whole(self.fed, self.fed + rows)
        self.fed += rows

    def add(self, tap: str, values: Any) -> None:
        """`values` is a torch tensor or a NumPy array that the engine may overwrite once this returns."""
        self.is_empty = False
        if not is_per_token(tap):
            self.dump.append(tap, values)
            return
        rows = _as_rows(tap, values)
        is_last_only = self._is_last_row_only(tap, len(rows))
        self._counts[tap] = end = self.fed if is_last_only else self._counts[tap] + len(rows)
        self.fed = max(self.fed, end)
        self._keep_whole(end - len(rows), end)
        in_prompt = len(rows) if self.prompt_rows is None else max(0, self.prompt_rows - (end - len(rows)))
        if is_last_only and in_prompt:  # only the last chunk's counts, and which that is shows later
            self._last_rows[tap] = rows.clone() if hasattr(rows, "clone") else rows.copy()
            return
        for name, part in ((tap, rows[:in_prompt]), (f"decode.{tap}", rows[in_prompt:])):
            if len(part):
                self.dump.append(name, part.T if tap == "positions" else part)

    def _keep_whole(self, start: int, end: int) -> None:
        """Decoding starts with a call of its own, so a call that runs past `prompt_rows` shows a longer prompt."""
        if self.prompt_rows is not None and start < self.prompt_rows < end:
            warnings.warn(
                f"prompt_rows is {self.prompt_rows}, but the engine fed a prompt of {end} rows; all of them are dumped",
                stacklevel=2,
            )
            self.prompt_rows = end

    def _is_last_row_only(self, tap: str, rows: int) -> bool:
        """One row of the head, where the model was fed more since, or did the same before."""
        return tap in HEAD_TAPS and rows == 1 and (self._counts[tap] + 1 < self.fed or tap in self._last_rows)

    def _write_last_rows(self) -> None:
        while self._last_rows:
            self.dump.append(*self._last_rows.popitem())


def check_prompt_rows(prompt_rows: int | None) -> None:
    if prompt_rows is not None and prompt_rows < 1:
        raise ValueError(f"prompt_rows is {prompt_rows}; it must be the number of tokens in the prompt")


def _as_rows(tap: str, values: Any) -> Any:
    if tap == "positions":
        return values.reshape(-1, values.shape[-1]).T
    leading = tuple(values.shape) if has_one_value_a_row(tap) else tuple(values.shape[:-1])
    if math.prod(leading) != max(leading, default=1):
        raise ValueError(f"{tap} has shape {list(values.shape)}, which is a batch; capture one request at a time")
    return values.reshape(math.prod(leading), *values.shape[len(leading) :])
