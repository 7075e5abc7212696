"""Keys of the config: a number or a word changed, a flag flipped, a key ignored or left at its class's default."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from transformers import PreTrainedConfig

from ..code import compared_words, files_of
from ..edit import Choice, Fault, Parameter, Plainness, Rows, Scale, Stack, scale_around
from ..offers import Offers, Wording, worded
from ..patches import Change, Patches
from ..places import is_rotary
from ..rebuild import Unbuildable, rebuilder_of
from ..rehearsal import SideInputs
from ..settings import Setting, configured, settings_of
from .expressions import ACTIVATIONS
from .modules import other_counts

_FIX = "Read `{path}` from the config, and use it as the model does."
_SAYS = "; the config says {healthy}"
_FLAG = Wording("config-flag", Plainness.CONFIG, "behaves as if `{path}` were {other}{where}" + _SAYS, _FIX)
_IGNORED = Wording("config-ignored", Plainness.CONFIG, "ignores `{path}`{where}" + _SAYS, _FIX)
_DEFAULT = Wording(
    "config-default", Plainness.CONFIG + 1, "uses {other}, transformers' default, for `{path}`{where}" + _SAYS, _FIX
)
_VALUE = Wording("config-value", Plainness.CONFIG + 2, "uses {value} for `{path}`{where}" + _SAYS, _FIX)
_SWAPPED = Wording(
    "config-swapped",
    Plainness.CONFIG + 3,
    "takes the other of the two values in `{path}` for the layer" + _SAYS,
    "Give each layer its own entry of `{path}`: check the sense of the entries, and that layers count from 0.",
    is_rare=True,
)

# Keys that say nothing about what a forward computes, or that only count its parts.
_IDLE = re.compile(
    r"token_(id|index)|dropout|pdrop|initializer|^init_|use_cache|^output_|return_dict|tie_word|^is_\w*decoder|aux_loss|jitter|pretraining_tp|_in_fp32|"
    r"^(num_hidden_layers|n_layer|depth|vocab_size|architectures|dtype|model_type|transformers_version)$|2id$|2label$"
)
_OF_ROWS = re.compile(r"window$|window_size|attention_chunk")
_COUNTS = re.compile(r"^(num|n)_|top_?k|_groups?$|_heads$|_interval$|_iters$")
_SIZES = re.compile(r"_size$|_dim$|_rank$|_channels$")


@dataclass(frozen=True)
class _Candidate:
    wording: Wording
    parameter: Parameter
    probes: dict[str, Any]  # values to try the edit with, by their words


def offer(offers: Offers) -> None:
    trace = offers.trace
    read = set(trace.readers) | rebuilder_of(trace.model).reads | trace.early_reads
    settings = [s for s in settings_of(trace.model).values() if s.read in read and not _IDLE.search(s.name)]
    trials: dict[tuple[Setting, Wording, str], list[Change]] = {}
    candidates = [(setting, candidate) for setting in settings for candidate in _candidates(offers, setting)]
    rebuilder = rebuilder_of(trace.model)
    built = rebuilder.samples if rebuilder.samples.issuperset(trace.layers) else None
    for setting, candidate in candidates:
        for word, value in candidate.probes.items():
            with suppress(Unbuildable):
                trials[setting, candidate.wording, word] = rebuilder.changes(((setting, value),), built)
    early = {key: changes for key, changes in trials.items() if _may_act_early(offers, key[0], changes)}
    reached = trace.layers_reached({key: partial(_make_all, changes) for key, changes in early.items()})
    for setting, candidate in candidates:
        keys = {word: (setting, candidate.wording, word) for word in candidate.probes}
        working = {word: key for word, key in keys.items() if key in trials and reached.get(key, set()) is not None}
        if isinstance(candidate.parameter, Choice):
            candidate = replace(candidate, parameter=Choice(tuple(working)))
        if working:
            changes = [change for key in working.values() for change in trials[key]]
            layers = {layer for key in working.values() for layer in reached.get(key) or ()}
            _offer_where_it_acts(offers, setting, candidate, changes, layers)


def _make_all(changes: list[Change], patches: Patches) -> None:
    patches.make(changes)


def _may_act_early(offers: Offers, setting: Setting, changes: list[Change]) -> bool:
    """Whether the code before the layers could come out otherwise."""
    places = (offers.places.of.get(change.owner) for change in changes if _is_of_module(change))
    return setting.read in offers.trace.early_reads or any(place and place.stack is None for place in places)


def _offer_where_it_acts(
    offers: Offers, setting: Setting, candidate: _Candidate, changes: list[Change], reached: set[Any]
) -> None:
    trace, places = offers.trace, offers.places.of
    owners = {change.owner for change in changes if _is_of_module(change) and trace.uses(change)}
    here = {*owners, *trace.readers.get(setting.read, ()), *(layer for layer in reached if layer in trace.attributes)}
    layers = {places[module].layer for module in here if places[module].stack == setting.stack}
    outside = [module for module in here if places[module].stack is None]
    in_other_steps = any(_is_of_module(change) and places[change.owner].stack for change in changes) or reached

    def add(target: str, stack: Stack | None, where: str = "") -> None:
        other = _json(next(iter(candidate.probes.values())))
        fields = {"path": setting.path, "healthy": _json(setting.value), "other": other, "where": where}
        edit = worded(candidate.wording, target, candidate.parameter, stack, **fields)
        offers.add_edit(
            replace(edit, **_where(offers, setting, changes)), frozenset(layer for layer in layers if layer is not None)
        )

    if layers:
        add(setting.path, setting.stack)
    elif outside and not in_other_steps:
        add(setting.path, None)
    elif owners.intersection(outside):
        add(f"/{setting.path}", None, " outside the layers")


def _where(offers: Offers, setting: Setting, changes: list[Change]) -> dict[str, Any]:
    """The site and source of a key's edit, where the step uses the key in just one module."""
    trace = offers.trace
    used = {change.owner: change.name for change in changes if _is_of_module(change) and trace.uses(change)}
    used |= dict.fromkeys(trace.readers.get(setting.read, ()), setting.attribute)
    sites = {offers.places.of[module].path for module in used}
    if len(sites) != 1:
        return {}
    module, name = used.popitem()
    return {"site": sites.pop() or None, "source": trace.attributes.get(module, {}).get(name)}


