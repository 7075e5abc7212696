"""The top-k files, which stand in for `logits`."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from bare import noisy, only, save, tap_entry, taps_of, verdict
from support import MODELS, Dump


def logits_of(ids, **rope):
    """Of transformers in real bf16."""
    config = transformers.AutoConfig.from_pretrained(MODELS / "llama")
    config.rope_parameters["rope_theta"] *= rope.get("theta", 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS / "llama", config=config, dtype=torch.bfloat16)
    with torch.no_grad():
        return model(torch.tensor(ids)[None]).logits[0].float()


def best(logits, k=8, form=torch.log_softmax):
    values, ids = form(torch.as_tensor(logits), -1).topk(k)
    return {"topk.ids": ids.numpy(), "topk.logits": values.numpy()}


@pytest.fixture(scope="module")
def plain_ref(text_ref, tmp_path_factory):
    """As `reference` writes by default: with top-k files, and without whole logits."""
    return shutil.copytree(text_ref, tmp_path_factory.mktemp("top") / "ref", ignore=shutil.ignore_patterns("logits.*"))


@pytest.mark.parametrize("k", [3, 8, 20])
@pytest.mark.parametrize("form", [torch.log_softmax, torch.softmax, lambda logits, _: logits])
def test_a_server_is_judged_by_its_best_tokens(text_ref, plain_ref, text_taps, ours, k, form):
    for theta, expected in (1, ("noise", None)), (0.5, ("diverged", "logits")):
        save(ours, only(text_taps, "ids") | best(logits_of(text_taps["ids"], theta=theta), k, form))
        for ref in text_ref, plain_ref:
            report = verdict(ref, ours, "--precision", "bf16")
            assert (report["verdict"], report["tap"]) == expected
            assert tap_entry(report, "logits")["rows"] == len(text_taps["ids"])


def test_the_error_is_the_deviation_about_each_rows_offset(judge_text, text_ref, text_taps):
    port = best(noisy(text_taps["logits"], 0.05))
    errors = (port["topk.logits"] - np.take_along_axis(text_taps["logits"], port["topk.ids"], -1)).std(-1, ddof=1)
    entry, floor = tap_entry(judge_text(port), "logits"), Dump(text_ref).manifest["floors"]["bf16"]["topk.logits"]
    assert entry["median"] / entry["floor"] == pytest.approx(np.median(errors) / floor["median"], rel=1e-3)
    assert entry["max"] / entry["median"] == pytest.approx(errors.max() / np.median(errors), rel=1e-3)


def test_a_reference_without_floors_gets_a_built_in_one(text_taps, tmp_path, ours):
    ref = save(tmp_path / "ref", only(text_taps, "ids") | best(text_taps["logits"], form=lambda logits, _: logits))
    assert verdict(ref, save(ours, best(logits_of(text_taps["ids"]))))["verdict"] == "noise"
    assert verdict(ref, save(ours, best(noisy(text_taps["logits"], 0.3))))["tap"] == "logits"


def test_tokens_that_the_reference_does_not_list_count_against_the_port(plain_ref, text_taps, ours):
    port = best(text_taps["logits"])
    port["topk.ids"] = best(-text_taps["logits"])["topk.ids"]
    assert verdict(plain_ref, save(ours, port))["tap"] == "logits"


def test_whole_logits_are_judged_at_the_references_best_tokens(plain_ref, text_taps, ours):
    assert verdict(plain_ref, save(ours, only(text_taps, "logits")))["verdict"] == "match"
    assert verdict(plain_ref, save(ours, {"logits": 1.2 * text_taps["logits"]}))["tap"] == "logits"


def test_the_last_rows_logits_hide_nothing_in_the_top_k_files(judge_text, text_taps):
    port = best(1.2 * text_taps["logits"]) | {"logits": text_taps["logits"][-1:]}
    assert judge_text(port)["tap"] == "logits"


def test_decode_steps_and_short_lists(judge, ref):
    taps = taps_of(ref, decode=True)
    steps = {f"decode.{name}": rows for name, rows in best(taps["decode.logits"]).items()}
    port = only(taps, "ids", "decode.ids") | best(taps["logits"]) | steps
    port["topk.logits"][0], port["topk.ids"][1, 4:] = -np.inf, -1
    assert tap_entry(report := judge(port), "logits")["rows"] == len(taps["ids"]) - 1
    assert report["verdict"] == "match"
    port["decode.topk.logits"] *= 2
    assert judge(port)["tap"] == "decode.logits"


def test_half_of_the_top_k_files_is_listed_as_not_read(judge_text, text_taps):
    report = judge_text(only(text_taps, "argmax") | only(best(text_taps["logits"]), "topk.ids"))
    assert "topk.ids.i64" in report["ignored"][0]
