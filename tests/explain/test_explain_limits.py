"""What `--explain` must not claim: dumps that prove nothing, and healthy ports. Also the search on top-k alone."""

import shutil

import layerbisect
import numpy as np
import pytest
import torch
import transformers
from support import MODELS, Dump, compare, download, probe, reference, sweep

from bench.healthy import engines

MODEL = MODELS / "llama"


@pytest.fixture(scope="module")
def ref(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits") / "ref"
    reference(MODEL, "--decode", 3, "--dump", folder)
    return folder


def explain(ref, ours, *flags, expect=1):
    return probe("--explain", ref, ours, "--json", *flags, expect=expect).json


def port(folder, *flags):
    probe(MODEL, "--decode", 3, "--dtype", "bf16", "--dump", folder, *flags)
    return Dump(folder)


def run_in_transformers(ref, model, folder, taps="ids,embed,layer.*.out,final_norm"):
    truth, cache = Dump(ref), None
    with torch.no_grad(), layerbisect.capture(model, folder, taps=taps, prompt_rows=len(truth["ids"])):
        for rows in [truth["ids"].tolist(), *truth["decode.ids"][:, None].tolist()]:
            cache = model(torch.tensor([rows]), cache=cache, use_cache=True).cache
    return folder


def load(dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="eager")


@pytest.mark.parametrize(("prefix", "first_row"), [("decode.", 0), ("", 16)])
def test_rows_that_were_never_written_get_no_name(ref, tmp_path, prefix, first_row):
    ours = port(tmp_path)
    for tap in ours.taps:
        if tap.startswith((f"{prefix}embed", f"{prefix}layer.", f"{prefix}final_norm")):
            rows = ours[tap]
            rows[first_row:] = 0
            rows.tofile(ours.files[tap])
    report = explain(ref, tmp_path)
    assert (report["tap"], report["causes"]) == (f"{prefix}embed", [])
    assert "copied after it has finished" in report["next"]


@pytest.mark.parametrize(("precision", "rows"), [("bf16", [0]), ("f16", [7]), ("bf16", [3, 20, 21])])
def test_nan_from_an_empty_mask_row_is_no_overflow(ref, tmp_path, precision, rows):
    model = load({"bf16": torch.bfloat16, "f16": torch.float16}[precision])

    def hide_all(_, args, kwargs):
        if kwargs["hidden_states"].shape[1] > 1:
            kwargs["attention_mask"] = kwargs["attention_mask"].index_fill(-2, torch.tensor(rows), -torch.inf)
        return args, kwargs

    model.model.layers[1].self_attn.register_forward_pre_hook(hide_all, with_kwargs=True)
    report = explain(ref, run_in_transformers(ref, model, tmp_path), "--precision", precision)
    assert (report["tap"], report["causes"]) == ("layer.1.out", [])


def test_a_real_overflow_of_f16_is_named(tmp_path):
    model = load(torch.float32)
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data *= 2**15
    mlp.down_proj.weight.data /= 2**15
    checkpoint = shutil.copytree(MODEL, tmp_path / "model")
    model.save_pretrained(checkpoint)
    reference(checkpoint, "--decode", 1, "--floor", "none", "--dump", tmp_path / "ref")
    ours = run_in_transformers(tmp_path / "ref", model.half(), tmp_path / "ours")
    report = explain(tmp_path / "ref", ours, "--precision", "f16")
    assert (report["tap"], report["cause"]["id"]) == ("layer.1.out", "f16-overflow")


@pytest.mark.parametrize("hidden", [slice(-1, None), sweep(slice(0, 5)), sweep(slice(None, None, 2))])
def test_a_mask_that_is_wrong_in_decode_steps_is_placed_there(ref, tmp_path, hidden):
    model = load(torch.bfloat16)

    def hide(_, args, kwargs):
        if kwargs["hidden_states"].shape[1] == 1:
            kwargs["attention_mask"] = kwargs["attention_mask"].clone()
            kwargs["attention_mask"][..., hidden] = -torch.inf
        return args, kwargs

    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(hide, with_kwargs=True)
    assert explain(ref, run_in_transformers(ref, model, tmp_path))["tap"] == "decode.layer.0.out"


def test_f32_with_an_f16_cache_passes_with_no_precision_stated(ref, tmp_path):
    model = load(torch.float32)
    for layer in model.model.layers:
        for projection in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            projection.register_forward_hook(lambda _, __, rows: rows.half().float())
    (run_in_transformers(ref, model, tmp_path) / "manifest.json").unlink()
    assert explain(ref, tmp_path, expect=0)["verdict"] == "noise"


def test_next_asks_only_for_taps_that_are_missing(ref, tmp_path):
    model = load(torch.bfloat16)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output.roll(1, 1))

    def advice(name, taps):
        return explain(ref, run_in_transformers(ref, model, tmp_path / name, f"ids,embed,{taps}"))["next"]

    assert advice("outputs", "layer.*.out").endswith("dump layer.1.attn, layer.1.mlp.")
    assert "dump" not in advice("blocks", "layer.*.out,layer.*.attn,layer.*.mlp")


