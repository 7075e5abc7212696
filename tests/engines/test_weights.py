"""--weights, in reference and in probe. The files come from a writer that shares no code with either."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import MODELS, PORTRAIT, Dump, assert_match, compare, edited_checkpoint, probe, reference, row_errors
from support.gguf_files import write_mmproj, write_model
from support.guides import run_guide

LLAMA = MODELS / "llama"
QUICK = ["--prompt", "Hello there, what is this?"]


def run(folder, model, files, *flags):
    """Dumps the reference, and gives its warnings."""
    flags = [*QUICK, *(word for file in files for word in ("--weights", file)), *flags]
    said = reference(model, *flags, "--floor", "none", "--dump", folder / "ref").stderr
    assert Dump(folder / "ref").manifest["weights"] == ":".join(map(str, files))
    assert "tensors are the checkpoint's" in said
    return warnings_in(said)


def run_both(folder, model, files, *flags):
    """`probe` must say the same of the files and dump the same. It starts Python for them, which takes seconds."""
    warnings = run(folder, model, files, *flags)
    flags = [*QUICK, *(word for file in files for word in ("--weights", file)), *flags]
    assert warnings_in(probe(model, *flags, "--dump", folder / "ours").stderr) == warnings
    assert_match(folder / "ref", folder / "ours", pooled=1e-4)
    assert Dump(folder / "ours").manifest["weights"] == ":".join(map(str, files))
    return warnings


def warnings_in(text):
    lines = [line for line in text.splitlines() if "--weights" in line]
    return [line.split("--weights: ")[1] for line in lines if not line.endswith("within what their types explain")]


def rounded(kind, only=""):
    """An edit that sends a checkpoint's matrices through a type and back."""

    stored = gguf.GGMLQuantizationType[kind]

    def edit(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and tensor.shape[1] % 32 == 0 and only in name and ".pos" not in name:
                # The converter swaps the middle two of the four value heads here, which changes the blocks.
                columns = torch.arange(tensor.shape[1])
                columns = columns.view(4, -1)[[0, 2, 1, 3]].flatten() if "linear_attn.out_proj" in name else columns
                blocks = gguf.quantize(tensor[:, columns].float().numpy(), stored)
                tensors[name] = torch.tensor(gguf.dequantize(blocks, stored))[:, columns].contiguous()

    return edit


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "Q4_0"),
        ("qwen2", "Q5_1"),
        ("qwen3", "BF16"),
        ("idefics3", "Q4_0"),
        ("qwen3_vl", "Q8_0"),
        ("minicpmv4_6", "Q4_0"),
    ],
)
def test_it_runs_as_a_checkpoint_of_the_dequantised_weights(tmp_path, family, kind):
    files, picture = [write_model(MODELS / family, tmp_path / "model.gguf", kind)], []
    if family in ("idefics3", "qwen3_vl", "minicpmv4_6"):
        files, picture = [*files, write_mmproj(MODELS / family, tmp_path / "mmproj.gguf", kind)], ["--image", PORTRAIT]
    assert (run_both if family == "qwen3_vl" else run)(tmp_path, MODELS / family, files, *picture) == []
    oracle = edited_checkpoint(family, tmp_path / "oracle", tensors=rounded(kind))
    probe(oracle, *QUICK, *picture, "--dump", tmp_path / "expected")
    assert_match(tmp_path / "expected", tmp_path / "ref", pooled=1e-4)


UNDONE, REPLACED = "; the run undoes that", "; the run uses the checkpoint's"
MISTAKES = {
    "blk.0.ffn_up.weight": (np.transpose, "is transposed" + UNDONE),
    "blk.0.attn_v.weight": (np.transpose, "is transposed" + UNDONE),
    "blk.0.ffn_gate.weight": (lambda w: w.T.reshape(w.shape), "is transposed" + UNDONE),
    "blk.1.ffn_up.weight": (lambda w: np.roll(w, 1, 0), "is permuted: its rows are in another order" + REPLACED),
    "blk.1.ffn_down.weight": (np.fliplr, "is permuted: its columns are in another order" + REPLACED),
    "blk.0.attn_norm.weight": (np.flip, "is permuted: its values are in another order" + REPLACED),
    "blk.1.attn_norm.weight": (lambda w: w + 1, "is shifted by 1: every value is 1 too high" + UNDONE),
    "output_norm.weight": (lambda w: w - 1, "is shifted by 1: every value is 1 too low" + UNDONE),
    "blk.1.ffn_gate.weight": (lambda w: w * 1.05, "is off by 5.0%, where Q8_0 explains 1.1%" + REPLACED),
    "blk.2.ffn_up.weight": (lambda w: w[:64], "has shape [64, 64], where the checkpoint has [96, 64]" + REPLACED),
    "blk.2.attn_norm.weight": (lambda w: w * np.nan, "holds NaN or Inf" + REPLACED),
}


