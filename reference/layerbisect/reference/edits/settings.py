"""The keys of a model's config, by their paths in config.json, such as `text_config.rope_parameters.factor`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..model import Model
from .edit import Stack
from .patches import Patches
from .places import kept_with_model

Read = tuple[type, str]  # a config's class, and an attribute of it

# Keys that transformers' rope functions read if they are there, with what they take them to be if not.
_OPTIONAL_ROPE_KEYS: dict[str, dict[str, Any]] = {
    "default": {"partial_rotary_factor": 1.0},
    "yarn": {"attention_factor": None, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": True},
    "longrope": {"attention_factor": None},
}


@dataclass(frozen=True, eq=False)
class Setting:
    sections: tuple[str, ...]  # the way from the model's config to `config`
    config: Any
    attribute: str
    within: tuple[str, ...]  # the keys that lead on from there, where the attribute is a dict
    value: Any

    @property
    def path(self) -> str:
        return ".".join((*self.sections, self.attribute, *self.within))

    @property
    def name(self) -> str:
        return (self.attribute, *self.within)[-1]

    @property
    def read(self) -> Read:
        return type(self.config), self.attribute

    @property
    def stack(self) -> Stack:
        return "tower" if any("vis" in section for section in self.sections) else "text"

    def attribute_with(self, value: Any) -> Any:
        """What the config's attribute is once this setting has that value."""
        return _replaced(vars(self.config)[self.attribute], self.within, value)


def configured(model: Model) -> Any:
    """The outermost module that transformers builds from a config."""
    return model.module if isinstance(model.module, PreTrainedModel) else model.language


@kept_with_model
def settings_of(model: Model) -> dict[str, Setting]:
    return {setting.path: setting for setting in _settings(configured(model).config, ())}


def record_reads(patches: Patches, note: Callable[[Read], None]) -> None:
    """Notes each attribute that is read from any config."""
    get = PreTrainedConfig.__getattribute__

    def noting(config: Any, name: str) -> Any:
        note((type(config), type(config).attribute_map.get(name, name)))
        return get(config, name)

    patches.set(PreTrainedConfig, "__getattribute__", noting)


def _settings(config: Any, sections: tuple[str, ...]) -> Iterator[Setting]:
    for attribute, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from _settings(value, (*sections, attribute))
        elif not attribute.startswith("_"):
            for within, leaf in _leaves(value, ()):
                yield Setting(sections, config, attribute, within, leaf)


def _leaves(value: Any, within: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(value, dict):
        yield within, value
        return
    for key, inner in (_OPTIONAL_ROPE_KEYS.get(value.get("rope_type", ""), {}) | value).items():
        if isinstance(key, str):
            yield from _leaves(inner, (*within, key))


def _replaced(old: Any, within: tuple[str, ...], value: Any) -> Any:
    return old | {within[0]: _replaced(old.get(within[0]), within[1:], value)} if within else value
