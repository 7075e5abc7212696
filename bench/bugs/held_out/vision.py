"""Towers, and how their rows reach the text model."""

import torch
from torch import Tensor

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("qwen2_vl", "https://github.com/1bit-MONSTER/1bit-MONSTER/pull/1453")
def tower_without_rope(port: Patcher) -> None:
    """The tower's queries and keys go to the attention without their 2D rope."""
    port.set(port.code, "apply_rotary_pos_emb_vision", lambda query, key, *_: (query, key))


@model_bug("lfm2_vl", "https://github.com/lablup/mlxcel/pull/1619")
def patch_channels_first(port: Patcher) -> None:
    """SigLIP 2 gets each patch colour by colour, not pixel by pixel; the report had the patches out of order too."""

    def by_colour(patches: Tensor) -> Tensor:
        return torch.unflatten(patches, -1, (-1, 3)).mT.flatten(-2)

    matrix = port.model.model.vision_tower.embeddings.patch_embedding
    port.wrap(matrix, lambda right, patches: right(by_colour(patches)))


@model_bug("qwen3_vl", "https://github.com/microsoft/onnxruntime-genai/pull/2513")
def deepstack_dropped(port: Patcher) -> None:
    """The features of the tower's inner layers are never added to the first text layers' image rows."""
    port.set(port.decoder, "_deepstack_process", lambda hidden, *_: hidden)
