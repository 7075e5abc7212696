"""Bugs that no catalogue has, named from the model's own config, code and weights, or else pinned to a matrix."""

import shutil

import numpy as np
import pytest
import torch
from any_port import Subject
from support import Dump, compare, download, probe, reference, sweep

OTHER_PROMPT = "Say what the lighthouse keeper saw that winter, and why nobody believed her."


def share_reproduced(subject, cause, broken, folder):
    """How much of the error of the f32 model `broken` the cause's own command makes, on another prompt."""
    program, *flags = cause["reproduce"]
    assert program == "reference"
    given = [subject.checkpoint, "--prompt", OTHER_PROMPT, "--floor", "none"]
    reference(*given, "--dump", folder / "healthy")
    reference(*given, *flags, "--dump", folder / "faulty")
    healthy, faulty = Dump(folder / "healthy"), Dump(folder / "faulty")
    wanted = broken.base_model(torch.tensor(healthy["ids"]).long()[None])[0][0].numpy()
    return 1 - np.square(faulty["final_norm"] - wanted).sum() / np.square(healthy["final_norm"] - wanted).sum()


def test_a_config_flag_is_named_with_its_line_and_reproduced(tiny, tmp_path):
    subject = tiny("qwen3_moe")
    flipped = {"norm_topk_prob": not subject.load().config.norm_topk_prob}
    page = tmp_path / "page.html"
    [cause] = subject.explain(subject.dump(subject.load(**flipped), tmp_path / "ours"), "--html", page)["causes"]
    assert (cause["id"], cause["site"], cause["layers"]) == ("config-flag", "mlp.gate", [0, 1, 2, 3])
    assert cause["source"]["file"] == "modeling_qwen3_moe.py" and "norm_topk_prob" in cause["source"]["text"]
    assert f'class="blamed" data-line="{cause["source"]["line"]}"' in page.read_text()
    assert "as if <code>norm_topk_prob</code> were" in page.read_text()
    assert share_reproduced(subject, cause, subject.load(dtype=torch.float32, **flipped), tmp_path) > 0.999


def test_two_bugs_are_both_named_and_a_value_is_fitted(tiny, tmp_path):
    subject = tiny("granite")
    model = subject.load(residual_multiplier=0.73)
    model.model.layers[2].mlp.act_fn = torch.nn.ReLU()
    causes = subject.explain(subject.dump(model, tmp_path))["causes"]
    assert [(cause["value"], cause["layers"]) for cause in causes] == [
        (pytest.approx(0.73, rel=0.02), [0, 1, 2, 3]),
        ("relu", [2]),
    ]
    assert "`residual_multiplier`" in causes[0]["what"]


def test_a_bug_in_a_layers_inputs_is_named_from_the_taps_of_its_blocks(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()
    rope = model.model.rotary_emb
    rope.forward = lambda rows, position_ids, right=rope.forward: right(rows, position_ids % 24)
    [cause] = subject.explain(subject.dump(model, tmp_path, taps="all"))["causes"]
    assert (cause["id"], cause["value"], cause["taps"][0]) == ("positions-wrapped", 24, "layer.0.attn")


@pytest.mark.parametrize(
    ("in_prompt", "in_decoding", "only"), [(1, 2.5, "in decode steps"), (2.5, 1, "in the prompt"), (2.5, 2.5, "")]
)
def test_a_bug_is_named_with_the_phase_that_has_it(tiny, tmp_path, in_prompt, in_decoding, only):
    subject = tiny("mistral")
    model = subject.load()
    attention = model.model.layers[1].self_attn
    healthy = attention.scaling

    def scale(_, __, kwargs):
        attention.scaling = healthy * (in_prompt if kwargs["hidden_states"].shape[1] > 1 else in_decoding)

    attention.register_forward_pre_hook(scale, with_kwargs=True)
    ours, again = subject.dump(model, tmp_path / "ours"), tmp_path / "again"
    report = subject.explain(ours)
    assert (report["tap"], report["cause"]["layers"]) == ("decode." * (in_prompt == 1) + "layer.1.out", [1])
    assert report["cause"]["what"].endswith(f"{only} only.") == bool(only)
    given = ["--inputs-from", subject.ref, "--decode", 3, "--floor", "none", "--dump", again]
    reference(subject.checkpoint, *given, *report["cause"]["reproduce"][1:])
    assert compare(again, ours, "--json", expect=0).json["verdict"] == "noise"


@pytest.mark.parametrize("first_row", [sweep(0), 32])
def test_a_lost_shard_is_pinned_to_its_matrix_and_rows(tiny, tmp_path, first_row):
    subject = tiny("gpt_oss" if first_row else "mistral")
    model = subject.load()
    projection = model.model.layers[1].self_attn.o_proj
    half = projection.in_features // 2

    def lose(_, args):
        rows = args[0].clone()
        rows[:, first_row:, half:] = 0
        return rows

    projection.register_forward_pre_hook(lose)
    report = subject.explain(subject.dump(model, tmp_path / "ours"), "--html", tmp_path / "page.html")
    shape = (
        f"input channels {half}-{2 * half - 1} of `self_attn.o_proj` contribute nothing (heads 2-3): one rank's half"
    )
    assert (report["causes"], report["step"]["site"], report["step"]["shape"]) == ([], "self_attn.o_proj", shape)
    assert ("from row 32 on" in report["step"]["summary"]) == bool(first_row)
    assert "The fitted gain of each channel" in (tmp_path / "page.html").read_text()


def test_an_error_that_is_no_gain_is_pinned_to_no_matrix(tiny, tmp_path):
    subject = tiny("mistral")
    model = subject.load()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output.roll(1, 1))
    report = subject.explain(subject.dump(model, tmp_path))
    assert (report["tap"], report["causes"], report["step"]["site"]) == ("layer.1.out", [], "mlp")


