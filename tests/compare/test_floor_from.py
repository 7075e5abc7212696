"""`--floor-from`: a dump that is known to be healthy sets the floors."""

import numpy as np
import pytest
import torch
from bare import broken_from, noisy, only, refusal, save, taps_of, verdict
from support import MODELS, Dump, compare, reference

STEPS = 48
TOP_K = ("topk.ids", "topk.logits")


@pytest.fixture(scope="module")
def decoded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels") / "ref"
    prompt = "Say which of two attention kernels is right, and how anyone could tell. " * 3
    reference(MODELS / "llama", "--prompt", prompt, "--decode", STEPS, "--floor", "none", "--dump", folder)
    return folder


def engine(ids, kernel, edit=lambda model: None):
    """transformers in real bf16 on one of its attention kernels."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODELS / "llama", dtype=torch.bfloat16, attn_implementation=kernel)
    edit(model)
    with torch.no_grad():
        prompt = model(torch.tensor(ids)[None], output_hidden_states=True)
    names = ["embed", "layer.0.out", "layer.1.out", "final_norm"]
    taps = {name: rows[0].float().numpy() for name, rows in zip(names, prompt.hidden_states, strict=True)}
    return taps | {"ids": ids, "argmax": prompt.logits[0].argmax(-1).numpy()}


def other_scale(model):
    model.model.layers[1].self_attn.scaling *= 1.25


def test_a_kernel_switch_is_noise_and_a_bug_beside_it_is_not(decoded, tmp_path):
    ids = Dump(decoded)["ids"]
    before, after = (save(tmp_path / kernel, engine(ids, kernel)) for kernel in ("eager", "sdpa"))
    assert verdict(before, after, "--precision", "f32")["verdict"] == "diverged"
    for healthy, ours in (before, after), (after, before):
        assert verdict(decoded, ours, "--floor-from", healthy)["verdict"] == "noise"
    assert "the healthy dump explains" in compare(decoded, after, "--floor-from", before).stdout
    broken = save(tmp_path / "broken", engine(ids, "sdpa", other_scale))
    assert verdict(decoded, broken, "--floor-from", before)["tap"] == "layer.1.out"


def test_tokens_may_part_at_a_near_tie_only(decoded, tmp_path):
    expected = Dump(decoded)
    before, after = (save(tmp_path / kernel, engine(expected["ids"], kernel)) for kernel in ("eager", "sdpa"))
    # A step feeds the token that the row before it chose.
    ids, logits = (np.vstack([expected[name][-1:], expected[f"decode.{name}"][:-1]]) for name in TOP_K)
    margins = logits[:, 0] - logits[:, 1]
    for step, result in (margins.argmin(), "noise"), (margins.argmax(), "diverged"):
        np.where(np.arange(STEPS) == step, ids[:, 1], ids[:, 0]).tofile(after / "decode.ids.i32")
        report = verdict(decoded, after, "--floor-from", before)
        assert (report["verdict"], report["parting"]["step"]) == (result, step)
        assert report["parting"]["margin"] == pytest.approx(margins[step], rel=1e-4)
    assert f"Tokens part ways at step {step}" in compare(decoded, after, expect=1).stdout


def test_taps_that_the_healthy_dump_lacks_get_its_precision(judge_text, text_ref, text_taps, tmp_path):
    floors = Dump(text_ref).manifest["floors"]["q4"]
    port = {tap: noisy(text_taps[tap], floors[tap]["median"]) for tap in ("layer.0.mlp", "layer.0.out", "final_norm")}
    healthy = save(tmp_path / "healthy", only(port, "layer.0.out", "final_norm") | {"stray": text_taps["ids"]})
    report = judge_text(port, "--floor-from", healthy)
    assert (report["verdict"], report["precision"]) == ("noise", "q4")
    assert report["notices"] == ["The healthy dump gives no floor for layer.0.mlp; that of q4 is used."]
    assert report["ignored"] == [str(healthy / "stray.i32")]


def test_a_dump_that_is_far_from_healthy_is_pointed_out(judge_text, text_taps, tmp_path):
    healthy = save(tmp_path / "healthy", broken_from(text_taps, "embed", 1.0))
    assert "further off than q4" in judge_text(text_taps, "--floor-from", healthy)["notices"][0]


def test_pixels_may_differ_as_the_healthy_dumps_do(judge, ref, tmp_path):
    taps = only(taps_of(ref), "pixels", "final_norm")
    resized = {tap: noisy(values, 0.05) for tap, values in taps.items()}
    healthy = save(tmp_path / "healthy", resized)
    assert judge(resized)["tap"] == "pixels"
    assert judge(resized, "--floor-from", healthy)["verdict"] == "noise"
    assert judge({tap: noisy(values, 0.5) for tap, values in taps.items()}, "--floor-from", healthy)["tap"] == "pixels"


@pytest.mark.parametrize("seed", range(10))
def test_heavy_tails_raise_no_alarm(tmp_path, seed):
    """The floor and the port are two draws from one distribution, whose worst row is tens of times its median."""
    random = np.random.default_rng(seed)
    rows = random.standard_normal((int(random.integers(20, 400)), 32)).astype(np.float32)
    expected, healthy, ours = (
        save(tmp_path / name, {"ids": np.arange(len(rows)), "layer.0.out": noisy(rows, size)})
        for name, size in [("ref", 0), *((name, 0.004 * random.lognormal(0, 1, len(rows))) for name in "ab")]
    )
    assert verdict(expected, ours, "--floor-from", healthy)["verdict"] == "noise"


def test_a_healthy_dump_sets_the_floor(judge_text, text_taps, tmp_path):
    healthy = save(tmp_path / "healthy", broken_from(text_taps, "embed", 3e-4))
    other_kernel = {tap: noisy(text_taps[tap], 4e-4, seed=5) for tap in ("layer.0.out", "layer.1.out", "layer.2.out")}
    assert judge_text(other_kernel, "--floor-from", healthy)["verdict"] == "noise"
    small_bug = other_kernel | {tap: noisy(text_taps[tap], 3e-3) for tap in ("layer.1.out", "layer.2.out")}
    assert judge_text(small_bug)["verdict"] == "noise"
    assert judge_text(small_bug, "--floor-from", healthy)["tap"] == "layer.1.out"


def test_a_healthy_dump_of_another_request_is_refused(text_ref, text_taps, ours):
    save(ours, {"ids": text_taps["ids"][::-1], "embed": text_taps["embed"]})
    assert "--floor-from" in refusal(text_ref, text_ref, "--floor-from", ours)
