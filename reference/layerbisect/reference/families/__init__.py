"""What differs between models: how a request becomes their inputs, and how they are loaded and called."""

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from ..checkpoint import Checkpoint
from ..errors import InputError
from .base import Family
from .idefics3 import Idefics3
from .minicpm import MiniCPM
from .qwen import Qwen
from .resampler.family import ResamplerFamily
from .vision import VisionFamily

_VISION: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "minicpmv4_6": MiniCPM,
    "minicpmv4_7": MiniCPM,
    "qwen3_5": Qwen,
    "qwen3_vl": Qwen,
}
_TEXT = ("llama", "qwen2", "qwen3", "qwen3_5_text")
_LIKE_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe")
_KNOWN = (*_VISION, "minicpmv", "minicpmo", *_TEXT)


def open_family(checkpoint: Checkpoint, trust_remote_code: bool) -> Family:
    architecture = checkpoint.architecture
    if checkpoint.generation:
        return ResamplerFamily(checkpoint, trust_remote_code, known=True)
    if architecture not in CONFIG_MAPPING and not (trust_remote_code and "auto_map" in checkpoint.config):
        raise InputError(
            f"{checkpoint.name}: has the unknown architecture {architecture!r}. Supported: {', '.join(_KNOWN)}, and "
            "any other language or vision-language model in transformers; --trust-remote-code runs a checkpoint's own"
        )
    if architecture in _LIKE_QWEN:
        return Qwen(checkpoint, trust_remote_code, known=False)
    has_processor = architecture in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or any(
        checkpoint.folder.glob("*processor_config.json")
    )
    family = _VISION.get(architecture, VisionFamily if checkpoint.has_tower and has_processor else Family)
    return family(checkpoint, trust_remote_code, known=architecture in _KNOWN)
