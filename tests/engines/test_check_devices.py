"""layerbisect.check_devices, on a resampler that keeps its position tables as MiniCPM's does."""

import pytest
import torch
from layerbisect import DeviceError, check_devices
from support import MODELS
from torch import nn

WIDTH = 16
TABLES = ["pos_embed", "temporal_pos_embed"]


class Resampler(nn.Module):
    """`forgets` names the table that is not moved to the input's device."""

    def __init__(self, forgets=None, as_buffers=True):
        super().__init__()
        self.forgets, self.as_buffers = forgets, as_buffers
        self.query, self.attn = nn.Parameter(torch.randn(4, 1, WIDTH)), nn.MultiheadAttention(WIDTH, 2)
        self.keep("pos_embed", torch.randn(8, 8, WIDTH))
        self.keep("temporal_pos_embed", torch.randn(50, WIDTH))

    def keep(self, name, table):
        if self.as_buffers:
            self.register_buffer(name, table, persistent=False)
        else:
            setattr(self, name, table)

    def placed(self, name, rows, x):
        return rows.to(x.dtype) if name == self.forgets else rows.to(x)

    def forward(self, x, tgt_sizes, times):
        if (edge := tgt_sizes.max().item()) > len(self.pos_embed):
            self.keep("pos_embed", torch.randn(edge, edge, WIDTH))
        padding = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
        codes = []
        for index, (height, width) in enumerate(tgt_sizes):
            codes.append(self.placed("pos_embed", self.pos_embed[:height, :width].reshape(-1, WIDTH), x))
            padding[index, height * width :] = True
        x = x.transpose(0, 1)
        keys = x + nn.utils.rnn.pad_sequence(codes)
        keys = keys + self.placed("temporal_pos_embed", self.temporal_pos_embed[times.tolist()], x)
        return self.attn(self.query.repeat(1, x.shape[1], 1), keys, x, key_padding_mask=padding)[0]


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.resampler = Resampler(**options)

    def forward(self, *inputs, times):
        return self.resampler(*inputs, times)


def check(model, edge=3, **options):
    inputs = torch.randn(2, 2 * edge, WIDTH), torch.tensor([[2, edge], [1, 2]])
    check_devices(model, *inputs, times=torch.tensor([0, 10]), **options)
    model(*inputs, times=torch.tensor([0, 10]))  # the caller's module still has its weights


@pytest.mark.parametrize("edge", [3, 12], ids=["as built", "table grown in the forward"])
@pytest.mark.parametrize("as_buffers", [True, False])
@pytest.mark.parametrize("table", TABLES)
def test_names_the_table_that_stayed(table, as_buffers, edge):
    check(Model(as_buffers=as_buffers), edge)
    with pytest.raises(DeviceError, match=rf"resampler \(Resampler\): `{table}` stayed.*{__name__}.py:\d+") as caught:
        check(Model(forgets=table, as_buffers=as_buffers), edge)
    assert (caught.value.module, caught.value.buffer) == ("resampler", table)
    assert ("move_buffers" in str(caught.value)) == as_buffers


@pytest.mark.parametrize("table", TABLES)
def test_move_buffers_moves_what_module_to_would(table):
    check(Model(forgets=table), move_buffers=True)
    with pytest.raises(DeviceError, match=table):
        check(Model(forgets=table, as_buffers=False), move_buffers=True)


class Does(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward, self.tables = forward.__get__(self), {"eye": torch.eye(3)}


@pytest.mark.parametrize(
    ("forward", "buffer"),
    [
        (lambda self, x: x + torch.arange(3), None),
        (lambda self, x: x @ self.tables["eye"], "tables"),
        (lambda self, x: self.tables["eye"][torch.arange(2, device=x.device)], "tables"),
        (lambda self, x: x.masked_fill(torch.ones(3, 3).bool(), 0), None),
    ],
)
def test_other_ways_to_stay_behind(forward, buffer):
    with pytest.raises(DeviceError) as caught:
        check_devices(nn.Sequential(Does(forward)), torch.ones(3, 3))
    assert (caught.value.module, caught.value.buffer) == ("0", buffer)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * torch.tensor(2.0),
        lambda self, x: x[torch.tensor([0, 1])],
        lambda self, x: x.copy_(self.tables["eye"]),
        lambda self, x: x.cpu() + self.tables["eye"],
        lambda self, x: x[torch.arange(3, device=x.device) > 0].view(2, 3),
        lambda self, x: x + torch.tensor([1, 2, 3], device=x.device),
    ],
)
def test_what_accelerators_allow(forward):
    check_devices(Does(forward), torch.ones(3, 3))


def test_a_branch_on_float_values_cannot_be_checked():
    with pytest.raises(NotImplementedError, match="meta has none"):
        check_devices(Does(lambda self, x: x if x.sum() > 0 else -x), torch.ones(3))


def test_a_whole_transformers_model():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODELS / "qwen3")
    check_devices(model, torch.arange(5)[None])
    model.model.norm.variance_epsilon = torch.full([1], 1e-6)
    with pytest.raises(DeviceError, match=r"model\.norm \(Qwen3RMSNorm\): `variance_epsilon` stayed"):
        check_devices(model, torch.arange(5)[None])
