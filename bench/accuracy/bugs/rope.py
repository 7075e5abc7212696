"""The text model's rotary embedding."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..port import Port
from .registry import HYBRID, PICTURED, Draw, bug


@dataclass(frozen=True)
class _Rope:
    theta: float
    frequencies: int
    sections: tuple[int, ...]
    interleaved: bool = True
    factor: float = 1.0
    frequency_type: torch.dtype = torch.float32
    angle_type: torch.dtype = torch.float32

    def angles(self, planes: Tensor) -> Tensor:
        index = torch.arange(self.frequencies)
        speeds = (self.theta ** (-index / self.frequencies) / self.factor).to(self.frequency_type)
        sections = torch.tensor(self.sections)
        if self.interleaved:
            plane = torch.where(index < 3 * sections[index % 3], index % 3, 0)
        else:
            plane = torch.arange(3).repeat_interleave(sections)
        return (planes[plane].T.to(self.angle_type) * speeds.to(self.angle_type)).float().repeat(1, 2)[None]


def _healthy(port: Port) -> _Rope:
    rotary = port.text.rotary_emb
    theta = port.text.config.rope_parameters["rope_theta"]
    return _Rope(theta, len(rotary.inv_freq), tuple(getattr(rotary, "mrope_section", (0, 0, 0))))


def _replace_rope(port: Port, draw: Draw, **changes: Any) -> None:
    rope = replace(_healthy(port), **changes)

    def with_tables(inputs: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        angles, dtype = rope.angles(port.planes), named["hidden_states"].dtype
        return inputs, named | {"position_embeddings": (angles.cos().to(dtype), angles.sin().to(dtype))}

    for attention in draw.blocks("self_attn"):
        port.before(attention, with_tables)


@bug("rope-pairs")
def rope_pairs(port: Port, draw: Draw) -> None:
    def rotate_neighbours(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width = cos.shape[-1]
        cos, sin = cos[:, None, :, : width // 2], sin[:, None, :, : width // 2]
        even, odd = heads[..., 0:width:2], heads[..., 1:width:2]
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)
        return torch.cat([turned, heads[..., width:]], dim=-1)

    def rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotate_neighbours(queries, cos, sin), rotate_neighbours(keys, cos, sin)

    for attention in draw.blocks("self_attn"):
        port.swap_function(attention, "apply_rotary_pos_emb", rotate)


@bug("rope-theta")
def rope_theta(port: Port, draw: Draw) -> None:
    _replace_rope(port, draw, theta=draw.number(1e2, 1e8, healthy=_healthy(port).theta))


@bug("rope-scaling")
def rope_scaling(port: Port, draw: Draw) -> None:
    _replace_rope(port, draw, factor=draw.number(1 / 8, 32))


@bug("rope-partial-ignored", HYBRID)
def rope_partial_ignored(port: Port, draw: Draw) -> None:
    _replace_rope(port, draw, frequencies=port.text.config.head_dim // 2)


@bug("rope-low-precision")
def rope_low_precision(port: Port, draw: Draw) -> None:
    angle_type = torch.bfloat16 if draw.form("angles", "frequencies only") == "angles" else torch.float32
    _replace_rope(port, draw, frequency_type=torch.bfloat16, angle_type=angle_type)


@bug("mrope-blocked", PICTURED)
def mrope_blocked(port: Port, draw: Draw) -> None:
    _replace_rope(port, draw, interleaved=False)


@bug("mrope-t-only", PICTURED)
def mrope_t_only(port: Port, draw: Draw) -> None:
    _replace_rope(port, draw, sections=(0, 0, 0))
