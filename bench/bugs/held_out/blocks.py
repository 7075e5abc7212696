"""Embeddings, MLPs and the residual stream."""

import torch

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("gemma2", "https://github.com/labscommunity/cascadia/issues/61")
def embeddings_not_scaled_by_width(port: Patcher) -> None:
    """An exporter written for Llama doesn't multiply the embeddings by the root of the model's width."""
    port.edit(port.decoder.embed_tokens.embed_scale, torch.ones_like)
