"""What a layer keeps for the decode steps: keys, values, and the states of convolutions and recurrences."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..attention_calls import AttentionCall, AttentionCalls
from ..edit import Fault, Plainness
from ..offers import Offers, Wording
from ..patches import Patches

_FIX = "Write the layer's `{name}` in the prompt and in each decode step, and read them back in the next."
_LOST = Wording("decode-cache-lost", Plainness.MODULE, "starts each decode step with zeros for `{name}`", _FIX)
_UNFILLED = Wording("decode-cache-unfilled", Plainness.MODULE, "keeps zeros for `{name}` after the prompt", _FIX)
_STALE = Wording("decode-cache-stale", Plainness.MODULE, "does not write `{name}` in decode steps", _FIX)
_FROZEN = Wording(
    "decode-cache-frozen",
    Plainness.MODULE,
    "attends to the prompt alone in decode steps",
    "Add each decode step's keys and values to the cache, and let its length grow.",
)
_STATES = ("keys", "values", "conv_states", "recurrent_states")

# Is given a cache's entry for the layer, how many calls have used it, and the call that is about to.
_Around = Callable[[Any, int, Callable[[], Any]], Any]


def offer(offers: Offers) -> None:
    if not offers.is_decoding:
        return

    def look(layer: Any, entry: Any, _: int, call: Callable[[], Any]) -> Any:
        for name in _STATES:
            if _tensors(entry, name):
                offers.add(_LOST, layer, f":{name}", name=name)
                offers.add(_UNFILLED, layer, f":{name}", name=name)
                offers.add(_STALE, layer, f":{name}", name=name)
        if _tensors(entry, "keys"):
            offers.add(_FROZEN, layer)
        return call()

    with Patches(offers.trace.model) as patches:
        for layer in offers.trace.model.layers:
            if layer in offers.trace.attributes:
                _around_later_calls(patches, layer, partial(look, layer))
        offers.trace.run()


def _tensors(entry: Any, name: str) -> list[Tensor]:
    held = getattr(entry, name, None)
    return [each for each in (held.values() if isinstance(held, dict) else [held]) if isinstance(each, Tensor)]


def _around_later_calls(patches: Patches, layer: Any, around: _Around) -> None:
    """The first call on a cache is the prompt's, and is left alone."""
    index, uses = patches.places.of[layer].layer, WeakKeyDictionary[Any, int]()

    def run(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(forward, *args, **kwargs)
        cache = next((each for each in (*args, *kwargs.values()) if type(each).__name__.endswith("Cache")), None)
        if cache is None:
            return call()
        uses[cache] = uses.get(cache, -1) + 1
        entries = getattr(cache, "layers", [])[index:]
        return around(entries[0], uses[cache], call) if entries and uses[cache] else call()

    patches.wrap(layer, run)


def _zeroed(name: str, last: float, entry: Any, uses: int, call: Callable[[], Any]) -> Any:
    for state in _tensors(entry, name) if uses <= last else []:
        state.zero_()
    return call()


def _unwritten(name: str, entry: Any, _: int, call: Callable[[], Any]) -> Any:
    before = list(map(torch.clone, _tensors(entry, name)))
    output = call()
    for state, old in zip(_tensors(entry, name), before, strict=True):
        if name in ("keys", "values"):
            state[..., -1, :] = 0
        else:
            state.copy_(old)
    return output


def _make(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    target, _, name = fault.target.partition(":")
    if target != "layer" or name not in _STATES:
        raise fault.error(f"wants layer:NAME, with one of {', '.join(_STATES)}")
    last = 1 if fault.kind == _UNFILLED.kind else torch.inf
    around = partial(_unwritten, name) if fault.kind == _STALE.kind else partial(_zeroed, name, last)
    for layer in patches.places.find(fault, target):
        _around_later_calls(patches, layer, around)


def _freeze(patches: Patches, fault: Fault) -> None:
    fault.no_value()
    if fault.target != "layer":
        raise fault.error("wants the target `layer`")
    hidden = 0

    def count_steps(_: Any, uses: int, call: Callable[[], Any]) -> Any:
        nonlocal hidden
        hidden = uses
        try:
            return call()
        finally:
            hidden = 0

    def hide_their_keys(call: AttentionCall) -> AttentionCall:
        _, keys = call.rows()
        return replace(call, mask=call.additive_mask(call.visible() & (keys < len(keys) - hidden))) if hidden else call

    for layer in patches.places.find(fault, fault.target):
        _around_later_calls(patches, layer, count_steps)
        for module in layer.modules():
            patches.part(AttentionCalls).edit(module, hide_their_keys)


MAKERS = {wording.kind: _make for wording in (_LOST, _UNFILLED, _STALE)} | {_FROZEN.kind: _freeze}
