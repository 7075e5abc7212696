"""The models that bugs are put in, and what they are asked."""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import torch
import transformers

from bench import ROOT
from fixtures.make.pictures import blobs
from fixtures.shrink import Architecture, shrink
from fixtures.shrink.overrides import OVERRIDES

_CORPUS = ROOT / "fixtures" / "make" / "corpus.txt"
_PICTURE = (112, 168)  # wider than one window of Qwen2.5-VL's tower
_GROUPED = {"num_key_value_heads": 2}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + 0.002 * pair for pair in range(16)],
    "long_factor": [64.8 ** (pair / 15) for pair in range(16)],
}
_TRAINED_LENGTH = "original_max_position_embeddings"

# What the published checkpoints have and the default configs lack. Lengths shrink with the prompt, as windows do.
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"rope_parameters": _YARN | {_TRAINED_LENGTH: 128}, "max_position_embeddings": 40 * 128},
    "gemma3": {"text_config": {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8.0}}}},
    "llama": _GROUPED | {"rope_parameters": _LLAMA3 | {_TRAINED_LENGTH: 128}},
    "olmo3": {
        "rope_parameters": {"full_attention": {"rope_type": "yarn", "factor": 8.0, _TRAINED_LENGTH: 128}},
        "max_position_embeddings": 8 * 128,
    },
    "phi3": {"rope_parameters": _LONGROPE | {_TRAINED_LENGTH: 128}, _TRAINED_LENGTH: 128},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
}


@dataclass(frozen=True)
class Request:
    flags: list[str]  # MODEL and INPUT, for `reference` and `probe`
    inputs: dict[str, Any]  # the same, for the model's forward

    @property
    def rows(self) -> int:
        return int(self.inputs["input_ids"].shape[1])


class Subject:
    """A published checkpoint, or a shrunk one that is kept in `folder`."""

    def __init__(self, model: str, folder: Path, seed: int) -> None:
        self.folder, self._seed = folder, f"{seed} {model}"
        folder.mkdir(parents=True, exist_ok=True)
        self.checkpoint = model if "/" in model else str(_shrunk(model, folder / "model", seed))
        self.architecture = Architecture(transformers.AutoConfig.from_pretrained(self.checkpoint).model_type)
        loader: Any = transformers.AutoProcessor if self.architecture.takes_pictures else transformers.AutoTokenizer
        self._processor = loader.from_pretrained(self.checkpoint)
        self.request, self.other_request = self._request(0), self._request(1)

    def load(self) -> Any:
        return self.architecture.auto_model.from_pretrained(self.checkpoint, dtype=torch.float32)

    def _request(self, half: int) -> Request:
        draw = Random(f"{self._seed} {half}")
        prompt = self._prompt(half, draw)
        flags = [self.checkpoint, "--prompt", prompt]
        if not self.architecture.takes_pictures:
            ids = self._processor(prompt, add_special_tokens=False, return_tensors="pt").input_ids
            return Request([*flags, "--raw"], {"input_ids": ids})
        picture = self.folder / f"picture-{half}.png"
        blobs(*_PICTURE, seed=draw.getrandbits(32)).save(picture)
        content = [{"type": "image", "path": str(picture)}, {"type": "text", "text": prompt}]
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self._processor.apply_chat_template([{"role": "user", "content": content}], **settings)
        return Request([*flags, "--image", str(picture)], dict(inputs))

    def _prompt(self, half: int, draw: Random) -> str:
        """From 50 to 90 tokens, out of one half of the corpus."""
        tokenizer = getattr(self._processor, "tokenizer", self._processor)
        words = _CORPUS.read_text().split()
        words = words[half * len(words) // 2 + draw.randrange(30) :]
        least = draw.randint(50, 85)
        starts = (" ".join(words[:count]) for count in range(1, len(words)))
        return next(text for text in starts if len(tokenizer.tokenize(text)) >= least)


def _shrunk(model_type: str, folder: Path, seed: int) -> Path:
    if not folder.exists():
        usual = OVERRIDES.get(model_type, {})
        config = usual.get("config", {}) | _AS_PUBLISHED.get(model_type, {})
        with mock.patch.dict(OVERRIDES, {model_type: usual | {"config": config}}):
            shrink(Architecture(model_type), folder, seed)
    return folder
