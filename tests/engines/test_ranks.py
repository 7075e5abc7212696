"""Runs that are split over ranks: real processes on gloo, and a reference that NumPy has cut up."""

import shutil
import subprocess
import sys

import layerbisect
import numpy as np
import pytest
import sharded_port
from sharded_port import HEALTHY, reference_of
from support import MODELS, Dump, compare, probe, reference
from support.engines import environment
from support.guides import run_guide

from fixtures.shrink import Architecture, shrink


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, model in {"llama": MODELS / "llama", "mixtral": shrink(Architecture("mixtral"), folder / "moe")}.items():
        reference(model, "--taps", "all", "--decode", 3, "--floor", "none", "--dump", folder / name)
    ranks = [
        subprocess.Popen([sys.executable, sharded_port.__file__, rank, folder], env=environment()) for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def explained(runs, name):
    return probe("--explain", reference_of(runs, name), runs / name, "--json", expect=1).json


def first_wrong(report):
    return next(tap for tap in report["taps"] if tap["tap"] == report["tap"])


@pytest.mark.parametrize("name", [case.__name__ for case in HEALTHY])
def test_a_healthy_run_matches_at_every_tap(runs, name):
    report = compare(reference_of(runs, name), runs / name, "--json").json
    assert (report["verdict"], report["ignored"]) == ("match", [])
    assert set(report["unchecked"]) <= {"pooled"} | ({"argmax", "decode.argmax"} if "vocabulary" in name else set())


def test_rank_0_alone_is_still_a_dump_and_one_rank_can_be_asked_for(runs, tmp_path):
    alone = shutil.copytree(runs / "tensor_parallel", tmp_path / "alone", ignore=shutil.ignore_patterns("rank-*"))
    report = compare(runs / "llama", alone, "--json").json
    assert report["verdict"] == "match" and "has only rank 0 of 2" in report["notices"][0]
    assert not (runs / "only-0").exists()
    assert Dump(runs / "only-1")["layer.0.out"].flatten().tolist() == list(range(8))


def test_a_forgotten_all_reduce(runs):
    report = explained(runs, "all_reduce_forgotten")
    assert report["tap"] == "layer.1.out" and "an all-reduce is missing" in first_wrong(report)["detail"]


def test_the_rank_with_a_wrong_copy_of_a_weight_is_named_and_so_is_its_mistake(runs):
    report = explained(runs, "norm_not_loaded")
    assert (report["tap"], first_wrong(report)["ranks"]) == ("final_norm", [1])
    assert "model.norm" in report["cause"]["site"] and "self.weight *" in report["cause"]["source"]["text"]


@pytest.mark.parametrize(
    ("name", "tap"),
    [
        ("shard_loaded_twice", "layer.1.out"),
        ("rows_gathered_backwards", "layer.2.out"),
        ("residual_not_sent", "layer.2.out"),
    ],
)
def test_a_bug_that_all_ranks_share_is_placed_and_no_rank_is_blamed(runs, name, tap):
    report = compare(runs / "llama", runs / name, "--json", expect=1).json
    assert report["tap"] == tap and not any("ranks" in each for each in report["taps"])


def test_a_cause_is_named_through_partial_sums(runs):
    [cause] = explained(runs, "partial_sums_with_a_wrong_rope")["causes"]
    assert (cause["id"], cause["layers"]) == ("rope-theta", [1])


def test_an_expert_that_no_rank_runs(runs):
    [cause] = explained(runs, "expert_on_no_rank")["causes"]
    assert (cause["id"], cause["value"], cause["layers"]) == ("expert-dead", 1, [1])


def cut(rows, how, place, size, random):
    """One rank's part of `rows`, where `size` ranks share them."""
    if how == "sum":
        addends = random.normal(0, rows.std(), (size, *rows.shape))
        return (addends - addends.mean(0) + rows / size)[place]
    return rows if how == "copy" else np.array_split(rows, size, axis=how == "columns")[place]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("copy", "copy"),
        ("rows", "rows"),
        ("sum", "sum"),
        ("columns", "columns"),
        ("rows", "copy"),
        ("copy", "rows"),
        ("rows", "sum"),
        ("rows", "columns"),
        ("copy", "columns"),
        ("copy", "sum"),
    ],
)
def test_four_ranks_in_two_groups(tmp_path, llama_ref, outer, inner):
    ref = Dump(llama_ref)
    for rank in range(4):
        with layerbisect.Writer(tmp_path, precision="f32", rank=rank, ranks=4) as dump:
            dump.append("ids", ref["ids"])
            for tap in ("layer.0.mlp", "layer.1.mlp"):
                half = cut(ref[tap], outer, rank // 2, 2, np.random.default_rng(0))
                dump.append(
                    tap, cut(half, inner, rank % 2, 2, np.random.default_rng(1 + rank // 2 * (outer != "copy")))
                )
    report = compare(llama_ref, tmp_path, "--json").json
    assert [(tap["status"], tap["rows"]) for tap in report["taps"]] == [("match", len(ref["ids"]))] * 3


@pytest.mark.parametrize(("tap", "odd"), [("ids", 2), ("layer.1.out", 0), ("decode.layer.1.out", 3)])
def test_the_odd_rank_among_bare_folders_that_differ_by_rounding(tmp_path, llama_ref, tap, odd):
    ref, random = Dump(llama_ref), np.random.default_rng(0)

    def write(wrong):
        for rank in range(4):
            (folder := tmp_path / f"rank{rank}").mkdir(exist_ok=True)
            for name in ("ids", "layer.0.out", "layer.1.out", "decode.ids", "decode.layer.1.out"):
                rows = ref[name] if "ids" in name else ref[name] * random.normal(1, 0.002, ref[name].shape)
                np.save(folder / f"{name}.npy", np.roll(rows, 1) if (name, rank) == wrong else rows)

    write(None)
    assert compare(llama_ref, tmp_path, "--json").json["verdict"] == "noise"
    write((tap, odd))
    report = compare(llama_ref, tmp_path, "--json", expect=1).json
    assert (report["tap"], first_wrong(report)["ranks"]) == (tap, [odd])


def test_the_ranks_of_an_earlier_run_are_not_read(tmp_path, llama_ref):
    ref = Dump(llama_ref)
    for ranks, scale in ((3, 2), (2, 1)):
        for rank in range(ranks):
            with layerbisect.Writer(tmp_path / "ours", rank=rank, ranks=ranks) as dump:
                dump.append("layer.0.out", ref["layer.0.out"] * scale)
    assert compare(llama_ref, tmp_path / "ours", "--json").json["ignored"] == [str(tmp_path / "ours" / "rank-2")]
    assert (tmp_path / "ours").stat().st_mode & 0o777 == 0o700


def test_shards_that_make_up_no_row_are_an_error(tmp_path, llama_ref):
    for rank in range(3):
        with layerbisect.Writer(tmp_path, rank=rank, ranks=4) as dump:
            dump.append("layer.0.out", np.array_split(Dump(llama_ref)["layer.0.out"], 4, 1)[rank])
    assert "dump every rank" in compare(llama_ref, tmp_path, expect=2).stderr


def test_the_guide(tmp_path):
    run_guide("engines/ranks.md", tmp_path)
