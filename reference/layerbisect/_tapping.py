"""Watches a module tree at its points, and hands the tensors to a recorder."""

import math
from typing import Any

from ._calls import JoinedCalls
from ._hooks import Arguments, Watches
from ._layers import first_child
from ._points import Points, TapPoint, holder_of, text_config, token_embedding
from ._recorder import Recorder
from ._routers import Router, ids_in, logits_in
from ._taps import TapSet


def tap_model(model: Any, points: Points, taps: TapSet, calls: JoinedCalls | None, hooks: Watches) -> Recorder:
    """A rank without `calls` is hooked too, since gathering a sharded tensor takes every rank."""
    recorder = Recorder(getattr(model, "config", None), taps, calls, points.taps)
    recorder.not_found = points.not_found
    if not points.has_whole_head:
        recorder.head_width = getattr(text_config(model), "vocab_size", math.inf)
    _tap_inputs(model, points, recorder, hooks)
    for tap, point in points.taps.items():
        if tap in taps or tap in ("embed", "logits"):  # other taps are made from these two
            _tap_point(tap, point, recorder, hooks)
    for index, router in points.routers().items():
        own = {part: tap for part in ("router", "experts") if (tap := f"layer.{index}.{part}") not in points.taps}
        recorder.sought += own.values()
        _tap_router(own, router, recorder, hooks)
    return recorder


def _tap_inputs(model: Any, points: Points, recorder: Recorder, hooks: Watches) -> None:
    def begin_stage(arguments: Arguments) -> None:
        if (rows := TapPoint(entry, is_input=True).take("embed", arguments, None)[0]) is not None:
            recorder.begin_call(rows)

    hooks.before(model, recorder.inputs.notice_request)
    if points.is_mlx and (text_model := first_child(model, ("language_model",))) is not None:
        hooks.before(text_model, recorder.inputs.notice_request)  # mlx-vlm generates with this alone
    if (table := token_embedding(model)) is not None:
        hooks.before(table, recorder.inputs.notice_lookup)
        recorder.width = getattr(table, "embedding_dim", None)
    if (entry := points.entry()) is not None:
        hooks.before(holder_of(model, entry), recorder.inputs.notice_decoder)
        hooks.before(entry, recorder.inputs.notice_layer)
        if "embed" not in points.taps:
            hooks.before(entry, begin_stage)
    if 0 in points.layers:
        recorder.sought += ["ids", "positions"]


def _tap_point(tap: str, point: TapPoint, recorder: Recorder, hooks: Watches) -> None:
    def take(arguments: Arguments, output: Any = None) -> None:
        rows, residual = point.take(tap, arguments, output)
        if rows is not None:
            recorder.record(tap, rows)
        # If the engine puts its all-reduce off until the next norm, only the rest of `rows` is a partial sum.
        if residual is not None and tap.startswith("layer.") and recorder.calls and recorder.calls.is_one_of_several:
            recorder.calls.add(f"{tap.rpartition('.')[0]}.residual", residual)

    if point.is_input:
        hooks.before(point.module, take, point.method)
    else:
        hooks.after(point.module, take)


def _tap_router(taps: dict[str, str], router: Router, recorder: Recorder, hooks: Watches) -> None:
    """The chosen experts are in the router's output, or else among the arguments of the experts."""
    call: dict[str, Any] = {}

    def add(part: str, values: Any) -> None:
        if values is not None and part in taps:
            recorder.record(taps[part], values)

    def after_router(_: Arguments, output: Any) -> None:
        call["lacks_ids"] = ids_in(output) is None
        add("router", logits_in(output, call.pop("inner_output", None)))
        add("experts", ids_in(output))

    def before_experts(arguments: Arguments) -> None:
        if call.pop("lacks_ids", False):
            add("experts", ids_in(list(arguments.values())))

    for part in (part for part in router.inner_parts() if not hasattr(part, "__len__")):
        hooks.after(part, lambda _, output: call.update(inner_output=output))
    hooks.after(router.module, after_router)
    if router.experts is not None and not hasattr(router.experts, "__len__"):
        hooks.before(router.experts, before_experts)
