"""Each edit is offered for a model, and computes what the same mistake does when it is patched into transformers."""

from contextlib import ExitStack, suppress
from functools import cache

import pytest
import torch
from layerbisect.reference.checkpoint import find_checkpoint
from layerbisect.reference.edits import Choice, Fault, applied, derive, derive_early
from layerbisect.reference.options import Options
from layerbisect.reference.session import Session
from torch import nn

from bench.bugs.patcher import Patcher
from bench.bugs.registry import all_bugs
from bench.bugs.reported.common import wrap_attention_kernel
from bench.bugs.subjects import Subject

CHUNK = 24
REPORTED = {bug.name: bug.patch for bug in all_bugs()}


class Edited:
    def __init__(self, model_type, folder):
        subject = Subject(model_type, folder, seed=1)
        self.request, self.port = subject.request, subject.load()
        self.model = Session(find_checkpoint(subject.checkpoint, with_code=False), Options()).model
        offered = derive(self.model, self.run, lambda: True, False)
        for stack in ("text", "tower")[: 1 + bool(self.model.tower)]:
            offered += derive_early(self.model, stack, self.run, False)
        self.edits = [edit for edit, _ in offered]

    @torch.no_grad()
    def run(self, module=None):
        return (module or self.model.module)(**self.request.inputs, use_cache=False).logits

    def with_patch(self, patch):
        with ExitStack() as undo:
            patch(Patcher(self.port, self.request.rows, "", undo))
            return self.run(self.port)

    def with_each_edit(self, start, value):
        for edit in (edit for edit in self.edits if edit.key.startswith(start)):
            for name in edit.parameter.names if isinstance(edit.parameter, Choice) else [value]:
                with suppress(RuntimeError, IndexError), applied(self.model, [Fault(edit.key, name)]):
                    yield self.run()


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    return cache(lambda model_type: Edited(model_type, tmp_path_factory.mktemp(model_type)))


def with_mask(port, shows):
    def masked(right, module, query, key, value, *mask, **others):
        if not mask:  # the tower names it
            return right(module, query, key, value, **others)
        rows = torch.arange(query.shape[2])
        mask = torch.zeros(len(rows), len(rows)).masked_fill(~shows(rows[:, None], rows), -torch.inf)
        return right(module, query, key, value, mask[None, None], **others)

    wrap_attention_kernel(port, masked)


def mask_from_first_key(port):
    with_mask(port, lambda query, key: key <= query % CHUNK)


def picture_sees_itself(port):
    is_image = []

    def noting(right, **inputs):
        is_image.append(inputs["input_ids"][0] == port.model.config.image_token_id)
        return right(**inputs)

    port.wrap(port.model, noting)
    with_mask(port, lambda query, key: (key <= query) | (is_image[0][query] & is_image[0][key]))


def padding_in_the_softmax(port):
    def padded(right, module, query, key, value, mask, **others):
        rows = query.shape[2]
        key, value = (torch.cat([each, 0 * each[:, :, : -rows % CHUNK]], 2) for each in (key, value))
        mask = torch.cat([torch.full([rows, rows], -torch.inf).triu(1), torch.zeros(rows, -rows % CHUNK)], 1)
        return right(module, query, key, value, mask[None, None], **others)

    wrap_attention_kernel(port, padded)


def first_key_head_for_all(port):
    for matrix in port.each("self_attn.k_proj") + port.each("self_attn.v_proj"):
        port.edit(matrix.weight, lambda rows: rows.chunk(2)[0].repeat(2, 1))


def qkv_read_by_key_head(port):
    for attention in port.each("self_attn"):
        matrices = attention.q_proj, attention.k_proj, attention.v_proj
        runs = torch.cat([matrix.weight for matrix in matrices]).unflatten(0, (2, -1))
        for matrix, rows in zip(matrices, runs.split([len(each.weight) // 2 for each in matrices], 1), strict=True):
            port.edit(matrix.weight, lambda _, rows=rows: rows.flatten(0, 1))


def second_stage_loads_the_first(port):
    for layer, source in zip(port.layers[2:], port.layers, strict=False):
        for weight, taken in zip(layer.parameters(), source.parameters(), strict=True):
            port.edit(weight, lambda _, taken=taken: taken.data)


def activation_of_the_product(port):
    for mlp in port.each("mlp"):
        port.set(mlp, "forward", lambda x, mlp=mlp: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x) * mlp.up_proj(x))))


def mlp_beside_the_attention(port):
    inputs = []
    for layer in port.layers:
        port.wrap(layer.input_layernorm, lambda right, rows: inputs.append(rows) or right(rows))
        port.wrap(layer.post_attention_layernorm, lambda right, _: right(inputs.pop()))


def norms_on_the_sums(port):
    def as_in_bert(right, rows, **others):
        layer = right.__self__
        rows = layer.input_layernorm(rows + layer.self_attn(rows, **others)[0])
        return layer.post_attention_layernorm(rows + layer.mlp(rows))

    for layer in port.layers:
        port.wrap(layer, as_in_bert)


def rope_in_bf16(port):
    def rounded(right, rows, position_ids):
        angles = (position_ids[..., None].bfloat16() * right.__self__.inv_freq.bfloat16()).float().tile(2)
        return angles.cos(), angles.sin()

    port.wrap(port.decoder.rotary_emb, rounded)