def test_wrong_tensors_are_reported_and_not_run(tmp_path):
    def edit(tensors):
        tensors.update({name: spoil(tensors[name]) for name, (spoil, _) in MISTAKES.items()})
        tensors["blk.2.ffn_lower.weight"] = tensors.pop("blk.2.ffn_down.weight")[:, ::-1]  # so not found by content

    warnings = run_both(tmp_path, LLAMA, [write_model(LLAMA, tmp_path / "model.gguf", "Q8_0", edit=edit)])
    assert set(warnings) == {f"{name} {problem}" for name, (_, problem) in MISTAKES.items()} | {
        "model.layers.2.mlp.down_proj.weight is missing" + REPLACED,
        "neither checked nor used: blk.2.ffn_lower.weight",
    }
    probe(LLAMA, *QUICK, "--dump", tmp_path / "healthy")
    assert np.median(row_errors(Dump(tmp_path / "healthy")["final_norm"], Dump(tmp_path / "ref")["final_norm"])) < 0.03


def test_one_wrong_row_shows_under_4_bit_noise(tmp_path):
    def edit(tensors):
        tensors["token_embd.weight"][77] = tensors["token_embd.weight"][3]

    file = write_model(LLAMA, tmp_path / "model.gguf", "Q4_0", edit=edit)
    expected = "token_embd.weight is further off than Q4_0 explains in 1 of its rows, from row 77" + REPLACED
    assert run(tmp_path, LLAMA, [file]) == [expected]


@pytest.mark.parametrize(
    ("family", "step", "expected"),
    [
        ("llama", "permute", "attn_q.weight is permuted: its rows are in the checkpoint's order"),
        ("qwen3_5_text", "offset", "output_norm.weight is shifted by 1: it lacks the 1"),
        ("qwen3_5_text", "exp", "ssm_a holds A_log, but llama.cpp wants -exp(A_log)"),
        ("qwen3_5_text", "tile", "attn_gate.weight is permuted: its value heads are in the checkpoint's order"),
    ],
)
def test_a_step_that_the_converter_skipped(tmp_path, family, step, expected):
    warnings = run(tmp_path, MODELS / family, [write_model(MODELS / family, tmp_path / "bad.gguf", skip=[step])])
    assert any(expected in line for line in warnings) and all(line.endswith(UNDONE) for line in warnings)
    probe(MODELS / family, *QUICK, "--dump", tmp_path / "healthy")
    assert row_errors(Dump(tmp_path / "healthy")["final_norm"], Dump(tmp_path / "ref")["final_norm"]).max() < 1e-3


def test_a_head_apart_from_its_tied_table_and_a_padded_vocabulary(tmp_path):
    def edit(tensors):
        tensors["token_embd.weight"] = np.pad(tensors["token_embd.weight"], [(0, 32), (0, 0)])
        tensors["output.weight"] = tensors["token_embd.weight"] * 1.02

    tied = write_model(LLAMA, tmp_path / "tied.gguf", "Q4_0")
    reference(LLAMA, *QUICK, "--weights", tied, "--taps", "all", "--dump", tmp_path / "tied")
    assert (
        run_both(tmp_path, LLAMA, [write_model(LLAMA, tmp_path / "own.gguf", "Q4_0", edit=edit)], "--taps", "all") == []
    )
    assert np.median(Dump(tmp_path / "ref")["logits"] / Dump(tmp_path / "tied")["logits"]) == pytest.approx(
        1.02, abs=1e-3
    )


def test_a_missing_head(tmp_path):
    file = write_model(MODELS / "idefics3", tmp_path / "model.gguf", edit=lambda tensors: tensors.pop("output.weight"))
    assert run(tmp_path, MODELS / "idefics3", [file]) == ["lm_head.weight is missing" + REPLACED]


