"""Captures one request in vLLM, whose model lives in worker processes.

llm = vllm.LLM(MODEL, **layerbisect.vllm.SETTINGS)
with layerbisect.vllm.capture(llm, "ours"):
    llm.generate(prompt, vllm.SamplingParams(temperature=0, max_tokens=4))
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ._arrays import is_array
from ._capture import place_in_group, start
from ._folder import DumpError
from ._hooks import Arguments
from ._missing import warn_of
from ._points import find_points

__all__ = ["SETTINGS", "Extension", "capture"]

#: What `vllm.LLM` must be given. Compiled code and CUDA graphs skip hooks.
SETTINGS: Mapping[str, Any] = {"worker_extension_cls": "layerbisect.vllm.Extension", "enforce_eager": True}
_HEAD_ROWS = 256  # the logits of a whole chunk may not fit beside the KV cache


@contextmanager
def capture(
    llm: Any,
    folder: str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    taps: str = "layers",
    precision: str | None = None,
) -> Iterator[None]:
    """Dumps the one request that `llm` runs inside the block. The arguments are those of `layerbisect.capture`.

    It first empties the prefix cache and the cache of pictures, since no layer runs for what they hold.
    """
    config = llm.llm_engine.vllm_config
    if not (config.parallel_config.worker_extension_cls and config.model_config.enforce_eager):
        raise ValueError("this LLM can't be captured; make it with vllm.LLM(MODEL, **layerbisect.vllm.SETTINGS)")
    llm.reset_prefix_cache()
    llm.llm_engine.reset_encoder_cache()
    settings = {
        "folder": str(Path(folder).absolute()),
        "names": dict(names or {}),
        "taps": taps,
        "precision": precision,
    }
    try:
        _ask(llm, "layerbisect_start", **settings)
        yield
    except BaseException:
        _ask(llm, "layerbisect_stop", is_whole=False)
        raise
    ranks = _ask(llm, "layerbisect_stop", is_whole=True)
    got = {tap for rank in ranks for tap in rank["taps"]}
    warn_of({tap: why for rank in ranks for tap, why in rank["missing"].items() if tap not in got})


def _ask(llm: Any, method: str, **arguments: Any) -> list[dict[str, Any]]:
    answers: list[dict[str, Any]] = llm.collective_rpc(method, kwargs=arguments)
    for answer in answers:
        if "error" in answer:
            raise DumpError(answer["error"])
    return answers


class Extension:
    """vLLM mixes this into each worker. Only plain data goes in and out, so nothing has to be pickled.

    An exception would end the engine, so a failure is an answer with the key `error`.
    """

    _layerbisect_request: "_Request | None" = None

    def layerbisect_start(self: Any, **settings: Any) -> dict[str, Any]:
        try:
            self._layerbisect_request = _Request(self, **settings)
        except Exception as error:
            return {"error": str(error)}
        return {}

    def layerbisect_stop(self, is_whole: bool) -> dict[str, Any]:
        request, self._layerbisect_request = self._layerbisect_request, None
        try:
            return request.stop(is_whole) if request else {}
        except Exception as error:
            return {"error": str(error)}


class _Request:
    """One worker's capture."""

    def __init__(self, worker: Any, folder: str, names: dict[str, str], taps: str, precision: str | None) -> None:
        model, config = worker.get_model(), worker.vllm_config.model_config
        points = find_points(model, names, is_distributed=place_in_group()[1] > 1)
        # vLLM runs the head on the last row only, so we run it on all of them.
        has_head = "logits" not in names.values() and points.taps.pop("logits", None) is not None
        precision = precision or (None if config.quantization else str(config.dtype))
        self._capture = start(model, points, folder, taps, None, precision)
        self._recorder, self._problem, self._requests = self._capture._recorder, "", 0
        self._capture._hooks.before(worker.model_runner, self._notice_schedule, "execute_model")
        if has_head:
            self._capture._hooks.after(model, partial(self._run_head, model))

    def stop(self, is_whole: bool) -> dict[str, Any]:
        calls = self._recorder.calls
        if is_whole and not self._problem:
            self._capture._finish()
            return {"taps": sorted(calls.taps if calls else []), "missing": self._capture.missing}
        self._capture._abandon(DumpError(self._problem))
        return {"error": self._problem} if is_whole else {}

    def _notice_schedule(self, arguments: Arguments) -> None:
        for request in arguments["scheduler_output"].scheduled_new_reqs:
            self._requests += 1
            if self._requests > 1:
                self._problem = "vLLM ran more than one request under capture; give generate() one prompt, with n=1"
            elif request.num_computed_tokens:
                self._problem = (
                    "vLLM took a part of the prompt from a cache; turn off its prefix cache and KV connector"
                )
            elif self._recorder.calls and request.prompt_token_ids:
                self._recorder.calls.prompt_rows = len(request.prompt_token_ids)
                self._recorder.inputs.know_prompt(request.prompt_token_ids)
        if self._problem:
            self._recorder.calls = None

    def _run_head(self, model: Any, _: Arguments, hidden: Any) -> None:
        for rows in hidden.split(_HEAD_ROWS) if is_array(hidden) else []:
            if (logits := model.compute_logits(rows)) is not None:
                self._recorder.record("logits", logits)