def _candidates(offers: Offers, setting: Setting) -> Iterator[_Candidate]:
    value, name = setting.value, setting.name
    if isinstance(value, bool):
        yield _Candidate(_FLAG, None, {"": not value})
        return
    if name == "rope_type":
        if value != "default":
            yield _Candidate(_IGNORED, None, {"": "default"})
        if value not in ("default", "linear"):
            yield _Candidate(_VALUE, Choice(()), {"linear": "linear"})
        return
    if isinstance(value, int | float) and _could_be_null(setting) and not _COUNTS.search(name):
        yield _Candidate(_IGNORED, None, {"": None})
    if (swapped := _swapped(setting)) is not None:
        yield _Candidate(_SWAPPED, None, {"": swapped})
    default = _default(setting)
    if isinstance(default, int | float | str) and default != value and not _SIZES.search(name):
        yield _Candidate(_DEFAULT, None, {"": default})
    if _OF_ROWS.search(name) and isinstance(value, int) and setting.stack == "text":
        yield _Candidate(_VALUE, Rows(), {"": 1})
    elif words := _other_words(offers, setting):
        yield _Candidate(_VALUE, Choice(()), {word: _parse(setting, Fault("", word)) for word in words})
    elif (isinstance(value, int | float) and math.isfinite(value)) or (value is None and setting.within):
        scale = scale_around(value) if value is not None else replace(scale_around(1.0), healthy=None, usual=(1.0,))
        if name == "partial_rotary_factor":
            scale = Scale(value, tuple(part for part in (0.25, 0.5, 0.75, 1.0) if part != value), (0.05, 1.0))
        yield _Candidate(_VALUE, scale, {"": (value or 1) * 0.5})


