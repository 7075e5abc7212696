"""Dumps a module tree of PyTorch or MLX while its engine runs it. Imports neither."""

import os
import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from ._arrays import is_mlx, type_name
from ._calls import JoinedCalls, check_prompt_rows
from ._hooks import Watches
from ._missing import warn_of
from ._mlx import Node, quantised_precision
from ._points import Points, find_points
from ._recorder import Recorder
from ._tapping import tap_model
from ._taps import TapSet
from ._writer import Writer

_PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def capture(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    taps: str = "layers",
    prompt_rows: int | None = None,
    precision: str | None = None,
    rank: int | None = None,
) -> "Capture":
    """Dumps every call of `model` into `folder`, until the block ends or `close()` is called.

        with layerbisect.capture(model, "ours"):
            engine.prefill(ids)

    The layers are found by the tree's structure. `names` adds to them or overrules them: it maps a module's path to
    the tap that is its output, or with `:input` its input, as in `{"stack.{N}": "layer.{N}.out"}`.
    `taps` is a value of `--taps`. Calls are joined, and the rows past `prompt_rows` are decode steps. `precision`
    defaults to the weights' type. Under torch.distributed, call this on every rank. Each writes its part, unless
    `rank` names the only one that should.
    """
    model = Node(model) if is_mlx(model) else model
    points = find_points(model, names or {}, is_distributed=place_in_group()[1] > 1)
    return start(model, points, folder, taps, prompt_rows, precision, rank)


def start(
    model: Any,
    points: Points,
    folder: str | os.PathLike[str],
    taps: str,
    prompt_rows: int | None,
    precision: str | None,
    only_rank: int | None = None,
) -> "Capture":
    selected, (rank, ranks) = TapSet.parse(taps), place_in_group()
    if only_rank is not None and not 0 <= only_rank < ranks:
        raise ValueError(f"rank is {only_rank}, but there are only {ranks} processes")
    check_prompt_rows(prompt_rows)
    with Watches() as hooks:
        calls = None
        if only_rank in (None, rank):
            place = {"rank": rank, "ranks": ranks} if only_rank is None else {}
            writer = Writer(folder, precision=precision or _precision_of(model), **place)
            calls = JoinedCalls(hooks.enter_context(writer), prompt_rows)
        recorder = tap_model(model, points, selected, calls, hooks)
        return Capture(recorder, hooks.handed_over())


class Capture:
    """What `capture` returns."""

    def __init__(self, recorder: Recorder, hooks: Watches) -> None:
        #: After closing: each tap that was looked for in vain, with the likely reason.
        self.missing: dict[str, str] = {}
        self._recorder, self._hooks = recorder, hooks

    def append(self, tap: str, rows: Any) -> None:
        """Adds rows that no module gives, such as the `ids` of a model that is fed embeddings."""
        self._recorder.append(tap, rows)

    def close(self) -> None:
        """Removes the hooks, finishes the dump, and warns of the taps that are missing."""
        is_open, (rank, ranks) = self._recorder.calls is not None, place_in_group()
        self._finish()
        warn_of(self.missing if is_open else {}, rank if ranks > 1 else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)

    def _abandon(self, error: BaseException) -> None:
        """Takes the hooks off, and leaves the dump marked as unfinished."""
        self._recorder.calls = None
        self._hooks.__exit__(type(error), error, error.__traceback__)

    def _finish(self) -> None:
        with self._hooks:
            self._hooks.callback(setattr, self._recorder, "calls", None)
            if self._recorder.has_seen_nothing():
                raise RuntimeError(
                    "capture saw no layer run. Compiled code and CUDA graphs skip hooks; run the engine in eager mode"
                )
            self.missing |= self._recorder.finish()


def place_in_group() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _precision_of(model: Any) -> str | None:
    """None for mixed types, and so for torch's packed weights: how coarse those are is for the caller to say."""
    if isinstance(model, Node) and (quantised := quantised_precision(model)):
        return quantised
    types = {type_name(weight) for weight in model.parameters() if weight.ndim > 1}
    return _PRECISIONS.get(types.pop()) if len(types) == 1 else None