def test_the_users_guesses_are_proved_or_measured(tiny, tmp_path):
    subject = tiny("mistral")
    for name, count in (("right", 40), ("half", 20)):
        edit = f"model.model.layers[1].mlp.down_proj.weight.data[:{count}] *= -1"
        (tmp_path / f"{name}.py").write_text(f"def apply(model):\n    {edit}\n")
    model = subject.load()
    model.model.layers[1].mlp.down_proj.weight[:40] *= -1
    model.save_pretrained(edited := shutil.copytree(subject.checkpoint, tmp_path / "edited"))
    ours = subject.dump(model, tmp_path / "ours")

    report = subject.explain(ours, "--hypothesis", tmp_path / "half.py", "--hypothesis", tmp_path / "right.py")
    assert (report["cause"]["id"], report["cause"]["layers"], report["cause"]["reproduce"]) == ("user", [1], None)
    half, right = report["hypotheses"]
    assert (half["name"], half["proved"], right["proved"]) == ("half.py", False, True)
    assert 0.3 < half["explained"] < 0.7 and right["explained"] > 0.99
    assert subject.explain(ours, "--hypothesis", edited)["hypotheses"][0]["proved"]

    (tmp_path / "bad.py").write_text("def apply(model):\n    model.no_such_part\n")
    for name, words in (("bad.py", "no_such_part"), ("absent.py", "no such file")):
        errors = probe("--explain", subject.ref, ours, "--hypothesis", tmp_path / name, expect=2).stderr
        assert f"--hypothesis {tmp_path / name}" in errors and words in errors


def test_lost_text_is_quoted(tiny, tmp_path):
    subject = tiny("mistral")
    ids = subject.truth["ids"].tolist()
    lost = "".join(subject.truth.manifest["tokens"][str(token)] for token in ids[5:8])
    [cause] = subject.explain(subject.dump(subject.load(), tmp_path, ids=ids[:5] + ids[8:]))["causes"]
    assert (cause["id"], cause["what"], cause["reproduce"]) == ("text-lost", f'The port lacks "{lost}" at row 5.', None)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nonsense", "wants KIND:TARGET"),
        ("module-skiped:mlp", "did you mean module-skipped?"),
        ("module-skipped:mpl", "did you mean mlp?"),
        ("module-skipped:mlp@9", "has 4 text layers"),
        ("module-scaled:mlp=much", "wants a number"),
        ("module-scaled:mlp=1", "changes nothing"),
        ("config-value:no_such_key=2", "no such key"),
        ("rope-frequencies:layer=1,0.5", "one for each pair of channels"),
        ("norm-moved:input_layernorm+post_attention_layernorm:mlp", "as many modules"),
        ("other-input:self_attn:mlp=output", "must run before"),
        ("user:guess.py", "--fault can't run"),
    ],
)
def test_a_fault_that_cannot_be_made_is_refused(tiny, tmp_path, fault, words):
    assert (
        words in reference(tiny("mistral").checkpoint, "--fault", fault, "--dump", tmp_path / "dump", expect=2).stderr
    )
    assert not (tmp_path / "dump").exists()


@pytest.mark.real
def test_real_gpt2(tmp_path):
    gpt2 = Subject(download("openai-community/gpt2"), tmp_path, "--raw", "--floor", "bf16,q4")
    floors = gpt2.truth.manifest["floors"]
    assert floors["q4"]["layer.0.out"]["median"] > 5 * floors["bf16"]["layer.0.out"]["median"]
    model = gpt2.load()
    projection = model.transformer.h[5].attn.c_proj
    projection.weight.copy_(projection.weight.T.clone())
    [cause] = gpt2.explain(gpt2.dump(model, tmp_path / "ours"))["causes"]
    assert (cause["id"], cause["site"], cause["layers"]) == ("weight-transposed", "attn.c_proj", [5])
