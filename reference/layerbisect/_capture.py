"""Dumps a PyTorch module tree while its engine runs it. Imports nothing from torch."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

import numpy as np

from ._calls import Calls, check_prompt_rows
from ._points import Point, find_points, find_routers, holder_of, token_embedding
from ._routers import Router, ids_in, logits_in
from ._taps import TapSet
from ._writer import Writer

_PRECISIONS = {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}


def capture(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    taps: str = "layers",
    prompt_rows: int | None = None,
    precision: str | None = None,
    rank: int = 0,
) -> "Capture":
    """Dumps every call of `model` into `folder`, until the block ends or `close()` is called.

        with layerbisect.capture(model, "ours"):
            engine.prefill(ids)

    The layers are found by the tree's structure. `names` adds to them or overrules them: it maps a module's path to
    the tap that is its output, or with `:input` its input, as in `{"stack.{N}": "layer.{N}.out"}`.
    `taps` is a value of `--taps`. Calls are joined, and the rows past `prompt_rows` are decode steps. `precision`
    defaults to the weights' type. Under torch.distributed, call this on every rank; only `rank` writes.
    """
    selected, (own_rank, ranks) = TapSet.parse(taps), _place_in_group()
    if not 0 <= rank < ranks:
        raise ValueError(f"rank is {rank}, but there are only {ranks} processes")
    check_prompt_rows(prompt_rows)
    points = find_points(model, names or {}, is_distributed=ranks > 1)
    dump = Writer(folder, precision=precision or _precision_of(model)) if own_rank == rank else None
    return Capture(model, points, selected, Calls(dump, prompt_rows) if dump else None)


class Capture:
    """What `capture` returns."""

    def __init__(self, model: Any, points: dict[str, Point], taps: TapSet, calls: Calls | None) -> None:
        self._taps, self._calls, self._exits = taps, calls, ExitStack()
        placeholders = (
            getattr(getattr(model, "config", None), f"{kind}_token_id", None) for kind in ("image", "video")
        )
        self._placeholders = [token for token in placeholders if token is not None]
        self._width = getattr(token_embedding(model), "embedding_dim", None)  # of the first residual stream
        self._call_sizes: list[int] = []
        # Ids and positions count only if every call showed them, so they wait until the end.
        self._noticed: dict[str, list[Any]] = {tap: [] for tap in ("ids", "positions") if tap not in points}
        self._pixels: list[Any] = []
        self._waiting_ids = np.zeros(0, np.int64)
        self._has_given_ids = False
        self._normed_calls = 0
        self._waiting_positions: np.ndarray | None = None
        self._points = points
        if calls:
            self._exits.enter_context(calls.dump)
        self._hook(model, points)

    def append(self, tap: str, rows: Any) -> None:
        """Adds rows that no module gives, such as the `ids` of a model that is fed embeddings."""
        self._noticed.pop(tap, None)
        if self._calls:
            self._calls.dump.append(tap, rows)

    def close(self) -> None:
        """Removes the hooks and finishes the dump."""
        with self._exits:
            calls, self._calls = self._calls, None
            if calls:
                self._finish(calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._calls = None
            self._exits.__exit__(kind, error, trace)

    def _hook(self, model: Any, points: dict[str, Point]) -> None:
        self._before(model, self._notice_request)
        if table := token_embedding(model):
            self._before(table, self._notice_lookup)
        if "embed" in points and (first := points["embed"]).is_input:
            self._before(holder_of(model, first.module), self._notice_decoder)
            self._before(first.module, self._notice_positions)
        for tap, point in points.items():
            if tap in self._taps or tap in ("embed", "logits"):  # other taps are made from these two
                self._tap(tap, point)
        for index, router in find_routers(points).items():
            self._tap_router(f"layer.{index}", router)

    def _tap_router(self, layer: str, router: Router) -> None:
        """The chosen experts are in the router's output, or else among the arguments of the experts."""
        call: dict[str, Any] = {}

        def add(part: str, values: Any) -> None:
            if values is not None and f"{layer}.{part}" not in self._points:
                self._add(f"{layer}.{part}", values)

        def after_router(_: Any, __: Any, output: Any) -> None:
            call["lacks_ids"] = ids_in(output) is None
            add("router", logits_in(output, call.pop("inner_output", None)))
            add("experts", ids_in(output))

        def before_experts(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
            if call.pop("lacks_ids", False):
                add("experts", ids_in([*args, *kwargs.values()]))

        for part in router.inner_parts():
            self._exits.enter_context(part.register_forward_hook(lambda _, __, out: call.update(inner_output=out)))
        self._exits.enter_context(router.module.register_forward_hook(after_router))
        if router.experts is not None:
            self._exits.enter_context(router.experts.register_forward_pre_hook(before_experts, with_kwargs=True))

    def _before(self, module: Any, take: Callable[[dict[str, Any]], None]) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]

        def hook(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
            take(dict(zip([*names, *map(str, range(len(args)))], args, strict=False)) | kwargs)

        self._exits.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _tap(self, tap: str, point: Point) -> None:
        def take(values: Any) -> None:
            # Every rank gets this far, since gathering a sharded tensor takes all of them.
            if (rows := point.rows(tap, values)) is not None and self._calls:
                self._record(self._calls, tap, rows)

        if point.is_input:
            self._before(point.module, take)
        else:
            self._exits.enter_context(point.module.register_forward_hook(lambda _, __, output: take(output)))

    def _record(self, calls: Calls, tap: str, rows: Any) -> None:
        if tap == "embed":
            self._begin_call(calls, rows)
        if tap == "final_norm" and "embed" in self._points:
            # A norm without weights may also serve before the layers.
            if self._normed_calls == len(self._call_sizes):
                return
            self._normed_calls = len(self._call_sizes)
        if tap == "logits" and "argmax" in self._taps and "argmax" not in self._points:
            calls.add("argmax", rows.argmax(-1))
        if tap == "pixels":
            self._pixels.append(rows.detach().cpu().clone())
        elif tap in self._taps:
            calls.add(tap, rows.argmax(-1) if tap == "argmax" and rows.is_floating_point() else rows)

    def _notice_decoder(self, arguments: dict[str, Any]) -> None:
        self._waiting_positions = None
        self._notice_positions(arguments)
        for index, rows in enumerate(arguments.get("deepstack_visual_embeds") or []):
            self._add(f"deepstack.{index}", rows)

    def _notice_request(self, arguments: dict[str, Any]) -> None:
        self._has_given_ids = arguments.get("input_ids") is not None
        self._notice_ids(arguments.get("input_ids"))

    def _notice_lookup(self, arguments: dict[str, Any]) -> None:
        """The model's own argument wins, since some models look a picture's placeholders up as padding."""
        if not (self._has_given_ids and len(self._waiting_ids)):
            self._notice_ids(next(iter(arguments.values()), None))

    def _notice_ids(self, ids: Any) -> None:
        if hasattr(ids, "shape") and ids.ndim > 0 and not ids.is_floating_point():
            self._waiting_ids = _on_host(ids).reshape(-1)

    def _notice_positions(self, arguments: dict[str, Any]) -> None:
        """The text model's argument wins over its layer's, which has only the text plane in M-RoPE models."""
        positions = arguments.get("positions", arguments.get("position_ids"))
        if self._waiting_positions is None and hasattr(positions, "shape"):
            self._waiting_positions = _on_host(positions)

    def _begin_call(self, calls: Calls, embed: Any) -> None:
        embed = embed.reshape(-1, embed.shape[-1])
        self._call_sizes.append(count := len(embed))
        calls.begin(count)
        # An engine may embed the whole prompt at once and then feed it in chunks.
        ids, self._waiting_ids = self._waiting_ids[:count], self._waiting_ids[count:]
        positions, self._waiting_positions = self._waiting_positions, None
        for tap, values in (("ids", ids), ("positions", positions)):
            if values is None or values.shape[-1] != count:
                self._noticed.pop(tap, None)
            elif tap in self._noticed:
                self._noticed[tap].append(values)
        is_prompt = calls.prompt_rows is None or calls.fed <= calls.prompt_rows
        image_rows = np.flatnonzero(np.isin(ids, self._placeholders)).tolist()
        if is_prompt and len(ids) == count and image_rows and "pooled" not in self._points:
            self._add("pooled", embed[image_rows, : self._width])

    def _add(self, tap: str, values: Any) -> None:
        if self._calls and tap in self._taps:
            self._calls.add(tap, values)

    def _finish(self, calls: Calls) -> None:
        if calls.is_empty and not self._call_sizes:
            raise RuntimeError(
                "capture saw no layer run. Compiled code and CUDA graphs skip hooks, and so does a direct call of "
                "forward(); run the engine in eager mode"
            )
        # Calls of different sizes can't be put in the processor's order without knowing the model.
        if len({part.shape[1:] for part in self._pixels}) == 1:
            self._noticed["pixels"] = self._pixels
        for tap, parts in self._noticed.items():
            for part in parts if tap in self._taps else []:
                calls.add(tap, part)
        if calls.prompt_rows is None and self._call_sizes[-2:] == [1, 1] and max(self._call_sizes) > 1:
            advice = "if they were decode steps, pass the prompt's length as prompt_rows"
            warnings.warn(f"the last calls had one row each, and were joined to the prompt; {advice}", stacklevel=3)


def _on_host(values: Any) -> np.ndarray:
    return np.array(values.tolist())


def _place_in_group() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _precision_of(model: Any) -> str | None:
    """None for mixed types, and so for packed weights: how coarse those are is for the caller to say."""
    types = {str(weight.dtype) for weight in model.parameters() if weight.ndim > 1}
    return _PRECISIONS.get(types.pop()) if len(types) == 1 else None
