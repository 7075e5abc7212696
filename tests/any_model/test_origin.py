"""An error that follows no pattern is pinned to the block that it comes out of, and only if it comes out of one."""

import pytest
import torch
from any_port import Subject
from support import download, sweep


def garbled(rows):
    noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
    return rows + (0.3 * rows.float().std(-1, keepdim=True) * noise).to(rows)


@pytest.mark.parametrize("matrix", ["self_attn.v_proj", sweep("mlp.gate_proj")])
def test_garbage_in_a_block_is_pinned_to_that_block(tiny, tmp_path, matrix):
    subject = tiny("mistral")
    model = subject.load()
    model.model.layers[3].get_submodule(matrix).register_forward_hook(lambda _, __, rows: garbled(rows))
    step = subject.unnamed_step(model, tmp_path)
    assert step["site"] == matrix.partition(".")[0] and "comes out of" in step["shape"]


def test_garbage_in_the_residual_is_pinned_to_no_block(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()
    model.model.layers[3].register_forward_hook(lambda _, __, rows: garbled(rows))
    assert subject.unnamed_step(model, tmp_path)["site"] is None


@pytest.mark.real
@pytest.mark.parametrize(("module", "site"), [sweep("mlp.c_fc", "mlp"), ("", None)])
def test_a_trained_mlp_is_not_blamed_for_garbage_in_the_residual(tmp_path, module, site):
    gpt2 = Subject(download("openai-community/gpt2"), tmp_path, "--raw")
    model = gpt2.load()
    model.transformer.h[6].get_submodule(module).register_forward_hook(lambda _, __, rows: garbled(rows))
    assert gpt2.unnamed_step(model, tmp_path / "ours")["site"] == site
