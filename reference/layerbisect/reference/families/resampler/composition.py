"""The model, composed of transformers' Idefics2 tower, torch's attention and transformers' text model.

It takes the same `data` as the code that comes with the published checkpoints, so either can be run.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer

NO_TIME = -1


def sinusoid(positions: Tensor, width: int) -> Tensor:
    """The sines of all frequencies, then the cosines."""
    steps = torch.arange(width // 2, device=positions.device, dtype=torch.float32)
    angles = positions[:, None] * (1.0 / 10000 ** (steps / (width / 2)))
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def grid_code(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """Each patch's code: its column's, then its row's."""
    patches = torch.arange(rows * columns, device=device)
    return torch.cat([sinusoid(patches % columns, width // 2), sinusoid(patches // columns, width // 2)], dim=-1)


class Resampler(nn.Module):
    """One attention from learned queries to the patches of a crop, or of a group of frames."""

    def __init__(self, queries: int, width: int, tower_width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(queries, width))
        self.kv_proj = nn.Linear(tower_width, width, bias=False) if tower_width != width else nn.Identity()
        self.attn = nn.MultiheadAttention(width, width // 128)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))
        self.proj = nn.Parameter(torch.empty(width, width))

    def forward(self, patches: Tensor, grid: tuple[int, int], times: list[int]) -> Tensor:
        """`patches` is frames x patches x tower width, and `times` has each frame's time in tenths of a second."""
        values = self.ln_kv(self.kv_proj(patches))
        width, device = values.shape[-1], values.device
        keys = values + grid_code(*grid, width, device).to(values.dtype)
        if times != [NO_TIME]:
            keys = keys + sinusoid(torch.tensor(times, device=device), width)[:, None].to(values.dtype)
        attended = self.attn(self.ln_q(self.query), keys.flatten(0, 1), values.flatten(0, 1))[0]
        rows: Tensor = self.ln_post(attended) @ self.proj
        return rows


class Composition(nn.Module):
    def __init__(self, config: dict[str, Any], text_config: Any, tower_sees_grid: bool) -> None:
        super().__init__()
        self.llm = transformers.AutoModelForCausalLM.from_config(text_config)
        tower = {
            key: value for key, value in config["vision_config"].items() if not key.startswith(("_", "model_type"))
        }
        tower["num_hidden_layers"] -= config.get("drop_vision_last_layer", True)
        self.vpm: Any = Idefics2VisionTransformer(transformers.models.idefics2.Idefics2VisionConfig(**tower))
        self.resampler = Resampler(config.get("query_num", 64), text_config.hidden_size, self.vpm.config.hidden_size)
        self.tower_sees_grid = tower_sees_grid

    def get_vllm_embedding(self, data: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The embeddings with the image rows in place, and those rows."""
        grids = data["tgt_sizes"][0].tolist()
        patches = self._tower(data["pixel_values"][0], grids, data["tower_mask"])
        rows, first = [], 0
        for times in data["temporal_ids"][0]:
            height, width = grids[first]
            rows.append(self.resampler(patches[first : first + len(times), : height * width], (height, width), times))
            first += len(times)
        embeddings = self.llm.get_input_embeddings()(data["input_ids"])
        for (start, end), image_rows in zip(data["image_bound"][0].tolist(), rows, strict=True):
            embeddings[0, start:end] = image_rows.to(embeddings)
        return embeddings, torch.stack(rows)

    def _tower(self, strips: list[Tensor], grids: list[list[int]], masked: bool) -> Tensor:
        """Runs all crops as one batch, padded to the longest with patches of zeros."""
        weight = self.vpm.embeddings.patch_embedding.weight
        crops = [self._embed(strip.to(weight), *grid) for strip, grid in zip(strips, grids, strict=True)]
        is_real = pad_sequence([crop.new_ones(len(crop), dtype=torch.bool) for crop in crops], batch_first=True)
        padding = self._embed(weight.new_zeros(weight.shape[1:]), 1, 1)
        batch = torch.where(is_real[..., None], pad_sequence(crops, batch_first=True), padding)
        encoded = self.vpm.encoder(inputs_embeds=batch, attention_mask=is_real[:, None, None] if masked else None)
        patches: Tensor = self.vpm.post_layernorm(encoded.last_hidden_state)
        return patches

    def _embed(self, strip: Tensor, rows: int, columns: int) -> Tensor:
        if not self.tower_sees_grid:
            rows, columns = 1, rows * columns
        crop = strip.unflatten(-1, (rows, -1)).transpose(1, 2).flatten(1, 2)
        embedded: Tensor = self.vpm.embeddings(crop[None], crop.new_ones((1, rows, columns), dtype=torch.bool))
        return embedded[0]
