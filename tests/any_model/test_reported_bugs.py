"""Bugs that are patched into transformers, and judged as the benchmark judges them: a name must reproduce the bug."""

from pathlib import Path

import pytest
import torch
from support import reference, sweep, warm_programs
from transformers.models.mistral import modeling_mistral

from bench.bugs.cases import Case
from bench.bugs.dumps import reproduced_share
from bench.bugs.make import make
from bench.bugs.measures import Result
from bench.bugs.registry import Bug, all_bugs
from bench.bugs.score import score

BUGS = {bug.name: bug for bug in all_bugs()}


def scored(bug, precision, folder):
    case = Case(folder, bug.model, bug)
    make([case], seed=1)
    score(case, precision, warm_programs())
    return Result.load(case, precision)


def keys_without_rope(port):
    port.wrap(
        port.code, lambda right, query, key, *tables: (right(query, key, *tables)[0], key), "apply_rotary_pos_emb"
    )


def gate_added(port):
    for mlp in port.each("mlp"):
        port.set(mlp, "forward", lambda x, mlp=mlp: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) + mlp.up_proj(x)))


def activation_after_last_matrix(port):
    for matrix in port.each("mlp.down_proj", [1]):
        port.wrap(matrix, lambda right, rows: torch.nn.functional.silu(right(rows)))


def decode_from_zero(port):
    def restarted(right, *args, **others):
        positions, offsets = right(*args, **others)
        return positions, torch.full_like(offsets, -positions.shape[-1])

    port.wrap(port.model.model, restarted, "get_rope_index")


def tower_rope_transposed(port):
    port.wrap(port.model.model.visual.rotary_emb, lambda right, rows, positions: right(rows, positions.flip(-1)))


@pytest.mark.parametrize(
    ("model", "patch", "kind"),
    [
        ("mistral", gate_added, "other-operation"),
        ("mistral", activation_after_last_matrix, "function-added"),
        ("qwen2_vl", tower_rope_transposed, "tower-rope-axes"),
        ("qwen2_vl", decode_from_zero, "positions-rule"),
    ],
)
def test_an_edit_reproduces_the_bug_of_its_kind(model, patch, kind, tmp_path):
    result = scored(Bug("bug", "model", model, "", "", False, patch), "bf16", tmp_path)
    assert [cause["id"] for cause in result.answer.causes] == [kind] and result.is_named()


@pytest.mark.parametrize("layer", [-1, -3])
def test_the_projector_may_read_another_layer_of_the_tower(layer, tmp_path):
    def patch(port):
        port.set(port.model.config, "vision_feature_layer", layer)

    result = scored(Bug("bug", "model", "llava", "", "", False, patch), "bf16", tmp_path)
    [cause] = result.answer.causes
    assert cause["reproduce"][-1] == f"config-value:vision_feature_layer={layer}" and result.is_named()


@pytest.mark.sweep
def test_per_layer_inputs_are_rounded_by_the_ports_quantiser(tmp_path):
    """Their noise would hide this bug at 4 bits."""

    def pictures_see_themselves(port):
        port.set(port.config, "use_bidirectional_attention", "vision")

    result = scored(Bug("bug", "model", "gemma4", "", "", False, pictures_see_themselves), "q4", tmp_path)
    assert [cause["id"] for cause in result.answer.causes] == ["mask-pictures"] and result.is_named()


def test_frequencies_that_follow_no_formula_are_fitted(tmp_path):
    wanted = []

    def scattered(port):
        table = port.decoder.rotary_emb.inv_freq
        port.edit(table, lambda own: own * torch.tensor([port.draw.uniform(0.3, 1.5) for _ in own]))
        wanted[:] = table.tolist()

    result = scored(Bug("bug", "model", "mistral", "", "", False, scattered), "bf16", tmp_path)
    [cause] = result.answer.causes
    assert cause["id"] == "rope-frequencies" and result.is_named()
    assert list(map(float, cause["value"].split(",")))[:4] == pytest.approx(wanted[:4], rel=0.01)


def test_a_line_can_hand_on_one_of_its_inputs(tmp_path):
    """The search names this bug as two skipped operations, which are tried first and compute the same."""
    case = Case(tmp_path, "mistral", Bug("bug", "model", "mistral", "", "", False, keys_without_rope))
    make([case], seed=1)
    lines = Path(modeling_mistral.__file__).read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if "k_embed = " in line)
    flags = ["--fault", f"copy-line:self_attn:{number}:k", "--decode=3", "--dump", tmp_path / "made"]
    reference(*case.truth().other_input, *flags)
    assert reproduced_share(case.other_dump(with_bug=False), case.other_dump(with_bug=True), tmp_path / "made") > 0.999


@pytest.mark.parametrize(
    "name",
    ["mrope-offset-not-saved", "window-order-not-inverted", "position-table-not-resized", "gated-norm-across-groups"],
)
def test_a_reported_bug_is_named(name, tmp_path):
    assert scored(BUGS[name], "bf16", tmp_path).is_named()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        sweep("global-expert-ids-dropped", "experts-dropped"),
        ("rope-layers-inverted", "config-swapped"),
        ("llama-permutation-undone-needlessly", "rope-pairs"),
    ],
)
def test_the_whole_bug_is_named_where_a_part_of_it_leaves_only_noise(name, kind, tmp_path):
    result = scored(BUGS[name], "q4-searched", tmp_path)
    assert [cause["id"] for cause in result.answer.causes] == [kind] and result.is_named()


@pytest.mark.parametrize("model", ["qwen2_moe", sweep("lfm2_moe")])
def test_flipped_routes_of_a_healthy_port_are_no_evidence_for_a_mistake_that_flips_them_too(model, tmp_path):
    case = Case(tmp_path, model, None)
    make([case], seed=1)
    score(case, "q4-searched", warm_programs())
    assert Result.load(case, "q4-searched").answer.verdict == "noise"


def test_a_bug_under_the_noise_is_found_by_an_edit_that_is_only_like_it(tmp_path):
    result = scored(BUGS["sigmoid-kernel-weighs-by-softmax"], "q4-searched", tmp_path)
    assert result.has_first_tap() and result.answer.causes == []


@pytest.mark.sweep
def test_a_raised_layer_that_the_catalogue_passes_gets_the_derived_edits(tmp_path):
    assert scored(BUGS["delta-rule-as-plain-scan"], "bf16", tmp_path).is_named()


def test_of_two_wordings_the_one_that_rounds_as_the_port_does_is_named(tmp_path):
    result = scored(BUGS["norm-offset-missing"], "bf16", tmp_path)
    assert result.is_named() and result.answer.step is None


def test_a_quantiser_that_fits_a_bug_in_one_layer_is_not_taken_for_the_ports(tmp_path):
    result = scored(BUGS["layer-norms-as-rms"], "q4-searched", tmp_path)
    assert result.has_first_tap() and not result.has_wrong_name()


@pytest.mark.parametrize("name", ["alibi-slopes-per-rank", sweep("cache-write-misses-next-head")])
def test_an_edit_that_is_a_part_of_the_bug_is_not_named_at_4_bits(name, tmp_path):
    result = scored(BUGS[name], "q4", tmp_path)
    assert result.answer.causes == [] and result.has_first_tap() and result.is_pinned()