def sines_without_the_factor(port):
    def unscaled(right, *args, **others):
        cos, sin = right(*args, **others)
        return cos, sin / right.__self__.attention_scaling

    port.wrap(port.decoder.rotary_emb, unscaled)


def partial_rope_pairs_half_heads(port):
    def whole_head(right, query, key, cos, sin):
        idle = (query.shape[-1] - cos.shape[-1]) // 2
        cos, sin = (
            nn.functional.pad(each.chunk(2, -1)[0], (0, idle), value=fill) for each, fill in [(cos, 1), (sin, 0)]
        )
        return right(query, key, cos.tile(2), sin.tile(2))

    port.wrap(port.code, whole_head, "apply_rotary_pos_emb")


def state_lost_between_chunks(port):
    for mixer in port.each("linear_attn"):
        port.wrap(
            mixer, lambda right, hidden_states, **_: torch.cat(list(map(right, hidden_states.split(CHUNK, 1))), 1)
        )


def kernel_read_tap_by_tap(port):
    for convolution in port.each("linear_attn.conv1d"):
        port.edit(convolution.weight, lambda kernel: kernel.view(kernel.shape[::-1]).permute(2, 1, 0).contiguous())


def softmax_before_the_choice(port):
    def unnormalised(right, rows):
        logits, _, chosen = right(rows)
        return logits, logits.softmax(-1).gather(-1, chosen), chosen

    for router in port.each("mlp.router"):
        port.wrap(router, unnormalised)


def shared_gate_on_all_experts(port):
    def gated(right, rows):
        block = right.__self__
        gate = block.shared_expert_gate(rows).sigmoid()
        return (right(rows) + (1 - gate) * block.shared_expert(rows)) * gate

    for block in port.each("mlp"):
        port.wrap(block, gated)


def merger_takes_channels_first(port):
    width = port.model.config.vision_config.embed_dim
    matrix = port.model.model.visual.merger.mlp[0]
    port.wrap(matrix, lambda right, rows: right(rows.unflatten(-1, (-1, width)).mT.flatten(-2)))


def tower_rope_in_raster_order(port):
    def raster(right, rows, positions):
        heights, widths = positions.T
        return right(rows, torch.stack([heights.sort().values, widths], -1))

    port.wrap(port.model.model.visual.rotary_emb, raster)


def positions_stored_by_token(port):
    port.wrap(port.decoder.rotary_emb, lambda right, rows, planes: right(rows, planes[:, 0].T.reshape(planes.shape)))


@pytest.mark.parametrize(
    ("model", "patch", "start", "value"),
    [
        ("qwen3", mask_from_first_key, "mask-top-left", CHUNK),
        ("qwen3", padding_in_the_softmax, "padding-attended", CHUNK),
        ("qwen3", first_key_head_for_all, "heads-one-key", None),
        ("qwen3", qkv_read_by_key_head, "qkv-grouped", None),
        ("qwen3", second_stage_loads_the_first, "layer-misloaded", None),
        ("qwen3", activation_of_the_product, "regrouped", None),
        ("qwen3", mlp_beside_the_attention, "other-input", None),
        ("qwen3", REPORTED["rope-counts-heads"], "rope-along-heads", None),
        ("qwen3", norms_on_the_sums, "norm-on-sum", None),
        ("olmo3", REPORTED["output-norms-on-inputs"], "norm-first", None),
        ("gemma2", REPORTED["output-norms-skipped"], "module-skipped", None),
        ("qwen3", rope_in_bf16, "rope-rounded", None),
        ("gpt_oss", sines_without_the_factor, "skip-operation:/", None),
        ("gpt_oss", softmax_before_the_choice, "routing-from-logits", None),
        ("qwen2_moe", shared_gate_on_all_experts, "factor-delayed", None),
        ("qwen3_5_text", partial_rope_pairs_half_heads, "rope-span", None),
        ("qwen3_5_text", state_lost_between_chunks, "chunk-state-lost", CHUNK),
        ("qwen3_5_text", kernel_read_tap_by_tap, "weight-taps-first", None),
        ("qwen2_vl", picture_sees_itself, "mask-pictures", None),
        ("qwen2_vl", merger_takes_channels_first, "merged-patches-regrouped", None),
        ("qwen2_vl", tower_rope_in_raster_order, "axes-reshaped:/", None),
        ("qwen2_vl", positions_stored_by_token, "positions-by-token", None),
        ("qwen2_vl", REPORTED["image-takes-one-position"], "positions-after-picture", None),
        ("mamba2", REPORTED["scan-groups-tiled"], "repeat-tiled", None),
        ("bloom", REPORTED["alibi-sign-flipped"], "input-negated", None),
        ("deepseek_v2", REPORTED["global-expert-ids-dropped"], "experts-dropped", None),
        ("qwen2_moe", REPORTED["top-k-misses-last-experts"], "experts-never-chosen", None),
        ("minimax_m2", REPORTED["sigmoid-kernel-weighs-by-softmax"], "routing-from-chosen-logits", None),
        ("llava", REPORTED["image-rows-after-text"], "image-rows-placed", None),
    ],
)
def test_an_edit_computes_what_its_bug_does(edited, model, patch, start, value):
    subject = edited(model)
    wanted = subject.with_patch(patch)
    error = (subject.run() - wanted).norm()
    left = [(logits - wanted).norm() / error for logits in subject.with_each_edit(start, value and str(value))]
    assert error > 1e-4 * wanted.norm() and any(share < 0.01 for share in left)
