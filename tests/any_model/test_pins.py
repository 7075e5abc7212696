"""Bugs of kernels and caches, and bugs under the noise of 4 bits."""

import gguf
import numpy as np
import pytest
import torch
from any_port import PROMPT, Subject
from support import Dump


def test_a_mistake_in_some_rows_is_found_on_those_rows(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()

    def relu_in_last_tile(_, args, output):
        return torch.cat([output[:, :32], args[0][:, 32:].relu()], 1)

    model.model.layers[1].mlp.act_fn.register_forward_hook(relu_in_last_tile)
    step = subject.unnamed_step(model, tmp_path)
    assert "from row 32 on" in step["summary"] and step["site"].startswith("mlp") and "uses relu" in step["shape"]


def test_wrong_softmax_sums_are_pinned_to_the_heads(tiny, tmp_path):
    subject = tiny("mistral")
    model, random = subject.load(), torch.Generator().manual_seed(0)
    attention = model.model.layers[2].self_attn

    def rescale(_, args):
        heads = args[0].unflatten(-1, (-1, attention.head_dim))
        return (heads * (0.5 + torch.rand(*heads.shape[:-1], 1, generator=random)).to(heads)).flatten(-2)

    attention.o_proj.register_forward_pre_hook(rescale)
    step = subject.unnamed_step(model, tmp_path)
    assert step["site"] == "self_attn.o_proj" and step["shape"].startswith("each head of each row")


def test_a_wrong_kernel_of_all_norms_is_pinned_to_them(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()

    def from_even_channels(_, args, rows):
        squares = args[0].float().square()
        return (rows * (squares.mean(-1, keepdim=True) / squares[..., ::2].mean(-1, keepdim=True)).sqrt()).to(rows)

    layer = model.model.layers[1]
    for norm in (layer.input_layernorm, layer.post_attention_layernorm):
        norm.register_forward_hook(from_even_channels)
    step = subject.unnamed_step(model, tmp_path)
    assert step["site"] == "input_layernorm" and "and of the layer's other norms has its own scale" in step["shape"]


def test_a_stray_bias_is_pinned_to_its_matrix(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()
    bias = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, __, rows: rows + 0.1 * bias.to(rows))
    step = subject.unnamed_step(model, tmp_path)
    assert step["site"].startswith("self_attn.") and "the same vector is added" in step["shape"]


def test_a_state_that_the_prompt_never_hands_over_is_named(tiny, tmp_path):
    subject = tiny("mamba2")
    model = subject.load()

    def forget(_, args, output):
        if args[0].shape[1] > 1:
            output.cache.layers[1].recurrent_states[0].zero_()

    model.register_forward_hook(forget)
    [cause] = subject.explain(subject.dump(model, tmp_path))["causes"]
    assert cause["reproduce"][-1] == "decode-cache-unfilled:layer:recurrent_states@1"


def test_a_cache_that_stops_growing_after_the_prompt_is_named(tiny, tmp_path):
    subject = Subject(tiny("granite").checkpoint, tmp_path, "--prompt", PROMPT[:20])  # so that each key counts
    model, prompt_rows = subject.load(), len(subject.truth["ids"])

    def see_the_prompt(_, args, kwargs):
        rows = kwargs["hidden_states"]
        if rows.shape[1] > 1:
            return None
        mask = rows.new_zeros(1, 1, 1, kwargs["cache"].get_seq_length(1) + 1)
        mask[..., prompt_rows:] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    model.model.layers[1].self_attn.register_forward_pre_hook(see_the_prompt, with_kwargs=True)
    [cause] = subject.explain(subject.dump(model, tmp_path / "ours"))["causes"]
    assert cause["reproduce"][-1] == "decode-cache-frozen:layer@1"


def test_a_forgotten_transposition_is_named(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()
    attention = model.model.layers[1].self_attn

    def scrambled(_, __, rows):
        """After the model's own view and transposition, these are the rows merely reshaped."""
        return rows.view(1, -1, rows.shape[1], attention.head_dim).transpose(1, 2).reshape(rows.shape)

    attention.v_proj.register_forward_hook(scrambled)
    [cause] = subject.explain(subject.dump(model, tmp_path))["causes"]
    assert (cause["id"], cause["layers"]) == ("axes-reshaped", [1]) and "v_proj" in cause["source"]["text"]


@pytest.mark.parametrize("factor", [1, 1.17])
def test_a_simple_quantiser_is_recognised_and_hides_no_faint_bug(tiny, tmp_path, factor):
    """The weights are rounded by llama.cpp's own Python, and one kind of matrix gets more bits, as there."""
    subject = tiny("mistral")
    model = subject.load(dtype=torch.float32)
    for name, weight in model.model.layers.named_parameters():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0 if "v_proj" in name else gguf.GGMLQuantizationType.Q4_0
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    model.model.layers[2].self_attn.scaling *= factor
    report = subject.explain(subject.dump(model, tmp_path), "--precision", "q4", expect=int(factor != 1))
    assert any("4 bits as in Q4_0, in blocks of 32" in notice for notice in report["notices"])
    assert [cause["layers"] for cause in report["causes"]] == [[2]] * (factor != 1)
    if factor != 1:
        assert "No dump can tell it from a mistake in" in report["cause"]["evidence"]


def test_the_search_runs_on_log_probabilities_alone(tiny, tmp_path):
    subject = tiny("granite")
    ids = Dump(subject.ref)["ids"]
    best = (
        subject.load(residual_multiplier=0.73)(torch.tensor(ids).long()[None]).logits[0].float().log_softmax(-1).topk(8)
    )
    ids.tofile(tmp_path / "ids.i32")
    best.indices.numpy().astype(np.int32).tofile(tmp_path / "topk.ids.i32")
    best.values.numpy().tofile(tmp_path / "topk.logits.f32")
    report = subject.explain(tmp_path, "--precision", "bf16")
    # The norms make scaling each block down the same function as scaling the embedding up.
    factor = report["cause"]["value"] ** (-1 if "embedding_multiplier" in report["cause"]["what"] else 1)
    assert (report["tap"], factor) == ("logits", pytest.approx(0.73, rel=0.05))


def test_a_wrong_page_of_keys_is_pinned_to_the_attention(tiny, tmp_path):
    subject = Subject(tiny("granite").checkpoint, tmp_path, "--prompt", PROMPT[:90])  # fewer rows than channels
    model = subject.load()

    def lose_a_page(_, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        if mask.shape[2] > 1:
            mask[..., 30:, 8:19] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    model.model.layers[1].self_attn.register_forward_pre_hook(lose_a_page, with_kwargs=True)
    step = subject.unnamed_step(model, tmp_path / "ours")
    assert step["site"] == "self_attn" and f"{len(subject.truth['ids']) - 30} miss keys" in step["shape"]


def test_a_fused_matrix_that_is_sharded_as_a_whole_is_named(tiny, tmp_path):
    subject = tiny("phi3")
    model = subject.load()
    attention = model.model.layers[1].self_attn
    sizes = [
        heads * attention.head_dim for heads in (model.config.num_attention_heads, *[attention.num_key_value_heads] * 2)
    ]
    ranks = [rank.split([size // 2 for size in sizes]) for rank in attention.qkv_proj.weight.chunk(2)]
    attention.qkv_proj.weight.copy_(torch.cat([share for part in zip(*ranks, strict=True) for share in part]))
    [cause] = subject.explain(subject.dump(model, tmp_path))["causes"]
    assert (cause["id"], cause["site"], cause["layers"]) == ("fused-sharded", "self_attn.qkv_proj", [1])


def test_a_quantiser_that_shrinks_the_weights_is_no_mistake(tiny, tmp_path):
    subject = tiny("smollm3")
    model = subject.load(dtype=torch.float32)
    for weight in (weight for weight in model.model.layers.parameters() if weight.ndim == 2):
        blocks = weight.view(-1, 32)
        levels = (blocks / blocks.abs().amax(-1, keepdim=True) * 7.3).round()
        blocks.copy_(levels * (levels * blocks).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True))
    subject.explain(subject.dump(model, tmp_path), "--precision", "q4", expect=0)


def test_kernels_that_round_towards_zero_are_no_mistake(tiny, tmp_path):
    subject = tiny("granite")
    model = subject.load()

    def truncated(matrix, args, _):
        product = args[0].float() @ matrix.weight.float().T
        return (product.view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()

    for layer in model.model.layers:
        for matrix in (layer.self_attn.o_proj, layer.mlp.down_proj):
            matrix.register_forward_hook(truncated)
    subject.explain(subject.dump(model, tmp_path), expect=0)


def test_columns_that_only_decode_steps_lose_are_pinned_to_their_matrix(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()

    def lose_columns(_, __, rows):
        if rows.shape[1] == 1:
            rows[..., 40:77] = 0

    model.model.layers[1].mlp.up_proj.register_forward_hook(lose_columns)
    step = subject.unnamed_step(model, tmp_path)
    assert step["tap"] == "decode.layer.1.out" and step["site"].startswith("mlp.") and "nothing" in step["shape"]


def test_wrong_block_scales_are_pinned_to_their_matrix(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()
    weight = model.model.layers[2].mlp.gate_proj.weight
    blocks = weight.view(len(weight) // 32, 32, -1, 32)
    blocks *= 0.5 + torch.rand(len(blocks), 1, blocks.shape[2], 1, generator=torch.Generator().manual_seed(0))
    step = subject.unnamed_step(model, tmp_path)
    assert step["site"] == "mlp.gate_proj" and step["shape"].startswith("each block of 32 x 32 weights")


@pytest.mark.parametrize("matrix", ["self_attn.o_proj", "mlp.down_proj"])
def test_garbage_in_a_few_channels_is_pinned_to_its_block(tiny, tmp_path, matrix):
    subject = tiny("mistral")
    model, random = subject.load(), torch.Generator().manual_seed(0)

    def spoil(_, args):
        rows = args[0].clone()
        rows[..., -6:] += 2 * rows.std() * torch.randn(*rows.shape[:-1], 6, generator=random)
        return rows

    model.model.layers[1].get_submodule(matrix).register_forward_pre_hook(spoil)
    step = subject.unnamed_step(model, tmp_path)
    assert step["site"] == matrix.partition(".")[0] and "lies in 6 directions" in step["shape"]


def test_rows_past_a_launch_grid_are_named(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()

    def lose_rows(_, __, rows):
        rows[:, 27:] = 0

    model.model.layers[1].self_attn.q_proj.register_forward_hook(lose_rows)
    [cause] = subject.explain(subject.dump(model, tmp_path))["causes"]
    assert cause["reproduce"][-1] == "rows-unwritten:self_attn.q_proj=27@1"


def test_zero_points_that_are_off_by_one_are_named(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()
    for weight in model.model.layers[2].self_attn.parameters():
        groups = weight.view(-1, 32)
        groups += (groups.amax(1, keepdim=True) - groups.amin(1, keepdim=True)) / 15
    [cause] = subject.explain(subject.dump(model, tmp_path))["causes"]
    assert cause["reproduce"][-1] == "zero-points-shifted:self_attn.all-Linear=32,asymmetric,+1@2"
