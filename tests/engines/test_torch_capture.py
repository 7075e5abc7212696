"""layerbisect.capture, on a port in vLLM's manner and on transformers' own models."""

import layerbisect
import numpy as np
import pytest
import torch
from fused_port import Port
from support import MODELS, PORTRAIT, Dump, compare, reference, row_errors
from support.guides import run_guide
from torch import nn

LLAMA = MODELS / "llama"


def assert_equal_taps(ref, ours, taps):
    for tap in taps:
        expected = ref[tap][-len(ours[tap]) :] if tap in ("final_norm", "logits", "argmax") else ref[tap]
        if ours[tap].dtype.kind == "i":
            np.testing.assert_array_equal(ours[tap], expected, tap)
        else:
            assert row_errors(expected, ours[tap]).max() < 1e-4, tap


@pytest.mark.parametrize("chunk", [1000, 7, 1, "all but one row"])
def test_a_fused_port_in_chunks_with_decode_steps(tmp_path, llama_ref, chunk):
    ref, port = Dump(llama_ref), Port(LLAMA)
    rows = len(ref["ids"])
    with layerbisect.capture(port, tmp_path, taps="all", prompt_rows=rows):
        port.serve(ref["ids"], rows - 1 if isinstance(chunk, str) else chunk, steps=3)
    ours = Dump(tmp_path)
    assert ours.taps == ref.taps - {"pooled"}
    assert (len(ours["layer.0.out"]), len(ours["argmax"])) == (rows, rows if chunk == 1 else 1)
    assert_equal_taps(ref, ours, ours.taps)
    assert compare(llama_ref, tmp_path, "--json").json["verdict"] == "match"
    assert not any(each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in port.modules())


def test_a_bug_in_the_port_is_located(tmp_path, llama_ref):
    port = Port(LLAMA)
    port.model.layers[1].self_attn.theta *= 10
    with layerbisect.capture(port, tmp_path):
        port.serve(Dump(llama_ref)["ids"], 16)
    assert compare(llama_ref, tmp_path, "--json", expect=1).json["tap"] == "layer.1.out"


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "minicpmv4_7"])
def test_generate_with_a_picture(tmp_path, family):
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    flags = ["--image", PORTRAIT, "--prompt", "What?", "--decode", 2, "--floor", "none"]
    reference(MODELS / family, *flags, "--dump", tmp_path / "ref")
    content = [{"type": "image", "image": Image.open(PORTRAIT)}, {"type": "text", "text": "What?"}]
    inputs = AutoProcessor.from_pretrained(MODELS / family).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = AutoModelForImageTextToText.from_pretrained(MODELS / family, dtype=torch.float32)
    with layerbisect.capture(model, tmp_path / "ours", prompt_rows=inputs.input_ids.shape[1]):
        model.generate(**inputs, max_new_tokens=3, do_sample=False)
    report = compare(tmp_path / "ref", tmp_path / "ours", "--json").json
    assert (report["verdict"], report["unchecked"]) == ("match", [])


class Odd(nn.Module):
    """Nothing here has a usual name."""

    def __init__(self):
        super().__init__()
        self.stages, self.finish = nn.ModuleList([nn.Linear(4, 4), nn.ReLU(inplace=True)]), nn.Tanh()

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return self.finish(x)


