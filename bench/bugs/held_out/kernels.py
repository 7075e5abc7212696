"""Softmaxes, strides, caches, dispatch and scales."""

from typing import Any

from torch import Tensor

from ..patcher import Patcher, is_decode
from ..registry import Place, kernel_bug
from ..reported.kernels import _ATTENTION, _MLP, _wrap_attention_kernel

_NVFP4_RANGE = 448 * 6  # the largest block scale times the largest value


@kernel_bug("qwen2", "https://github.com/paiml/aprender/issues/2753")
def online_softmax_never_rescaled(port: Patcher) -> Place:
    """The decode kernel's running softmax never shrinks what it has summed when it meets a greater score."""

    def stale(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **others: Any) -> Any:
        if is_decode(query):
            scores = query @ key.repeat_interleave(module.num_key_value_groups, 1).mT * module.scaling
            mask = -scores.cummax(-1).values
        return right(module, query, key, value, mask, **others)

    _wrap_attention_kernel(port, stale)
    return Place(["self_attn"], decode_only=True)


@kernel_bug("gpt_oss", "https://github.com/ROCm/rocm-libraries/issues/12227")
def sink_counted_by_two_splits(port: Patcher) -> Place:
    """Where the window masks a decode step's first split of keys, both that split and the next count the sink."""
    layers = [index for index, kind in enumerate(port.config.layer_types) if kind == "sliding_attention"]

    def twice(right: Any, module: Any, query: Tensor, *args: Any, **others: Any) -> Any:
        output, weights = right(module, query, *args, **others)
        if is_decode(query) and module.layer_idx in layers:
            sink_share = 1 - weights.float().sum(-1, keepdim=True).transpose(1, 2)
            output = (output / (1 + sink_share)).type_as(output)
        return output, weights

    _wrap_attention_kernel(port, twice)
    return Place(["self_attn"], layers, decode_only=True)


@kernel_bug("phi3", "https://github.com/huggingface/kernels-community/issues/106")
def activation_ignores_row_stride(port: Patcher) -> Place:
    """The activation's kernel reads the gate's half of a fused output as if its rows lay end to end."""

    def contiguous(right: Any, gate: Tensor) -> Any:
        return right(gate.as_strided((gate.numel(),), (1,)).view(gate.shape))

    for activation in port.each(site := "mlp.activation_fn"):
        port.wrap(activation, contiguous)
    return Place([site], first_row=1)


@kernel_bug("deepseek_v2", "https://github.com/vllm-project/vllm/pull/17091")
def rope_ignores_head_stride(port: Patcher) -> Place:
    """The rope's kernel turns a slice of each query head in place, and takes the slices to lie end to end."""

    def contiguous(right: Any, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        batch_stride, _, row_stride, _ = query.stride()
        misread = query.as_strided(query.shape, (batch_stride, query.shape[-1], row_stride, 1))
        turned, key = right(misread, key, angles)
        misread.copy_(turned)
        return query, key

    port.wrap(port.code, contiguous, "apply_rotary_emb")
    return Place(["self_attn"], first_row=1)  # row 0 isn't turned


@kernel_bug("llama", "https://github.com/tenstorrent/tt-metal/issues/54742")
def cache_write_misses_next_head(port: Patcher) -> Place:
    """A core that fills the cache past a head's end stays in that head, so the next head's first slots stay empty."""
    lost = port.draw.randint(4, 40)

    def holed(right: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **others: Any) -> Any:
        key, value = key.clone(), value.clone()
        key[:, 1:, :lost] = value[:, 1:, :lost] = 0
        return right(module, query, key, value, *args, **others)

    _wrap_attention_kernel(port, holed)
    return Place(["self_attn"])


@kernel_bug("mamba2", "https://github.com/1bit-MONSTER/1bit-MONSTER/issues/1154")
def decode_norm_without_weight(port: Patcher) -> Place:
    """Mamba's decode kernel is never passed the gated norm's weight, and uses ones."""

    def unweighted(right: Any, hidden: Tensor, gate: Tensor) -> Any:
        output = right(hidden, gate)
        return output / right.__self__.weight if is_decode(gate) else output

    for norm in port.each(site := "mixer.norm"):
        port.wrap(norm, unweighted)
    return Place([site], decode_only=True)


@kernel_bug("mixtral", "https://github.com/vcruz305/vllm-exl3/issues/2")
def expert_choices_read_flat(port: Patcher) -> Place:
    """The experts' kernel indexes a flattened list of choices by row, so each row gets one expert, mostly another's."""

    def flat(right: Any, hidden: Tensor, *routing: Tensor) -> Any:
        return right(hidden, *(each.flatten()[: len(hidden), None] for each in routing))

    for experts in port.each(site := "mlp.experts"):
        port.wrap(experts, flat)
    return Place([site])


@kernel_bug("mistral", "https://github.com/ml-explore/mlx/issues/3550")
def one_row_drops_global_scale(port: Patcher) -> Place:
    """The NVFP4 kernel for one row applies the blocks' scales and leaves out that of the whole matrix."""

    def unscaled(right: Any, hidden: Tensor) -> Any:
        output = right(hidden)
        return output * (_NVFP4_RANGE / right.__self__.weight.abs().max()) if is_decode(hidden) else output

    for matrix in port.each(site := port.draw.choice(_ATTENTION + _MLP), layers := port.some_layers()):
        port.wrap(matrix, unscaled)
    return Place([site], layers, decode_only=True)
