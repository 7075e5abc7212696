"""Captures the first request that SGLang runs. Its model lives in a subprocess, which `--forward-hooks` reaches.

engine = sglang.Engine(model_path=MODEL, **layerbisect.sglang.settings("ours", decode=3))
engine.generate(prompt, {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True})
"""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._capture import capture
from ._hooks import Arguments
from ._taps import TapSet

__all__ = ["attach", "settings"]


def settings(
    folder: str | os.PathLike[str],
    *,
    decode: int = 1,
    names: Mapping[str, str] | None = None,
    taps: str = "layers",
    precision: str | None = None,
) -> dict[str, Any]:
    """The arguments with which `sglang.Engine` dumps its first request into `folder`.

    Nothing tells a model that its request is over, so the dump is finished after `decode` steps. Ask for at least one
    token more than that. The other arguments are those of `layerbisect.capture`.
    """
    TapSet.parse(taps)
    if decode < 1:
        raise ValueError(f"decode is {decode}; only a decode step shows that the prompt has ended, so give 1 or more")
    config = {"folder": str(Path(folder).absolute()), "decode": decode, "names": dict(names or {}), "taps": taps}
    hook = {"name": "layerbisect", "target_modules": [""], "hook_factory": "layerbisect.sglang:attach"}
    return {
        "forward_hooks": [hook | {"config": config | {"precision": precision}}],
        "disable_cuda_graph": True,  # a graph skips hooks
        "disable_overlap_schedule": True,  # or the answer could come before the dump is finished
        "skip_server_warmup": True,  # or the first request would not be the user's
    }


def attach(config: dict[str, Any]) -> Any:
    """The factory that `settings` names. SGLang calls it in each worker, once the model is loaded."""
    # A factory is not given the model, and the hook that it returns never sees it, but its caller has it.
    model = inspect.stack(0)[1].frame.f_locals["model"]
    options = dict(config)
    steps_left, dump = options.pop("decode"), capture(model, options.pop("folder"), **options)

    def before(arguments: Arguments) -> None:
        calls = dump._recorder.calls
        if calls and calls.prompt_rows is None and arguments["forward_batch"].forward_mode.is_decode():
            calls.prompt_rows = calls.fed

    def after(arguments: Arguments, _: Any) -> None:
        nonlocal steps_left
        steps_left -= arguments["forward_batch"].forward_mode.is_decode()
        if steps_left == 0:
            dump.close()

    dump._hooks.before(model, before)
    dump._hooks.after(model, after)
    return lambda *_: None