def _other_words(offers: Offers, setting: Setting) -> list[str]:
    """The values of a key whose mistakes are a short list rather than a range."""
    value, name = setting.value, setting.name
    if isinstance(value, str):
        if "act" in name:
            return [word for word in ACTIVATIONS if word != value]
        files = files_of(configured(offers.trace.model)) + files_of(offers.trace.model.decoder)
        return sorted({word for file in files for word in compared_words(file, name)} - {value})
    if type(value) is int and name.endswith("_layer"):  # as which of a tower's layers gives the image rows
        return [str(value + 1), str(value - 1)]
    if type(value) is int and (_COUNTS.search(name) or _SIZES.search(name)):
        if re.search("per_tok|top_?k", name) and value <= 16:
            return list(other_counts(value).names)
        near = {1, 2, value - 1, value + 1} if value <= 16 else set()
        return [str(other) for other in sorted((near | {value // 2, value * 2}) - {0, -1, value})]
    if not isinstance(value, list | tuple) or not value or not all(type(item) in (int, float, str) for item in value):
        return []
    # One word stands for a whole list.
    if _is_by_layer(setting):
        return sorted(set(map(str, value))) if 1 < len(set(value)) <= 4 else []
    if name.endswith("_factor"):  # a rope's, one for each frequency
        return ["1"]
    if not all(type(item) is int for item in value):
        return []
    others = [[item + 1 for item in value], [item - 1 for item in value]] if "index" in name or "layer" in name else []
    if "section" in name and len(value) <= 3:
        others = list(map(list, itertools.permutations(value)))
    return list(dict.fromkeys(",".join(map(str, other)) for other in others if other != list(value)))


def _is_by_layer(setting: Setting) -> bool:
    value, layers = setting.value, getattr(setting.config, "num_hidden_layers", None)
    return isinstance(value, list | tuple) and len(value) == layers and not re.search("section|index", setting.name)


def _swapped(setting: Setting) -> list[Any] | None:
    """For a list that gives each layer one of two values."""
    if not _is_by_layer(setting) or len(set(map(repr, setting.value))) != 2:
        return None
    return [next(other for other in setting.value if other != own) for own in setting.value]


def _could_be_null(setting: Setting) -> bool:
    fields = getattr(type(setting.config), "__dataclass_fields__", {})
    return not setting.within and setting.name in fields and "None" in str(fields[setting.name].type)


def _default(setting: Setting) -> Any:
    value = vars(_default_config(setting.config.__class__)).get(setting.attribute)
    for key in setting.within:
        value = value.get(key) if isinstance(value, dict) else None
    return value


@cache
def _default_config(kind: type) -> Any:
    try:
        return kind()
    except Exception:  # some classes have no defaults for their parts
        return PreTrainedConfig()


def _json(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:56]}...]"


def _parse(setting: Setting, fault: Fault) -> Any:
    """The value of a `config-value` fault, in the type of the setting."""
    healthy = setting.value
    if fault.value is None:
        raise fault.error(f"wants a value; the config says {_json(healthy)}")
    if isinstance(healthy, bool):
        raise fault.error(f"{setting.path} is a flag; use config-flag:{setting.path}")
    if isinstance(healthy, list | tuple) and healthy:
        item = replace(setting, value=healthy[0])
        items = [_parse(item, replace(fault, value=word)) for word in fault.value.split(",")]
        return items * len(healthy) if len(items) == 1 else items
    if isinstance(healthy, str):
        # Elsewhere a word can name code to be loaded, so it must be a plain one.
        if not re.fullmatch(r"\w+", fault.value):
            raise fault.error("wants a plain word")
        return fault.value
    if _OF_ROWS.search(setting.name):
        return fault.whole(1)
    number = fault.number()
    return int(number) if number.is_integer() and not isinstance(healthy, float) else number


def _new_value(setting: Setting, fault: Fault) -> Any:
    if fault.kind == _VALUE.kind:
        return _parse(setting, fault)
    fault.no_value()
    if fault.kind == _IGNORED.kind:
        return "default" if setting.name == "rope_type" else None
    if fault.kind == _DEFAULT.kind:
        return _default(setting)
    if fault.kind == _SWAPPED.kind:
        if (swapped := _swapped(setting)) is None:
            raise fault.error(f"{setting.path} doesn't give each layer one of two values")
        return swapped
    if not isinstance(setting.value, bool):
        raise fault.error(f"{setting.path} is not a flag; the config says {_json(setting.value)}")
    return not setting.value


def _is_of_module(change: Change) -> bool:
    return not isinstance(change.owner, PreTrainedConfig)


class ConfigEdits:
    """The config faults of one block. They are made together, since one attribute may derive from several keys."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._faults: dict[Fault, tuple[Setting, Any]] = {}

    def add(self, fault: Fault) -> None:
        setting = settings_of(self._patches.model).get(fault.target.removeprefix("/"))
        if setting is None:
            paths = settings_of(self._patches.model)
            like = [path for path in paths if path.endswith(f".{fault.target}")]
            raise fault.error("the config has no such key" + (f"; did you mean {like[0]}?" if like else ""))
        self._patches.places.check_layers(fault, None if fault.target.startswith("/") else setting.stack)
        self._faults[fault] = (setting, _new_value(setting, fault))

    def make(self) -> None:
        patches, places = self._patches, self._patches.places
        outside = [fault for fault in self._faults if fault.target.startswith("/")]
        everywhere = [fault for fault in self._faults if fault.layers is None and fault not in outside]
        patches.make(self._changes(everywhere, None))
        if outside:
            for change in filter(_is_of_module, self._changes(everywhere + outside, frozenset())):
                if places.of[change.owner].stack is None and not is_rotary(change.owner):
                    patches.make([change])
        by_layer: dict[Any, tuple[Fault, ...]] = {}
        for fault, (setting, _) in self._faults.items():
            for index in sorted(fault.layers or ()):
                layer = places.stacks[setting.stack][index]
                by_layer[layer] = (*by_layer.get(layer, ()), fault)
        for faults in set(by_layer.values()):
            layers = frozenset(layer for layer in by_layer if by_layer[layer] == faults)
            self._make_in_layers(self._changes([*everywhere, *faults], layers), layers)

    def _make_in_layers(self, changes: list[Change], layers: frozenset[Any]) -> None:
        patches, places = self._patches, self._patches.places
        shared = []
        for change in changes:
            owner = places.layer_of(change.owner) if _is_of_module(change) else None
            if owner is None:
                shared.append(change)
            elif owner in layers:
                patches.make([change])
        patch = partial(_make_all, shared)
        patches.part(SideInputs).edit(layers, patch)
        for layer in layers:
            patches.while_running(layer, patch)

    def _changes(self, faults: list[Fault], layers: frozenset[Any] | None) -> list[Change]:
        if not faults:
            return []
        try:
            return rebuilder_of(self._patches.model).changes(tuple(self._faults[fault] for fault in faults), layers)
        except Unbuildable as error:
            raise faults[-1].error(f"the model can't be built that way on the same weights: {error}") from error


def _make(patches: Patches, fault: Fault) -> None:
    patches.part(ConfigEdits).add(fault)


MAKERS = {wording.kind: _make for wording in (_FLAG, _IGNORED, _DEFAULT, _VALUE, _SWAPPED)}
