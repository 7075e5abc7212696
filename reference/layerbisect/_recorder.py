"""Takes an engine's tensors call by call, makes the taps that follow from them, and knows which are missing."""

from collections.abc import Collection
from typing import Any

from ._arrays import copied, is_float
from ._calls import JoinedCalls
from ._inputs import Inputs
from ._taps import TapSet

_NOT_RUN = "its module never ran. Compiled code, CUDA graphs and fused kernels skip hooks; run the engine in eager mode"
_NO_TOWER_RUN = "the tower did not run. An engine skips it for a picture that it has cached"
_NOT_FOUND = "nothing in the model has a usual name for it; say where it is in `names`"
_REASONS = {
    "ids": "not every call showed its ids; add them with append('ids', ids)",
    "positions": "the engine does not pass them to its layers. A wrong position then shows as a wrong layer",
    "pixels": "the tower is not called with one float tensor; say where they are in `names`",
    "pooled": "no row has the id config.image_token_id, or this rank has only some rows; name the projector in `names`",
    "argmax": "this rank has none or only a part of the vocabulary; add `logits` to the taps, which compare joins",
    "router": "the router gave no scores; a fused kernel may compute them",
    "experts": "no module shows the chosen experts; a fused kernel may choose them",
}


class Recorder:
    """`offered` are the taps that the engine has a tensor for. `calls` is None on a rank that writes nothing."""

    def __init__(self, config: Any, taps: TapSet, calls: JoinedCalls | None, offered: Collection[str]) -> None:
        self.inputs, self.calls, self.taps = Inputs(config), calls, taps
        self.width: int | None = None  # of the first residual stream
        self.head_width = 0.0  # logits that are narrower are one rank's share
        self.sought: list[str] = []  # further taps that the engine should show
        self.not_found: list[str] = []
        self._offered = offered
        self._call_sizes: list[int] = []
        self._normed_calls = 0
        # Ids and positions count only if every call showed them, so they wait until the end.
        self._waiting: dict[str, list[Any]] = {tap: [] for tap in ("ids", "positions") if tap not in offered}
        self._pixels: list[Any] = []
        self._has_image_rows = False

    def append(self, tap: str, rows: Any) -> None:
        self._waiting.pop(tap, None)
        if self.calls:
            self.calls.dump.append(tap, rows)
            self.calls.taps.add(tap)

    def record(self, tap: str, rows: Any) -> None:
        if tap == "embed":
            self.begin_call(rows)
        if tap == "final_norm" and "embed" in self._offered:
            # A norm without weights may also serve before the layers.
            if self._normed_calls == len(self._call_sizes):
                return
            self._normed_calls = len(self._call_sizes)
        if tap == "logits" and "argmax" not in self._offered and rows.shape[-1] >= self.head_width:
            self._add("argmax", rows.argmax(-1))
        if tap == "pixels":
            self._pixels.append(copied(rows))
        else:
            self._add(tap, rows.argmax(-1) if tap == "argmax" and is_float(rows) else rows)

    def begin_call(self, hidden: Any) -> None:
        """`hidden` is the input of the first layer that this process holds."""
        if not self.calls:
            return
        hidden, is_first_stage = hidden.reshape(-1, hidden.shape[-1]), "embed" in self._offered
        fed = self.inputs.take(hidden, self.calls.is_one_of_several)
        self._call_sizes.append(fed.rows)
        self.calls.begin(fed.rows, len(hidden))
        # A later stage of a pipeline may be given any ids, since it does not read them.
        for tap, values in (("ids", fed.ids if is_first_stage else None), ("positions", fed.positions)):
            if values is None:
                self._waiting.pop(tap, None)
            elif tap in self._waiting:
                self._waiting[tap].append(values)
        if not (self.calls.is_in_prompt and is_first_stage):
            return
        self._has_image_rows |= bool(fed.image_rows)
        if fed.image_rows and len(hidden) == fed.rows and "pooled" not in self._offered:
            self._add("pooled", hidden[fed.image_rows, : self.width])
        for index, rows in enumerate(fed.deepstack):
            self._add(f"deepstack.{index}", rows)

    def finish(self) -> dict[str, str]:
        """Gives the taps that were looked for in vain, each with the likely reason."""
        if not (calls := self.calls):
            return {}
        # Calls of different sizes can't be put in the processor's order without knowing the model.
        if len({tuple(part.shape[1:]) for part in self._pixels}) == 1:
            self._waiting["pixels"] = self._pixels
        for tap, parts in self._waiting.items():
            for part in parts:
                self._add(tap, part)
        calls.point_out_decode_steps(self._call_sizes)
        return {tap: why for tap, why in self._reasons(calls).items() if tap in self.taps and tap not in calls.taps}

    def has_seen_nothing(self) -> bool:
        return self.calls is not None and not (self.calls.taps or self._call_sizes or self._pixels)

    def _reasons(self, calls: JoinedCalls) -> dict[str, str]:
        """Why each tap that was looked for would be missing."""
        tower = [tap for tap in self._offered if tap.startswith(("vision.", "pixels"))]
        reasons = {tap: _NOT_RUN for tap in self._offered if tap not in tower}
        if has_tower_run := any(tap.startswith("vision.") for tap in calls.taps):
            reasons |= dict.fromkeys(tower, _NOT_RUN) | {"pixels": _REASONS["pixels"]}
        elif self._has_image_rows:
            reasons |= dict.fromkeys(tower, _NO_TOWER_RUN)
        if (has_tower_run or self._has_image_rows) and "embed" in self._offered:
            reasons.setdefault("pooled", _REASONS["pooled"])
        reasons = {tap: _REASONS[tap.rpartition(".")[2]] for tap in self.sought} | reasons
        reasons = dict.fromkeys(self.not_found, _NOT_FOUND) | reasons
        if "logits" in reasons:
            reasons.setdefault("argmax", _REASONS["argmax"] if calls.is_one_of_several else reasons["logits"])
        return reasons

    def _add(self, tap: str, values: Any) -> None:
        if self.calls and tap in self.taps:
            self.calls.add(tap, values)
