"""A quick part of `./dev bench accuracy`: ports made by patching transformers, dumped bare."""

import shutil
from itertools import product

import pytest
from support import PROGRAMS, sweep, warm_programs

from bench.accuracy.bugs import BUGS
from bench.accuracy.make import make
from bench.accuracy.score import score

SEED = 7
PRECISIONS = ["f32", "bf16", "q4"]
HEALTHY = ["transformers-chunk-0", "transformers-chunk-37"]
FAULTS = {
    "minicpmv4_7": [
        "slice-markers-missing",
        "slice-grid-swapped",
        "tower-slices-unmasked",
        "positions-hw-swapped.inside",
        "qk-norm-missing",
        "delta-heads-tiled",
        "chunk-recurrent-state-dropped",
        "head-tied",
    ],
    "qwen3_vl": [
        "pixel-mean-std",
        "exif-ignored",
        "deepstack-skipped",
        "positions-1d",
        "decode-delta-lost",
        "rope-theta",
        "window",
    ],
}
OUTSIDE = {
    "minicpmv4_7": ["merge-by-columns", "conv-kernel-reversed", "norm-weights-mixed-up", "scores-soft-capped"],
    "qwen3_vl": ["tower-biases-lost", "last-head-unwritten", "mask-sees-next-row"],
}


def ports(by_model):
    return [(model, name) for model, names in by_model.items() for name in names]


@pytest.fixture(scope="module")
def catalogue_alone(tmp_path_factory):
    """The programs beside a worker that fails, so that only the catalogue is searched."""
    folder = tmp_path_factory.mktemp("programs")
    for program in ("probe", "compare"):
        shutil.copy(PROGRAMS / program, folder)
    (folder / "reference").symlink_to(shutil.which("false"))
    return folder


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """Scores one port, and gives its case and the answers of compare and explain."""
    folder, cases = tmp_path_factory.mktemp("accuracy"), {}
    for model in FAULTS:
        names = HEALTHY + FAULTS[model] + OUTSIDE[model]
        made = make(folder, SEED, PROGRAMS / "probe", [model], PRECISIONS, lambda it, names=names: it.name in names)
        cases |= {(model, case.name, case.precision, case.view): case for case in made.cases}

    def run(model, name, precision, view="default", programs=None):
        [result] = score(folder, [cases[model, name, precision, view]], programs or warm_programs())
        assert not (folder / result.case.ours / "manifest.json").exists()
        return result.case, result.answers["compare"], result.answers["explain"]

    return run


def named(answer):
    assert answer.error is None, answer.command
    return [cause["id"] for cause in answer.causes]


@pytest.mark.parametrize("model", FAULTS)
@pytest.mark.parametrize(
    ("name", "precision"), [*product(HEALTHY, ["f32", "bf16"]), (HEALTHY[0], "q4"), sweep(HEALTHY[1], "q4")]
)
def test_a_healthy_port_passes(scored, model, name, precision):
    _, compared, explained = scored(model, name, precision)
    assert (compared.code, explained.code, named(explained)) == (0, 0, [])


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(("model", "name"), ports(FAULTS))
def test_a_fault_is_located_and_named(scored, model, name, precision):
    case, compared, explained = scored(model, name, precision)
    assert (compared.code, compared.tap) == (1, case.first_tap)
    assert (explained.code, explained.tap, named(explained)) == (1, case.first_tap, [BUGS[name].id])


@pytest.mark.parametrize(("model", "name"), [("minicpmv4_7", "delta-heads-tiled"), ("qwen3_vl", "deepstack-skipped")])
@pytest.mark.parametrize(("precision", "view"), [("q4", "default"), ("bf16", "argmax")])
def test_a_gross_fault_is_named_from_weak_evidence(scored, model, name, precision, view):
    _, _, explained = scored(model, name, precision, view)
    assert (explained.code, named(explained)) == (1, [name])


@pytest.mark.parametrize("name", ["rope-theta", "window"])
def test_the_value_and_the_layers_are_found(scored, name):
    case, _, explained = scored("qwen3_vl", name, "bf16")
    [injected], [cause] = case.injected, explained.causes
    assert cause["value"] == pytest.approx(injected.value, rel=0.1)
    assert cause["layers"] == injected.layers


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(("model", "name"), ports(OUTSIDE))
def test_the_catalogue_locates_a_bug_that_it_lacks_and_gives_no_name(scored, catalogue_alone, model, name, precision):
    case, _, explained = scored(model, name, precision, programs=catalogue_alone)
    assert (explained.code, explained.tap, named(explained)) == (1, case.first_tap, [])


@pytest.mark.parametrize(
    ("model", "name", "derived"),
    [
        ("minicpmv4_7", "conv-kernel-reversed", ["weight-kernel-flipped"]),
        sweep("qwen3_vl", "tower-biases-lost", ["weight-zero", "weight-zero"]),
    ],
)
def test_the_worker_names_what_the_catalogue_lacks(scored, model, name, derived):
    case, _, explained = scored(model, name, "bf16")
    assert (explained.code, explained.tap, named(explained)) == (1, case.first_tap, derived)


def test_a_soft_cap_does_not_pass_for_a_wrong_scale_in_heavy_noise(scored, catalogue_alone):
    _, _, explained = scored("minicpmv4_7", "scores-soft-capped", "q4", programs=catalogue_alone)
    assert named(explained) == []


def scored_alone(folder, seed, model, name, precision, view="default", programs=None):
    made = make(folder, seed, PROGRAMS / "probe", [model], [precision], lambda it: it.name == name)
    [result] = score(folder, [case for case in made.cases if case.view == view], programs or warm_programs())
    return result


def test_a_faint_soft_cap_is_only_likened_to_a_scale_until_the_worker_names_it(tmp_path, catalogue_alone):
    """With this seed, a scale of 0.8 fits every row within the noise."""
    for programs, names in (catalogue_alone, []), (warm_programs(), ["attention-capped"]):
        result = scored_alone(
            tmp_path / str(len(names)), 5, "minicpmv4_7", "scores-soft-capped", "q4", programs=programs
        )
        explained = result.answers["explain"]
        assert (explained.code, explained.tap, named(explained)) == (1, result.case.first_tap, names)


def test_an_overflow_that_has_spread_to_every_row_gets_no_other_name(tmp_path):
    """With this seed it is in layer 0, where `delta-l2-mean` would start too, and layer 2 is the first one dumped."""
    result = scored_alone(tmp_path, 5, "minicpmv4_7", "f16-overflow", "f32", "some-layers")
    explained = result.answers["explain"]
    assert (explained.code, explained.tap, named(explained)) == (1, "layer.2.out", [])


def test_other_tokens_in_decode_are_an_effect_of_wrong_positions(tmp_path):
    """With this seed, the wrong position of the first step changes the token that the second is fed."""
    result = scored_alone(tmp_path, 5, "qwen3_vl", "decode-delta-lost.probe", "f32")
    assert {result.case.first_tap, *(answer.tap for answer in result.answers.values())} == {"decode.positions"}


@pytest.mark.parametrize(("name", "precision"), [("delta-l2-mean", "bf16"), sweep("mlp-tail-dropped", "q4")])
def test_explain_keeps_the_one_layer_that_compare_found(tmp_path, name, precision):
    """With this seed, the first blows up in a late layer, and the second stays within the limit of a replay."""
    result = scored_alone(tmp_path, 4, "minicpmv4_7", name, precision)
    assert {(answer.code, answer.tap) for answer in result.answers.values()} == {(1, result.case.first_tap)}
