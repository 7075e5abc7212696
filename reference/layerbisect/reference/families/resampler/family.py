"""Reads the published checkpoint layout, and runs the composition or the checkpoint's own code."""

import math
from dataclasses import replace
from typing import Any

import accelerate
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from ... import template
from ...errors import InputError, blame, notice
from ...files import read_json
from ...prompt import Prompt
from ...request import Request
from ..base import Family
from .composition import Composition
from .layout import PICTURE_MARK, VIDEO_MARK, Layout
from .slicing import Slicing

TEXT_MODELS = {"V 2.5": "llama", "V 2.6": "qwen2", "V 4.0": "llama", "V 4.5": "qwen3", "o 4.5": "qwen3"}
_SPEECH = ("apm.", "audio_projection_layer.", "tts.")
_NOT_THE_TEXT_MODELS = ("model_type", "architectures", "auto_map", "vision_config", "dtype", "torch_dtype")


class ResamplerFamily(Family):
    @property
    def generation(self) -> str:
        return self.checkpoint.generation or ""

    def read_config(self) -> Any:
        if self.generation not in TEXT_MODELS:
            supported = ", ".join(TEXT_MODELS)
            raise InputError(f"{self.checkpoint.name}: is MiniCPM-{self.generation}; supported are {supported}")
        text = {key: value for key, value in self.checkpoint.config.items() if key not in _NOT_THE_TEXT_MODELS}
        return transformers.AutoConfig.for_model(TEXT_MODELS[self.generation], **text)

    def read_processor(self) -> Any:
        self.slicing = Slicing.read(read_json(self.checkpoint.folder / "preprocessor_config.json"))
        # The class that tokenizer_config.json names only adds shorthands for the markers.
        return transformers.PreTrainedTokenizerFast.from_pretrained(self.checkpoint.folder, local_files_only=True)

    def placeholder_ids(self) -> list[int]:
        return [self.tokenizer.convert_tokens_to_ids(self.slicing.unk)]

    def image_rows(self, ids: Tensor) -> Tensor:
        """Each run of pads that a marker opens. A port may have a wrong number of them."""
        is_pad, is_image = super().image_rows(ids), torch.zeros_like(ids, dtype=torch.bool)
        for start in self._bounds(ids)[:, 0].tolist():
            is_image[start:] |= is_pad[start:].cumprod(0).bool()
        # A port that lost markers has pads that none opens, and more of them than any text has.
        return is_image if (is_pad & ~is_image).sum() < self.slicing.image_feature_size else is_pad

    def prepare(self, request: Request) -> Prompt:
        if request.video and self.generation == "V 2.5":
            raise InputError("--video: MiniCPM-V 2.5 takes pictures only")
        layout = Layout(self.slicing, self.generation)
        text = layout.expand(self._text(request), request)
        ids = torch.tensor(self.tokenizer.encode(text, add_special_tokens=not request.options.raw), dtype=torch.long)
        if not layout.strips:
            return Prompt(ids, torch.zeros_like(ids, dtype=torch.bool))
        bounds, is_image = self._bounds(ids), torch.zeros_like(ids, dtype=torch.bool)
        if len(bounds) != len(layout.crops):
            raise InputError(
                f"the prompt has markers for {len(bounds)} crops, but its pictures make {len(layout.crops)}"
            )
        for start, end in bounds.tolist():
            is_image[start:end] = True
        counts = [math.prod(grid) for grid in layout.grids]
        data = {
            "pixel_values": [layout.strips],
            "tgt_sizes": [torch.tensor(layout.grids)],
            "image_bound": [bounds],
            "temporal_ids": [layout.times],
            "tower_mask": self._masks_padding(request.options.tower_mask, counts),
        }
        return Prompt(ids, is_image, {"data": data}, torch.cat(layout.strips, -1)[None], layout.crops, counts)

    def skeleton(self) -> Any:
        with blame(f"{self.checkpoint.folder}: its model can't be built"), accelerate.init_empty_weights():
            return self._own_model() if self.local["trust_remote_code"] else self._composition()

    def load(self, dtype: torch.dtype, device_map: str | None) -> Any:
        # Not from_pretrained: that leaves the position tables of the published code unset, being no weights.
        model = self.skeleton()
        files = sorted(self.checkpoint.folder.glob("*.safetensors"))
        stored = {
            name: tensor for file in files for name, tensor in load_file(file).items() if not name.startswith(_SPEECH)
        }
        tied = self.text_config.tie_word_embeddings and "llm.model.embed_tokens.weight" in stored
        if tied:
            stored["llm.lm_head.weight"] = stored["llm.model.embed_tokens.weight"]
        wanted = {name: tensor.shape for name, tensor in model.state_dict().items()}
        misshapen = [
            (name, stored[name].shape, shape)
            for name, shape in wanted.items()
            if name in stored and stored[name].shape != shape
        ]
        self.check_tensors(misshapen, wanted.keys() - stored.keys(), stored.keys() - wanted.keys())
        model.load_state_dict({name: tensor.to(dtype) for name, tensor in stored.items()}, assign=True)
        if tied:
            model.llm.lm_head.weight = model.llm.get_input_embeddings().weight
        return _placed(model.eval(), device_map)

    def language_model(self, model: Any) -> Any:
        return model.llm

    def prefill(self, model: Any, inputs: dict[str, Any]) -> Any:
        if data := inputs.pop("data", None):
            ids = inputs.pop("input_ids")
            strips = [strip.to(ids.device) for strip in data["pixel_values"][0]]
            inputs["inputs_embeds"] = model.get_vllm_embedding(data | {"input_ids": ids, "pixel_values": [strips]})[0]
        elif "position_ids" in inputs:  # --inputs-from puts its image rows into the embeddings
            inputs["inputs_embeds"] = model.llm.get_input_embeddings()(inputs.pop("input_ids"))
        return model.llm(**inputs)

    def _composition(self) -> Composition:
        return Composition(self.checkpoint.config, self.text_config, tower_sees_grid=self.generation != "V 2.5")

    def _own_model(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(self.checkpoint.folder, **self.local)
        config.init_audio = config.init_tts = False
        return transformers.AutoModel.from_config(config, trust_remote_code=True, dtype=torch.float32)

    def _text(self, request: Request) -> str:
        text, chat = request.text, request.chat()
        if request.options.raw:
            video = VIDEO_MARK if request.video and VIDEO_MARK not in text else ""
            return PICTURE_MARK * (len(request.pictures) - text.count(PICTURE_MARK)) + video + text
        if self.generation.endswith("4.5"):  # as their own chat() does
            chat = replace(chat, chat_template_kwargs={"enable_thinking": False} | chat.chat_template_kwargs)
        messages = template.as_text(chat, image=PICTURE_MARK, video=VIDEO_MARK)
        return template.render(self.tokenizer, chat, messages, self.checkpoint.name)

    def _bounds(self, ids: Tensor) -> Tensor:
        """The first row and the end of each crop's pads. A pad that no marker opens is ordinary text."""
        openers = self.tokenizer.convert_tokens_to_ids([self.slicing.im_start, self.slicing.slice_start])
        opens = torch.isin(ids[:-1], torch.tensor(openers)) & (ids[1:] == self.placeholder_ids()[0])
        starts = opens.nonzero().flatten() + 1
        return torch.stack([starts, starts + self.slicing.image_feature_size], dim=1)

    def _masks_padding(self, choice: str, counts: list[int]) -> bool:
        is_padded = len(set(counts)) > 1
        masked = choice == "always" or (choice == "auto" and is_padded)
        if self.local["trust_remote_code"]:
            notice("the checkpoint's own code decides on the tower's mask")
        else:
            crops = f"{len(counts)} crops, " + ("padded" if is_padded else "none padded")
            notice(f"tower: {crops}; " + ("mask built, masked attention" if masked else "no mask, unmasked attention"))
        return masked


def _placed(model: Any, device_map: str | None) -> Any:
    if device_map != "auto":
        return model.to(device_map or "cpu")
    whole = [type(part).__name__ for part in (model.vpm, model.resampler, model.llm.model.layers[0])]
    memory = accelerate.utils.get_balanced_memory(model, no_split_module_classes=whole)
    return accelerate.dispatch_model(model, accelerate.infer_auto_device_map(model, memory, whole))