def test_safetensors_of_dequantised_weights(tmp_path):
    family, q = "minicpmv2_6", "llm.model.layers.1.self_attn.q_proj.weight"
    oracle = edited_checkpoint(family, tmp_path / "oracle", tensors=rounded("Q4_0", only="llm."))
    pack = {name: tensor for name, tensor in load_file(oracle / "model.safetensors").items() if name.startswith("llm.")}
    size = json.loads((oracle / "config.json").read_text())["head_dim"]
    pack[q] = pack[q].unflatten(0, (-1, 2, size // 2)).transpose(1, 2).reshape(pack[q].shape)
    save_file(pack, tmp_path / "pack.safetensors")
    [warning] = run_both(tmp_path, MODELS / family, [tmp_path / "pack.safetensors"], "--image", PORTRAIT)
    assert warning.startswith(f"{q} is permuted: each head's halves are interleaved")
    probe(oracle, *QUICK, "--image", PORTRAIT, "--dump", tmp_path / "expected")
    assert_match(tmp_path / "expected", tmp_path / "ours")


def test_a_model_past_the_budget(tmp_path):
    """Its matrices are kept in f16, which rounds those of Q8_0. Q4_0's would fit exactly."""
    model, file = MODELS / "minicpmv4_6", write_model(MODELS / "minicpmv4_6", tmp_path / "model.gguf", "Q8_0")
    reference(model, *QUICK, "--weights", file, "--floor", "none", "--dump", tmp_path / "whole")
    assert run_both(tmp_path, model, [file], "--weight-budget", 1) == []
    assert 0 < row_errors(Dump(tmp_path / "whole")["final_norm"], Dump(tmp_path / "ref")["final_norm"]).max() < 5e-3


def test_it_uncovers_a_bug_that_4_bit_noise_hides(tmp_path):
    file, ours = write_model(LLAMA, tmp_path / "model.gguf", "Q4_0"), tmp_path / "ours"
    reference(LLAMA, "--floor", "q4", "--dump", tmp_path / "plain")
    reference(LLAMA, "--weights", file, "--dump", tmp_path / "ref")
    plain, own = (Dump(tmp_path / name).manifest["floors"]["q4"]["final_norm"]["median"] for name in ("plain", "ref"))
    assert own < plain / 8
    probe(LLAMA, "--dtype", "q4", "--dump", ours)
    probe("--explain", tmp_path / "ref", ours)
    probe(LLAMA, "--dtype", "q4", "--fault", "rope-theta=2000", "--dump", ours)
    compare(tmp_path / "plain", ours)
    compare(tmp_path / "ref", ours, expect=1)
    for arguments in ([tmp_path / "ref", ours], [tmp_path / "plain", ours, "--weights", file]):
        cause = probe("--explain", *arguments, "--json", expect=1).json["cause"]
        assert (cause["id"], cause["value"]) == ("rope-theta", pytest.approx(2000, rel=0.05))


@pytest.mark.parametrize("program", [reference, probe])
def test_bad_files_leave_the_earlier_dump(tmp_path, program):
    whole = write_model(LLAMA, tmp_path / "whole.gguf", "Q8_0")
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-5000])
    (tmp_path / "text.gguf").write_text("not weights")
    save_file({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, tmp_path / "packed.safetensors")
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    probe(LLAMA, *QUICK, "--dump", tmp_path / "dump")
    cases = {
        ("absent.gguf",): "absent.gguf",
        ("cut.gguf",): "cut.gguf",
        ("text.gguf",): "wants a whole GGUF or safetensors file",
        ("packed.safetensors",): "wants dequantised values",
        ("other.safetensors",): "holds none of",
        ("whole.gguf", "whole.gguf"): "and so does another file",
        ("whole.gguf", "other.safetensors"): "not both",
    }
    for names, expected in list(cases.items())[: 2 if program is probe else None]:  # it passes on what Python says
        flags = [word for name in names for word in ("--weights", tmp_path / name)]
        assert expected in program(LLAMA, *QUICK, *flags, "--dump", tmp_path / "dump", expect=2).stderr
    assert Dump(tmp_path / "dump").manifest["weights"] is None


def test_the_page(tmp_path):
    write_model(LLAMA, tmp_path / "model.gguf", "Q4_0", skip=["permute"])
    probe(LLAMA, "--dtype", "q4", "--fault", "rope-pairs", "--dump", tmp_path / "ours")
    run_guide("weights.md", tmp_path)


def test_a_tower_alone_leaves_the_text_models_floors(tmp_path):
    from safetensors.torch import load_file, save_file

    model, run = MODELS / "qwen3_vl", ["--prompt", "Hello", "--taps", "final_norm", "--floor", "q8,q4"]
    weights = load_file(model / "model.safetensors")
    save_file({name: weight for name, weight in weights.items() if ".visual." in name}, tmp_path / "tower.safetensors")
    reference(model, *run, "--dump", tmp_path / "plain")
    reference(model, *run, "--weights", tmp_path / "tower.safetensors", "--dump", tmp_path / "tower")
    assert Dump(tmp_path / "tower").manifest["floors"] == Dump(tmp_path / "plain").manifest["floors"]