def test_replays_shrink_the_blind_spot_of_a_pass(ref, tmp_path):
    ours = run_in_transformers(ref, load(torch.bfloat16), tmp_path / "healthy")
    blind = explain(ref, ours, expect=0)["blind_below"]
    assert 0 < blind <= compare(ref, ours, "--json").json["blind_below"]

    model, random = load(torch.bfloat16), torch.Generator().manual_seed(0)

    def disturb(_, __, rows):
        return rows + 1.2 * blind * rows.std(-1, keepdim=True) * torch.randn(rows.shape, generator=random).to(rows)

    model.model.layers[1].register_forward_hook(disturb)
    assert explain(ref, run_in_transformers(ref, model, tmp_path / "disturbed"))["tap"] == "layer.1.out"


@pytest.mark.parametrize("theta", [None, 3000.0])
def test_the_search_runs_on_log_probabilities_alone(ref, tmp_path, theta):
    model, ids = load(torch.bfloat16), Dump(ref)["ids"]
    if theta:
        width = model.config.head_dim
        model.model.rotary_emb.inv_freq = theta ** -(torch.arange(0, width, 2) / width)
    best = model(torch.tensor(ids).long()[None]).logits[0].detach().float().log_softmax(-1).topk(8)
    ids.tofile(tmp_path / "ids.i32")
    best.indices.numpy().astype(np.int32).tofile(tmp_path / "topk.ids.i32")
    best.values.numpy().tofile(tmp_path / "topk.logits.f32")
    report = explain(ref, tmp_path, "--precision", "bf16", expect=1 if theta else 0)
    found = [(cause["id"], cause["value"]) for cause in report["causes"]]
    assert found == ([("rope-theta", pytest.approx(theta, rel=0.1))] if theta else [])


@pytest.mark.real
def test_a_layer_that_cancels_a_huge_row_is_no_bug(tmp_path):
    """GPT-2's last layer takes row 0 from a norm of 3,000 to 300, so that one rounding is 5% of what is left."""
    model = download("openai-community/gpt2")
    reference(model, "--raw", "--prompt", "Describe the picture. Then tell me", "--dump", tmp_path / "ref")
    port = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, attn_implementation="eager")
    with torch.no_grad(), layerbisect.capture(port, tmp_path / "ours"):
        port(torch.from_numpy(np.fromfile(tmp_path / "ref" / "ids.i32", "<i4"))[None])
    report = probe("--explain", tmp_path / "ref", tmp_path / "ours", "--json").json
    assert next(tap["max"] for tap in report["taps"] if tap["tap"] == "layer.11.out") > 0.04


@pytest.mark.real
def test_rounding_that_repeated_tokens_share_is_no_bug(tmp_path, smolvlm):
    """SmolVLM's layer 2 is steep for a word that is said a hundred times, and all those rows round alike."""
    reference(smolvlm, "--prompt", " the" * 120, "--dump", tmp_path / "ref")
    port = engines.load(smolvlm, "bf16")
    with torch.no_grad(), layerbisect.capture(port, tmp_path / "ours"):
        port(torch.from_numpy(np.fromfile(tmp_path / "ref" / "ids.i32", "<i4"))[None])
    report = probe("--explain", tmp_path / "ref", tmp_path / "ours", "--json").json
    assert next(tap["max"] for tap in report["taps"] if tap["tap"] == "layer.2.out") > 0.03
