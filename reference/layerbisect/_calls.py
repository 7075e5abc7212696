"""Joins an engine's calls into taps: the chunks of the prompt, then decode steps."""

import math
import warnings
from collections import Counter
from typing import Any

from ._arrays import copied
from ._missing import users_frame
from ._taps import has_one_value_a_row, is_per_token
from ._writer import Writer

# Engines often work these out for the last row of a call only.
HEAD_TAPS = ("final_norm", "logits", "argmax")


class JoinedCalls:
    """Counts each tap's rows. Those past `prompt_rows` go to its `decode.` twin."""

    def __init__(self, dump: Writer, prompt_rows: int | None) -> None:
        self.dump, self.prompt_rows = dump, prompt_rows
        self.is_one_of_several = dump._ranks > 1
        self.fed = 0  # the rows that the model has been fed
        self.taps: set[str] = set()  # those that got rows
        self._counts: Counter[str] = Counter()
        self._begun = self._call_rows = self._own_rows = 0
        self._last_rows: dict[str, Any] = {}
        dump._before_closing.append(self._write_last_rows)

    @property
    def is_in_prompt(self) -> bool:
        return self.prompt_rows is None or self.fed <= self.prompt_rows

    def begin(self, rows: int, own_rows: int) -> None:
        """The model is fed this many more rows in one call, and this rank's first layer gets `own_rows`."""
        self._keep_whole(self._begun, self._begun + rows)
        self._begun += rows
        self.fed = max(self.fed, self._begun)
        self._call_rows, self._own_rows = rows, own_rows

    def add(self, tap: str, values: Any) -> None:
        """The engine may overwrite `values` once this returns."""
        self.taps.add(tap)
        if not is_per_token(tap):
            self.dump.append(tap, values)
            return
        rows = _as_rows(tap, values)
        if self._is_share(tap, len(rows)):
            self._counts[tap] = self.fed
            self.dump.append(tap if self.is_in_prompt else f"decode.{tap}", rows)
            return
        is_last_only = self._is_last_row_only(tap, len(rows))
        self._counts[tap] = end = self.fed if is_last_only else self._counts[tap] + len(rows)
        self.fed = max(self.fed, end)
        self._keep_whole(end - len(rows), end)
        in_prompt = len(rows) if self.prompt_rows is None else max(0, self.prompt_rows - (end - len(rows)))
        if is_last_only and in_prompt:  # only the last chunk's counts, and which that is shows later
            self._last_rows[tap] = copied(rows)
            return
        for name, part in ((tap, rows[:in_prompt]), (f"decode.{tap}", rows[in_prompt:])):
            if len(part):
                self.dump.append(name, part.T if tap == "positions" else part)

    def point_out_decode_steps(self, call_sizes: list[int]) -> None:
        if self.prompt_rows is None and call_sizes[-2:] == [1, 1] and max(call_sizes) > 1:
            advice = "if they were decode steps, pass the prompt's length as prompt_rows"
            warnings.warn(
                f"the last calls had one row each, and were joined to the prompt; {advice}", stacklevel=users_frame()
            )

    def _is_share(self, tap: str, rows: int) -> bool:
        """Whether this rank has only some of the call's rows, as under sequence parallelism."""
        if tap in HEAD_TAPS:
            return tap == "final_norm" and rows == self._own_rows < self._call_rows
        return self.is_one_of_several and rows < self._call_rows and tap not in ("ids", "positions")

    def _keep_whole(self, start: int, end: int) -> None:
        """Decoding starts with a call of its own, so a call that runs past `prompt_rows` shows a longer prompt."""
        if self.prompt_rows is not None and start < self.prompt_rows < end:
            warnings.warn(
                f"prompt_rows is {self.prompt_rows}, but the engine fed a prompt of {end} rows; all of them are dumped",
                stacklevel=users_frame(),
            )
            self.prompt_rows = end

    def _is_last_row_only(self, tap: str, rows: int) -> bool:
        """Whether a head tap's single row is the last of a longer call."""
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
    if sum(axis > 1 for axis in leading) > 1:
        raise ValueError(f"{tap} has shape {list(values.shape)}, which is a batch; capture one request at a time")
    return values.reshape(math.prod(leading), *values.shape[len(leading) :])
