"""Any vision-language model that transformers has a processor for."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.video_utils import VideoMetadata

from .. import template
from ..errors import InputError, blame
from ..prompt import Crop, Prompt
from ..request import Request
from ..video import Video
from .base import Family, accepted


class VisionFamily(Family):
    auto_model = "AutoModelForImageTextToText"
    auto_processor = "AutoProcessor"
    patch_axis: ClassVar[int] = 0  # of pixel_values

    def prepare(self, request: Request) -> Prompt:
        inputs = self._process(request)
        ids = inputs.pop("input_ids")[0]
        inputs.pop("video_metadata", None)
        if not self._needs_mask:
            inputs.pop("attention_mask", None)
        if not (request.pictures or request.video):
            return Prompt(ids, torch.zeros_like(ids, dtype=torch.bool))
        # A few processors give bf16.
        inputs = tree_map_only(Tensor, lambda value: value.float() if value.is_floating_point() else value, inputs)
        pixels = [inputs[key] for key in ("pixel_values", "pixel_values_videos") if key in inputs]
        is_image = self.image_rows(ids)
        prompt = Prompt(ids, is_image, inputs, torch.cat(pixels, self.patch_axis) if pixels else None)
        crops = self.crops(request, prompt)
        adds_up = sum(crop.rows * crop.columns for crop in crops) == is_image.sum()
        return replace(prompt, crops=crops if adds_up else [])

    @property
    def _needs_mask(self) -> bool:
        """One unpadded prompt needs no mask, but without it Qwen's Omni models give a picture flat positions."""
        return self.checkpoint.architecture.endswith("_thinker")

    def placeholder_ids(self) -> list[int]:
        ids = (getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video"))
        return [token for token in ids if token is not None]

    def image_row_inputs(self, is_image: Tensor) -> dict[str, Any]:
        # Gemma 3 lets the rows of a picture attend to each other in both directions.
        return {"token_type_ids": is_image[None].long()} if self.checkpoint.architecture == "gemma3" else {}

    def decode_inputs(self, prompt: Prompt, earlier_rows: int, rows: int) -> dict[str, Any]:
        """With cross-attention, new rows see the pictures that the prompt's last row saw."""
        mask = prompt.inputs.get("cross_attention_mask")
        return {} if mask is None else {"cross_attention_mask": mask[:, -1:].expand(-1, rows, -1, -1)}

    def model_class(self) -> Any:
        """Some models with a tower are listed only as causal language models, as most with their own code are."""
        own_classes = self.checkpoint.config.get("auto_map", {}) if self.local["trust_remote_code"] else {}
        if self.auto_model in own_classes or type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return super().model_class()
        return transformers.AutoModelForCausalLM

    def raw_placeholder(self, kind: str) -> tuple[str, str]:
        """The token that stands for an `image` or a `video`, and the text that --raw adds where it is missing."""
        if not accepted(type(self.processor).__init__, {"chat_template": None}):
            return "", ""  # a processor from before chat templates puts the picture in by itself
        token = (kind == "image" and getattr(self.processor, "boi_token", None)) or getattr(
            self.processor, f"{kind}_token"
        )
        return token, token

    def processor_options(self, request: Request) -> dict[str, dict[str, Any]]:
        return {"images_kwargs": {}, "videos_kwargs": {}}

    def crops(self, request: Request, prompt: Prompt) -> list[Crop]:
        """Knows no grids, so it can only tell the pictures apart when each has one run of rows."""
        is_image, lengths = prompt.is_image.unique_consecutive(return_counts=True)
        runs = lengths[is_image].tolist()
        return (
            [Crop(index, 1, rows, None) for index, rows in enumerate(runs)]
            if len(runs) == len(request.pictures)
            else []
        )

    def positions(self, prompt: Prompt) -> Tensor:
        if prompt.pixels is None:
            return super().positions(prompt)
        rope_index = getattr(self.skeleton().base_model, "get_rope_index", None)
        if rope_index is None:
            return super().positions(prompt)
        planes: Tensor = rope_index(prompt.ids[None], **accepted(rope_index, prompt.inputs))[0]
        return planes[-3:, 0]

    def _process(self, request: Request) -> dict[str, Any]:
        name = self.checkpoint.name
        if request.video and not hasattr(self.processor, "video_processor"):
            raise InputError(f"--video: {self.checkpoint.architecture} takes pictures only")
        chat = request.chat()
        text = (
            self._raw_text(request)
            if request.options.raw
            else template.render(self.processor, chat, chat.messages, name)
        )
        start = self.tokenizer.bos_token
        arguments: dict[str, Any] = self.processor_options(request) | {"text": [text], "return_tensors": "pt"}
        if request.options.raw or (start and text.startswith(start)):  # as apply_chat_template decides
            arguments["add_special_tokens"] = False
        if request.pictures:
            arguments["images"] = [[picture.image for picture in request.pictures]]
        if request.video:
            frames, metadata = self._frames(request.video)
            arguments["videos"] = [frames]
            arguments["videos_kwargs"] |= {"video_metadata": [metadata], "do_sample_frames": False}
        with blame(f"{name}: its processor refused the input"):
            return dict(self.processor(**arguments))

    def _raw_text(self, request: Request) -> str:
        text = request.text
        for kind, count in (("video", int(request.video is not None)), ("image", len(request.pictures))):
            if count:
                token, placeholder = self.raw_placeholder(kind)
                text = placeholder * (count - text.count(token)) + text
        return text

    def _frames(self, video: Video) -> tuple[Tensor, VideoMetadata]:
        # A tower that takes frames in pairs refuses a single one, though it repeats the last of an odd number.
        copies = getattr(self.processor.video_processor, "temporal_patch_size", 1) if len(video.frames) == 1 else 1
        frames = torch.from_numpy(np.stack([np.asarray(frame.image) for frame in video.frames * copies]))
        count = video.samples[-1] + 1
        metadata = VideoMetadata(count, video.fps, duration=count / video.fps, frames_indices=video.samples * copies)
        return frames.permute(0, 3, 1, 2).contiguous(), metadata
