"""State that is lost between the calls of a chunked prefill. Decode steps keep theirs."""

from typing import Any

from ..port import Port
from .attention import replace_attention
from .registry import DEEPSTACKED, HYBRID, Draw, bug


def draw_chunk(port: Port, draw: Draw) -> int:
    chunk: int = draw.value(*range(8, 71))
    port.chunk = chunk
    return chunk


@bug("chunk-kv-dropped")
def kv_dropped(port: Port, draw: Draw) -> None:
    draw_chunk(port, draw)
    for layer in draw.all_layers("self_attn"):
        replace_attention(
            port,
            layer.self_attn,
            sees=lambda query, key: (key <= query) & (key >= (0 if port.is_decoding else port.start)),
        )


@bug("chunk-recurrent-state-dropped", HYBRID)
def recurrent_state_dropped(port: Port, draw: Draw) -> None:
    _clear_before_each_chunk(port, draw, "recurrent_states")


@bug("chunk-conv-state-dropped", HYBRID)
def conv_state_dropped(port: Port, draw: Draw) -> None:
    _clear_before_each_chunk(port, draw, "conv_states")


@bug("chunk-deepstack-dropped", DEEPSTACKED)
def deepstack_dropped(port: Port, draw: Draw) -> None:
    draw_chunk(port, draw)
    port.edit("engine deepstack", lambda sets: [] if port.start else sets)


def _clear_before_each_chunk(port: Port, draw: Draw, state: str) -> None:
    draw_chunk(port, draw)
    layers = draw.all_layers("linear_attn")

    def clear(cache: Any) -> Any:
        for layer in layers:
            getattr(cache.layers[layer.linear_attn.layer_idx], state)[0].zero_()
        return cache

    port.edit("cache", clear)
