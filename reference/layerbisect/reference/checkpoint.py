"""Finds a checkpoint, and reads what can be known of it without torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import builtin
from .errors import InputError, blame, notice
from .files import read_json

_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
_PICTURE_KEYS = ("vision_config", "vq_config", "vision_tokenizer_config", "patch_size")
_MAX_LAYERS = 1000


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, an absolute folder or "built-in"
    folder: Path
    config: dict[str, Any]

    @property
    def architecture(self) -> str:
        return str(self.config["model_type"])

    @property
    def revision(self) -> str | None:
        """The hub's commit, for an id and for a folder of the cache."""
        folder = self.folder.resolve()
        return folder.name if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name) else None

    @property
    def has_tower(self) -> bool:
        return any(self.config.get(key) is not None for key in _PICTURE_KEYS) or self.generation is not None

    @property
    def generation(self) -> str | None:
        """Which MiniCPM with a resampler this is, such as `V 2.6` or `o 4.5`; None for any other model."""
        series = {"minicpmv": "V", "minicpmo": "o"}.get(self.architecture)
        with blame(f"{self.folder / 'config.json'}: version"):
            return series and f"{series} {float(self.config.get('version', 2.5))}"  # early 2.5 states none


def find_checkpoint(model: str | None, with_code: bool, revision: str | None = None) -> Checkpoint:
    if revision is not None and (model is None or Path(model).exists()):
        raise InputError(f"--revision is for a Hugging Face id, and {model or builtin.NAME} is not one")
    if model is None:
        notice("no MODEL: using the built-in tiny MiniCPM-V 4.7, whose weights are random")
        name, folder = builtin.NAME, builtin.MODEL
    elif Path(model).is_dir():
        name, folder = str(Path(model).resolve()), Path(model)
    elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) and not Path(model).exists():
        name, folder = model, _download(model, with_code, revision)
    else:
        raise InputError(f"{model}: is not a checkpoint's folder, nor a Hugging Face id such as owner/name")
    config = read_json(folder / "config.json")
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise InputError(f"{folder / 'config.json'}: has no model_type, so it is not a transformers checkpoint")
    _check_depth(config, folder / "config.json")
    return Checkpoint(name, folder, config)


def _check_depth(config: dict[str, Any], path: Path) -> None:
    """transformers builds every layer before it looks at the weights, however many the config claims."""
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key in ("num_hidden_layers", "depth"):
            if isinstance(part.get(key), int) and part[key] > _MAX_LAYERS:
                raise InputError(f"{path}: {key} is {part[key]}, past the limit of {_MAX_LAYERS}")


def _download(model: str, with_code: bool, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*_FILES, "*.py"] if with_code else _FILES
    advice = "to use a checkpoint that you already have, pass its folder as MODEL"
    problem = "can't be downloaded" if "/" in model else "is not a checkpoint's folder, and can't be downloaded"
    with blame(f"{model}: {problem}", advice):
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