def test_a_name_map(tmp_path):
    torch.manual_seed(0)
    model, x = Odd(), torch.randn(1, 5, 4)
    names = {"stages.{N}": "layer.{N}.out", "finish": "final_norm", "finish:input": "logits"}
    capture = layerbisect.capture(model, tmp_path, names=names, precision="q4")
    capture.append("ids", range(5))
    output = model(x)
    capture.close()
    capture.close()
    ours = Dump(tmp_path)
    assert ours.manifest["precision"] == "q4"
    assert ours["embed"].tolist() == x[0].tolist()
    assert ours["layer.0.out"].tolist() == model.stages[0](x)[0].tolist()  # from before the in-place ReLU
    assert ours["final_norm"].tolist() == output[0].tolist()
    assert ours.manifest["shapes"]["argmax"] == ours.manifest["shapes"]["ids"] == [5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "found no list of layers"),
        ({"names": {"stage.{N}": "layer.{N}.out"}}, r"matches no module; near it: stages\.0"),
        ({"names": {"finish": "norm"}}, "'norm' is not a tap"),
        ({"names": {"finish": "layer.{N}.out"}}, "must both have"),
        ({"names": {"finish": "final_norm"}, "rank": 1}, "only 1 processes"),
        ({"names": {"finish": "final_norm"}, "prompt_rows": 0}, "prompt_rows is 0"),
    ],
)
def test_a_wrong_call_leaves_the_folder_alone(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        layerbisect.capture(Odd(), tmp_path / "ours", **arguments)
    assert not (tmp_path / "ours").exists()


def test_a_batch_or_no_call_is_an_error(tmp_path):
    model, names = Odd(), {"stages.{N}": "layer.{N}.out"}
    with pytest.raises(ValueError, match="one request at a time"), layerbisect.capture(model, tmp_path, names=names):
        model(torch.zeros(2, 5, 4))
    assert (tmp_path / ".unfinished").exists()
    with pytest.raises(RuntimeError, match="eager mode"), layerbisect.capture(model, tmp_path, names=names):
        pass
    assert (tmp_path / ".unfinished").exists()


def test_decode_steps_without_prompt_rows_are_pointed_out(tmp_path):
    port = Port(LLAMA)
    with pytest.warns(UserWarning, match="prompt_rows"), layerbisect.capture(port, tmp_path):
        port.serve([5, 6, 7], 8, steps=2)


@pytest.mark.parametrize("chunk", [1000, 7])
def test_a_prompt_that_is_longer_than_prompt_rows_shows_its_extra_token(tmp_path, llama_ref, chunk):
    ids, port = Dump(llama_ref)["ids"].tolist(), Port(LLAMA)
    chunk += len(ids) % chunk == 0  # or the extra row would be a call of its own, as a decode step is
    with (
        pytest.warns(UserWarning, match=f"a prompt of {len(ids) + 1} rows"),
        layerbisect.capture(port, tmp_path, prompt_rows=len(ids)),
    ):
        port.serve(ids[:1] + ids, chunk, steps=3)
    assert (Dump(tmp_path)["ids"].tolist(), len(Dump(tmp_path)["decode.ids"])) == (ids[:1] + ids, 3)
    report = compare(llama_ref, tmp_path, "--json", expect=1).json
    assert (report["tap"], report["parting"]) == ("ids", None)
    assert f"has {len(ids) + 1} ids and the reference {len(ids)}" in report["taps"][0]["detail"]


def test_a_call_that_goes_past_the_hooks_is_seen(tmp_path, llama_ref):
    """vLLM's compile wrapper replaces `__call__`, and SGLang calls `forward` itself."""
    port, ids = Port(LLAMA), torch.from_numpy(Dump(llama_ref)["ids"])
    for module in (port.model, port.model.layers[1]):
        module.__class__ = type("Wrapped", (type(module),), {"__call__": lambda self, *given: self.forward(*given)})
    with layerbisect.capture(port, tmp_path, taps="ids,positions,layer.*.out"), torch.no_grad():
        port.forward(ids, torch.arange(len(ids)))
    assert_equal_taps(Dump(llama_ref), Dump(tmp_path), ["ids", "positions", "layer.1.out"])


def test_each_missing_tap_is_named_with_its_reason(tmp_path):
    port = Port(LLAMA)
    for layer in port.model.layers[1:]:
        layer.forward = lambda positions, hidden, residual: (hidden, residual)  # as a fused kernel skips its parts
    with pytest.warns(UserWarning) as warned, layerbisect.capture(port, tmp_path, taps="all") as dump:
        port(torch.tensor([5, 6, 7]), torch.arange(3))
    assert set(dump.missing) == {"layer.1.attn", "layer.2.attn", "layer.1.mlp", "layer.2.mlp", "logits", "argmax"}
    assert "layer.1-2.attn, layer.1-2.mlp, logits, argmax: its module never ran" in str(warned[0].message)
    with (
        pytest.warns(UserWarning),
        layerbisect.capture(model := Odd(), tmp_path, names={"stages.{N}": "layer.{N}.out"}) as dump,
    ):
        model(torch.zeros(1, 5, 4))
    assert set(dump.missing) == {"ids", "positions", "final_norm", "argmax"}
    assert "`names`" in dump.missing["final_norm"] and "append(" in dump.missing["ids"]


@pytest.mark.parametrize("names", [{"stages.{N}": "layer.{N-1}.out"}, {"stages.{N+1}": "layer.{N}.out"}])
def test_a_name_map_can_shift_the_numbers(tmp_path, names):
    model, x = Odd(), torch.randn(1, 5, 4)
    with layerbisect.capture(model, tmp_path, names=names, taps="layer.*.out"):
        model(x)
    assert Dump(tmp_path).taps == {"layer.0.out"}
    assert Dump(tmp_path)["layer.0.out"].tolist() == model.stages[0](x)[0].relu().tolist()


def test_the_guide(tmp_path):
    run_guide("engines/pytorch.md", tmp_path)
    assert Dump(tmp_path / "ours").manifest["precision"] == "bf16"
