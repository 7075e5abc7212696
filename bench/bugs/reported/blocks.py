"""Embeddings, MLPs, scans and the residual stream."""

from typing import Any

import torch
from torch import Tensor, nn

from bench import GPT2, GRANITE

from ..patcher import Patcher
from ..registry import model_bug


@model_bug("gemma2", "https://github.com/vllm-project/vllm/issues/3411")
def exact_gelu(port: Patcher) -> None:
    """The MLP uses the exact GELU, where the model was trained with the tanh form."""
    for mlp in port.each("mlp"):
        port.set(mlp, "act_fn", nn.GELU())


@model_bug("lfm2", "https://github.com/nntrainer/nntrainer/pull/4194")
def gate_and_up_swapped(port: Patcher) -> None:
    """The gate and up matrices are read from the file in the wrong order."""
    for mlp in port.each("feed_forward"):
        gate, up = mlp.w1, mlp.w3
        port.set(mlp, "w1", up)
        port.set(mlp, "w3", gate)


@model_bug(GRANITE, "https://github.com/OpenNMT/CTranslate2/pull/1882")
def residual_multiplier_ignored(port: Patcher) -> None:
    """Each block's output is added in full, as in Llama."""
    for layer in port.layers:
        port.set(layer, "residual_multiplier", 1.0)


@model_bug(GPT2, "https://github.com/mlverse/minhub/pull/1")
def parallel_residual(port: Patcher) -> None:
    """The MLP reads the layer's input, not the sum after attention."""
    inputs: list[Tensor] = []

    def keeping(right: Any, hidden: Tensor) -> Any:
        inputs.append(hidden)
        return right(hidden)

    for layer in port.layers:
        port.wrap(layer.ln_1, keeping)
        port.wrap(layer.ln_2, lambda right, _: right(inputs.pop()))


@model_bug("mamba2", "https://github.com/1bit-MONSTER/1bit-MONSTER/pull/1469")
def decay_exponentiated_twice(port: Patcher) -> None:
    """The file holds Mamba's decay rate, `-exp(A_log)`, and the port reads it as `A_log`."""
    for mixer in port.each("mixer"):
        port.edit(mixer.A_log, lambda logarithm: -logarithm.exp())


@model_bug(GRANITE, "https://github.com/ggml-org/llama.cpp/pull/24357")
def embedding_multiplier_skipped(port: Patcher) -> None:
    """The embeddings enter the first layer without `embedding_multiplier`."""
    port.set(port.decoder, "embedding_multiplier", 1.0)


@model_bug("gemma4", "https://github.com/paiml/aprender/pull/2096")
def silu_for_gelu(port: Patcher) -> None:
    """The dense MLP runs Llama's fused SwiGLU, so its gate gets SiLU in place of GELU."""
    for mlp in port.each("mlp"):
        port.set(mlp, "act_fn", nn.SiLU())


@model_bug(GPT2, "https://github.com/nntile/nntile/pull/370")
def mlp_biases_dropped(port: Patcher) -> None:
    """The MLP's two matrices are built without their biases."""
    for matrix in port.each("mlp.c_fc") + port.each("mlp.c_proj"):
        port.edit(matrix.bias, torch.zeros_like)
