"""Mixtures of experts: routes are judged by their margins, and errors are grouped by expert."""

import shutil

import numpy as np
import pytest
import torch
from any_port import NO_ROUTES, Subject
from support import Dump, compare, download

VIEWS = {"with routes": "layers", "without routes": NO_ROUTES, "argmax alone": "ids,argmax"}


@pytest.fixture(scope="module")
def mixtral(tiny):
    return tiny("mixtral")


def with_a_flip(subject, layer, widest=False):
    """A port in which the row with the narrowest margin in a layer, or the widest, takes its next best expert."""
    margins = subject.truth[f"layer.{layer}.margin"].flatten()
    model, row = subject.load(), int(margins.argmax() if widest else margins.argmin())
    third = int(subject.truth[f"layer.{layer}.router"][row].argsort()[-3])
    best = int(subject.truth[f"layer.{layer}.router"][row].argmax())

    def flip(_, __, output):
        if len(chosen := output[2]) > row and len(chosen) > 1:
            chosen[row] = torch.tensor([best, third])

    model.model.layers[layer].mlp.gate.register_forward_hook(flip)
    return model, row


def with_a_dead_expert(subject, layer):
    model, expert = subject.load(), int(np.bincount(subject.truth[f"layer.{layer}.experts"].flatten()).argmax())
    [matrix] = [weight for name, weight in model.model.layers[layer].named_parameters() if "experts.down" in name]
    matrix[expert] = 0
    return model, expert


def test_the_references_routes_are_the_models_own(mixtral):
    ids = torch.tensor(mixtral.truth["ids"]).long()[None]
    logits = mixtral.load(dtype=torch.float32)(ids, output_router_logits=True).router_logits[2]
    best = logits.topk(3)
    np.testing.assert_allclose(mixtral.truth["layer.2.router"], logits, atol=1e-4)
    np.testing.assert_array_equal(np.sort(mixtral.truth["layer.2.experts"]), best.indices[:, :2].sort().values)
    gaps = (best.values[:, 1] - best.values[:, 2]) / 2**0.5
    np.testing.assert_allclose(mixtral.truth["layer.2.margin"].flatten(), gaps, atol=1e-4)


@pytest.mark.parametrize("view", VIEWS)
def test_a_flipped_near_tie_is_rounding(mixtral, tmp_path, view):
    model, row = with_a_flip(mixtral, 1)
    report = mixtral.compare(mixtral.dump(model, tmp_path, VIEWS[view]), expect=0)
    for tap in (tap for tap in report["taps"] if tap["tap"] == "layer.1.out"):
        assert tap["max"] > 20 * tap["floor"] and row in tap["rerouted"]


def test_a_hypothesis_that_only_tips_a_near_tie_is_not_proved(mixtral, tmp_path):
    row = int(mixtral.truth["layer.1.margin"].argmin())
    model, _ = with_a_flip(mixtral, 1)
    tip = f"""
import torch


def apply(model):
    def tip(_, __, output):
        if len(output[2]) > {row}:
            output[2][{row}, 1] = output[0][{row}].argsort()[-3]

    model.model.layers[1].mlp.gate.register_forward_hook(tip)
"""
    (tmp_path / "tip.py").write_text(tip)
    report = mixtral.explain(mixtral.dump(model, tmp_path / "ours"), "--hypothesis", tmp_path / "tip.py", expect=0)
    assert not report["hypotheses"][0]["proved"]


def test_explain_takes_a_flipped_near_tie_for_rounding(mixtral, tmp_path):
    report = mixtral.explain(mixtral.dump(with_a_flip(mixtral, 1)[0], tmp_path), expect=0)
    assert "layer.1.out" in report["steps"]["replayed"] and "decode.layer.3.out" in report["steps"]["replayed"]


@pytest.mark.parametrize(("view", "tap"), [("with routes", "layer.1.experts"), ("without routes", "layer.1.out")])
def test_a_flip_against_a_clear_margin_is_a_bug(mixtral, tmp_path, view, tap):
    model, row = with_a_flip(mixtral, 1, widest=True)
    report = mixtral.compare(mixtral.dump(model, tmp_path, VIEWS[view]))
    assert (report["tap"], report["first_row"]) == (tap, row)


@pytest.mark.parametrize("view", ["with routes", "without routes"])
def test_compare_names_a_dead_expert(mixtral, tmp_path, view):
    model, expert = with_a_dead_expert(mixtral, 2)
    ours = mixtral.dump(model, tmp_path / "ours", VIEWS[view])
    report = mixtral.compare(ours)
    assert (report["tap"], report["experts"]["wrong"]) == ("layer.2.out", [expert])
    table = compare(mixtral.ref, ours, "--html", tmp_path / "page.html", expect=1).stdout
    assert f"is in the rows of expert {expert}" in table
    assert (tmp_path / "page.html").read_text().count('<li class="wrong"') == 1


def test_explain_proves_a_dead_expert(mixtral, tmp_path):
    model, expert = with_a_dead_expert(mixtral, 2)
    [cause] = mixtral.explain(mixtral.dump(model, tmp_path))["causes"]
    assert (cause["id"], cause["value"], cause["layers"]) == ("expert-dead", expert, [2])


@pytest.mark.parametrize("count", [1, 3])
def test_another_number_of_experts_is_a_finding(mixtral, tmp_path, count):
    report = mixtral.compare(mixtral.dump(mixtral.load(num_experts_per_tok=count), tmp_path, "layers"))
    assert report["tap"] == "layer.0.experts"


def test_a_router_of_probabilities_is_left_unchecked(mixtral, tmp_path):
    ours = shutil.copytree(mixtral.ref, tmp_path / "ours")
    torch.tensor(Dump(ours)["layer.1.router"]).softmax(-1).numpy().tofile(ours / "layer.1.router.f32")
    report = mixtral.compare(ours, expect=0)
    assert report["unchecked"] == ["layer.1.router"] and "probabilities" in " ".join(report["notices"])


@pytest.mark.real
def test_real_granite(tmp_path):
    granite = Subject(download("ibm-granite/granite-3.1-1b-a400m-instruct"), tmp_path)
    for view in ("with routes", "without routes"):
        report = granite.compare(granite.dump(granite.load(), tmp_path / view, VIEWS[view]), expect=0)
        assert any(tap.get("rerouted") for tap in report["taps"])
    model, expert = with_a_dead_expert(granite, 11)
    [cause] = granite.explain(granite.dump(model, tmp_path / "dead"))["causes"]
    assert (cause["id"], cause["value"], cause["layers"]) == ("expert-dead", expert, [11])
