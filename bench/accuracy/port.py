"""Somebody else's engine: transformers' modules, driven by a prefill loop of its own, with places to break it."""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, TypeVar

import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import DynamicCache

from .subjects import DECODE_STEPS, Input

T = TypeVar("T")
# What a bug can rewrite on its way through. A stage that starts with "engine" comes after its tap was taken.
Stage = Literal[
    "text",
    "ids",
    "layout",  # 4 x rows: the ids above the three position planes
    "pixels",
    "pooled",
    "engine pooled",
    "positions",  # 3 x (prompt rows + decode steps)
    "engine positions",
    "engine deepstack",  # one chunk's sets
    "cache",  # before each chunk of the prompt but the first
]


class Port:
    """One run. Whatever a bug patches is put back when `stack` closes."""

    def __init__(self, model: Any, processor: Any, stack: ExitStack) -> None:
        self.model, self.processor, self.stack = model, processor, stack
        self.text = model.get_decoder()
        self.layers: list[Any] = list(self.text.layers)
        self.modeling: Any = sys.modules[type(self.text).__module__]
        self.is_minicpm = hasattr(model.model, "vision_tower")
        self.is_qwen = hasattr(model.model, "visual")
        self.chunk = 0
        self.turns_pictures_upright = True
        self.is_teacher_forced = False

        # Where the run is, for bugs to look at.
        self.processed: dict[str, Any] = {}
        self.is_image = torch.empty(0)  # of each prompt row
        self.start = 0  # the first row of the call in progress
        self.planes = torch.empty(0)  # that call's positions

        self._edits: dict[Stage, list[Callable[[Any], Any]]] = defaultdict(list)
        self._taps: dict[str, list[Tensor]] = defaultdict(list)

    @property
    def tower_layers(self) -> list[Any]:
        inner = self.model.model
        if self.is_qwen:
            return list(inner.visual.blocks)
        return list((inner.vision_tower if self.is_minicpm else inner.vision_model).encoder.layers)

    @property
    def is_decoding(self) -> bool:
        return self.start >= len(self.is_image)

    def edit(self, stage: Stage, change: Callable[[Any], Any]) -> None:
        self._edits[stage].append(change)

    def swap(self, owner: Any, name: str, value: Any, stack: ExitStack | None = None) -> None:
        (stack or self.stack).callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def swap_weight(self, weight: Any, values: Tensor) -> None:
        self.swap(weight, "data", values.contiguous())

    def swap_function(self, module: Any, name: str, value: Any) -> None:
        """Replaces a global of the text model's source file, but only while `module` runs."""
        running = self.stack.enter_context(ExitStack())
        self.before(module, lambda *_: self.swap(self.modeling, name, value, running))
        self.after(module, lambda _: running.close())

    def before(self, module: Any, hook: Callable[[Any, dict[str, Any]], Any]) -> None:
        """`hook` gets the arguments and keywords of each call, and may return others."""
        self.stack.enter_context(module.register_forward_pre_hook(lambda _, *call: hook(*call), with_kwargs=True))

    def after(self, module: Any, hook: Callable[[Any], Any]) -> None:
        """`hook` gets the output of each call, and may return another."""
        self.stack.enter_context(module.register_forward_hook(lambda _, __, output: hook(output)))

    @torch.no_grad()
    def run(self, given: Input) -> dict[str, Tensor]:
        """Prefills and decodes, and gives every tap."""
        ids, planes = self._lay_out(given)
        embeddings, deepstack = self._embed(ids)
        planes = torch.cat([planes, (planes.max() + 1 + torch.arange(DECODE_STEPS)).expand(3, -1)], dim=1)
        planes = self._edited("positions", planes)
        used = self._edited("engine positions", planes)
        self._tap_text_layers()
        cache = DynamicCache(config=self.text.config)
        for rows in torch.arange(len(ids)).split(self.chunk or len(ids)):
            self.start = int(rows[0])
            cache = self._edited("cache", cache) if self.start else cache
            choice = self._feed(ids[rows], embeddings[rows], used[:, rows], cache, self._deepstack(deepstack, rows))
        for step in range(DECODE_STEPS):
            self.start = len(ids) + step
            token = torch.tensor([given.decoded()[step] if self.is_teacher_forced else choice])
            choice = self._feed(token, self.text.embed_tokens(token), used[:, [self.start]], cache, {})
        taps = {tap: torch.cat(parts) for tap, parts in self._taps.items()}
        return taps | {"positions": planes[:, : len(ids)], "decode.positions": planes[:, len(ids) :]}

    def _edited(self, stage: Stage, value: T) -> T:
        for change in self._edits[stage]:
            value = change(value)
        return value

    def _lay_out(self, given: Input) -> tuple[Tensor, Tensor]:
        content = [*({"type": "image"} for _ in given.pictures), {"type": "text", "text": given.prompt}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        pictures: list[Any] = [Image.open(file) for file in given.pictures]
        if self.turns_pictures_upright:
            pictures = [ImageOps.exif_transpose(picture) for picture in pictures]
        self.processed = self.processor(
            text=[self._edited("text", text)],
            images=[pictures] if pictures else None,
            add_special_tokens=False,
            return_tensors="pt",
            **({} if given.is_sliced else {"do_image_splitting": False}),
        )
        ids = self._edited("ids", self.processed["input_ids"][0])
        planes = torch.arange(len(ids)).expand(3, -1)
        if pictures and self._grids():
            kinds = (ids[None] == self.model.config.image_token_id).int()
            planes = self.model.model.get_rope_index(ids[None], kinds, **self._grids())[0][:, 0]
        layout = self._edited("layout", torch.cat([ids[None], planes]))
        self.is_image = layout[0] == self.model.config.image_token_id
        return layout[0], layout[1:]

    def _grids(self) -> dict[str, Tensor]:
        name = "target_sizes" if self.is_minicpm else "image_grid_thw"
        return {name: self.processed[name]} if name in self.processed else {}

    def _embed(self, ids: Tensor) -> tuple[Tensor, list[Tensor]]:
        embeddings = self.text.embed_tokens(ids)
        if not self.is_image.any():
            self._taps["pooled"].append(embeddings[:0])
            return embeddings, []
        self.before(self.tower_layers[0], lambda inputs, _: self._take("vision.embed", inputs[0]))
        for index, layer in enumerate(self.tower_layers):
            self._tap(layer, f"vision.layer.{index}.out")
        pixels = self._edited("pixels", self.processed["pixel_values"])
        features = self.model.model.get_image_features(pixels, **self._grids(), return_dict=True)
        pooled = self._edited("pooled", torch.cat(list(features.pooler_output)))
        deepstack = [torch.cat(rows) for rows in features.get("deepstack_features", [])]
        self._taps |= {"pixels": [pixels], "pooled": [pooled]}
        self._taps |= {f"deepstack.{index}": [rows] for index, rows in enumerate(deepstack)}
        embeddings[self.is_image] = self._edited("engine pooled", pooled).to(embeddings.dtype)
        return embeddings, deepstack

    def _deepstack(self, sets: list[Tensor], rows: Tensor) -> dict[str, Any]:
        is_image = self.is_image[rows]
        image_rows = (self.is_image.cumsum(0) - 1)[rows][is_image]
        sets = self._edited("engine deepstack", [values[image_rows] for values in sets])
        return {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": sets} if sets else {}

    def _feed(self, ids: Tensor, embeddings: Tensor, planes: Tensor, cache: Any, deepstack: dict[str, Any]) -> int:
        self.planes = planes
        hidden = self.text(
            inputs_embeds=embeddings[None],
            position_ids=planes[:, None] if hasattr(self.text.rotary_emb, "mrope_section") else planes[:1],
            # Without a mask, transformers would take positions that jump for the starts of packed sequences.
            attention_mask=torch.ones(1, self.start + len(ids), dtype=torch.long),
            cache=cache,
            use_cache=True,
            **deepstack,
        ).last_hidden_state[0]
        choices = self.model.lm_head(hidden).argmax(-1)
        for tap, values in {"ids": ids, "embed": embeddings, "final_norm": hidden, "argmax": choices}.items():
            self._take(tap, values)
        return int(choices[-1])

    def _tap_text_layers(self) -> None:
        for index, layer in enumerate(self.layers):
            mixer = layer.self_attn if hasattr(layer, "self_attn") else layer.linear_attn
            for part, module in {"attn": mixer, "mlp": layer.mlp, "out": layer}.items():
                self._tap(module, f"layer.{index}.{part}")

    def _tap(self, module: Any, tap: str) -> None:
        self.after(module, lambda output: self._take(tap, output if isinstance(output, Tensor) else output[0]))

    def _take(self, tap: str, values: Tensor) -> None:
        rows = values[0] if values.dim() == 3 else values
        self._taps[f"decode.{tap}" if self.is_decoding else tap].append(rows.clone())
