"""Bad input gets one line that names the flag or file, exit 2, and costs no earlier dump."""

import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from support import MODELS, PHOTO, edited_checkpoint, names, reference, reference_process, write_json
from support.system import ONE_THREAD, cap_memory


@pytest.fixture
def refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (earlier := tmp_path / "earlier").mkdir()
    (earlier / "ids.i32").write_bytes(b"kept")

    def error(*arguments):
        result = reference(*arguments, "--dump", earlier, expect=2)
        assert [file.name for file in earlier.iterdir()] == ["ids.i32"]
        assert result.stdout == ""
        assert result.stderr.splitlines()[-1].startswith("error: ")
        return result.stderr.splitlines()[-1]

    return error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--solid", "1,2,300"], "--solid wants three numbers from 0 to 255"),
        (["--solid", "1,2,3", "--size", "900000x900000"], "--size wants at most 178,956,970 pixels"),
        (["--solid", "1,2,3", "--size", "0x5"], "--size wants a height and a width"),
        (["--size", "5x5"], "--size needs --solid"),
        (["--decode", "-3"], "--decode wants a number of steps"),
        (["--decode", "9" * 30], "--decode wants a number of steps"),
        (["--floor", "q3"], "--floor wants none, or some of"),
        (["--taps", "layer.*.output"], "`layer.*.output` matches no tap"),
        (["--taps", "layer.99.out"], "--taps names no tap of this model, which has 8 text layers"),
        (["--video", "x", "--fps", "nan"], "--fps wants a number"),
        (["--none", "--image", PHOTO], "--none can't be used with --image"),
        (["--inputs-from", "earlier"], "--dump would replace the dump that --inputs-from reads"),
        (["--chunk", "3"], "unrecognized arguments: --chunk"),
        (["--device", "gpu"], "--device wants cpu"),
        (["--device", "cuda:99"], "--device cuda:99: torch"),
        (["--device", "xpu:99"], "--device xpu:99: torch"),
        (["--image", "absent.png"], "absent.png: No such file"),
        (["--raw", "--prompt", ""], "--prompt gives no tokens"),
        (["--prompt", "7" * 33000], "past the model's context length of 32768"),
        (["--decode", "40000"], "past the model's context length of 32768"),
        (["--image", PHOTO, "--prompt", "<|image_pad|>"], "Found total 2 <|image_pad|> tokens"),
        (["./absent"], "./absent: is not a checkpoint's folder"),
        (["earlier"], "config.json: No such file"),
        ([MODELS / "llama", "--image", PHOTO], "is a text-only model"),
        ([MODELS / "qwen3_vl", "--downsample", "4x"], "--downsample is for MiniCPM-V 4.6 and 4.7"),
        ([MODELS / "idefics3", "--video", PHOTO.parent / "absent"], "is not a file or a folder of frames"),
        ([MODELS / "idefics3", "--video", PHOTO.parent, "--max-frames", 1], "takes pictures only"),
        (["--video", PHOTO.parent], "frames differ in size"),
    ],
)
def test_wrong_calls(refused, arguments, expected):
    assert expected in refused(*arguments)


def test_flags_and_files_are_checked_before_torch_is_imported():
    script = "import sys; from layerbisect.reference.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "--image", "absent.png"], capture_output=True, text=True)
    assert done.stdout == "2 False\n"


def test_a_failed_download_says_to_pass_a_folder(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert "pass its folder" in reference_process("nobody/nothing", env=offline, expect=2).stderr


def write_huge_png(path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    return path


def test_bad_pictures(refused, tmp_path):
    write_huge_png(tmp_path / "huge.png")
    (tmp_path / "cut.jpg").write_bytes(PHOTO.read_bytes()[:5000])
    (tmp_path / "text.png").write_text("hello")
    os.mkfifo(tmp_path / "pipe.png")
    assert "huge.png: has more than the limit" in refused("--image", "huge.png")
    assert "cut.jpg: can't be decoded" in refused("--image", "cut.jpg")
    assert "text.png: is not a picture" in refused("--image", "text.png")
    assert "pipe.png: is not a regular file" in refused("--image", "pipe.png")


def turn(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--messages", {"messages": []}, "at least one message"),
        ("--messages", [{"content": "Hi"}], 'messages[0]: wants an object with a "role"'),
        ("--messages", turn({"type": "input_audio"}), "content must be text"),
        ("--messages", turn({"type": "image_url", "image_url": "https://example.invalid/a.png"}), "not downloaded"),
        ("--messages", turn({"type": "image_url", "image_url": "data:image/png;base64,A"}), "broken data URL"),
        ("--messages", [{"role": "assistant", "tool_calls": [1]}], "malformed tool call"),
        ("--messages", turn({"type": "text", "text": "\ud83d"}), "half of a surrogate pair"),
        ("--suite", [], 'wants {"cases"'),
        ("--suite", {"cases": [{"name": "../out"}]}, "can be a folder's"),
        ("--suite", {"cases": [{"name": "a"}, {"name": "A"}]}, "two cases named A"),
        ("--suite", {"cases": [{"name": "a", "args": ["--dump", "elsewhere"]}]}, "case a: dump is the same for all"),
        ("--suite", {"cases": [{"name": "a"}, {"name": "b", "args": ["--size", "1x1"]}]}, "case b: --size needs"),
    ],
)
def test_bad_files(refused, tmp_path, flag, value, expected):
    error = refused(flag, write_json(tmp_path / "file.json", value))
    assert "file.json" in error
    assert expected in error


def test_deeply_nested_json(refused, tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    assert "deep.json: is not valid JSON" in refused("--messages", "deep.json")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"embed.f32": [0]}, "has no ids"),
        ({"ids.i32": [1, 99999]}, "ids holds 99999"),
        ({"ids.i32": [1, 2], "ids.f32": [0]}, "second file for ids"),
        ({"ids.i32": [1, 2], "positions.i32": [0, 1, 7, 0, 1]}, "positions has 5 values"),
        ({"ids.i32": [1, 2], ".unfinished": []}, "unfinished"),
    ],
)
def test_bad_inputs_from(refused, tmp_path, files, expected):
    (tmp_path / "port").mkdir()
    for name, values in files.items():
        np.array(values, "<i4").tofile(tmp_path / "port" / name)
    assert expected in refused("--inputs-from", "port")


def test_inputs_from_files_that_would_block_or_fill_memory(refused, tmp_path):
    (tmp_path / "port").mkdir()
    os.mkfifo(ids := tmp_path / "port" / "ids.i32")
    assert "ids.i32: is not a regular file" in refused("--inputs-from", "port")
    ids.unlink()
    ids.touch()
    os.truncate(ids, 8 << 30)
    assert "ids.i32: ids has 2,147,483,648 values, past the limit" in refused("--inputs-from", "port")
    torch.save({"pooled": torch.zeros(1).expand(10**5, 10**5)}, "view.pt")
    assert "view.pt: pooled has 10,000,000,000 values" in refused("--inputs-from", "view.pt")
    np.savez("twice.npz", ids=[1], input_ids=[2])
    assert "twice.npz: is a second file for ids" in refused("--inputs-from", "twice.npz")


def test_an_archive_of_inputs_does_not_cost_the_taps_beside_it(tmp_path):
    np.savez(archive := tmp_path / "inputs.npz", ids=[1, 2])
    (tmp_path / "embed.f32").touch()
    assert "would replace" in reference("--inputs-from", archive, "--dump", tmp_path, expect=2).stderr


def test_weights_that_are_a_fifo(refused, tmp_path):
    os.mkfifo(edited_checkpoint("llama", tmp_path / "model") / "more.safetensors")
    assert "more.safetensors: is not a regular file" in refused("model")


@pytest.mark.parametrize(("family", "prefix"), [("llama", "model"), ("minicpmv4_0", "llm.model")])
def test_tensors_are_reported_by_name(refused, tmp_path, family, prefix):
    name, extra = f"{prefix}.layers.1.mlp.up_proj.weight", f"{prefix}.layers.0.self_attn.q_norm.weight"
    edits = {
        f"lacks {name}": lambda weights: weights.pop(name),
        f"{name} has shape [3, 5]": lambda weights: weights.update({name: torch.zeros(3, 5)}),
        f"reads {extra}": lambda weights: weights.update({extra: torch.ones(32)}),
    }
    for index, (expected, edit) in enumerate(edits.items()):
        assert expected in refused(edited_checkpoint(family, tmp_path / str(index), tensors=edit))


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("config.json", '{"model_type": "llama",', "config.json: is not valid JSON"),
        ("config.json", '{"model_type": "llama", "hidden_size": "wide"}', "config.json: is not a valid config"),
        ("config.json", '{"model_type": "new"}', "unknown architecture 'new'. Supported: idefics3"),
        ("config.json", '{"model_type": "minicpmv", "version": 9}', "supported are V 2.5, V 2.6"),
        ("config.json", '{"model_type": "qwen3", "num_hidden_layers": 1000000000}', "past the limit of 1000"),
        ("config.json", '{"model_type": "llama", "hidden_size": 1048576}', "but the config wants [32000, 1048576]"),
        ("chat_template.jinja", "{{ 'x' * 9000000 }}", "9,000,000 characters, past the limit"),
        ("model.safetensors", "\xff" * 100, "model.safetensors: is damaged"),
        ("tokenizer.json", "{}", "tokenizer or processor can't be loaded"),
        ("chat_template.jinja", "{% if %}", "chat template failed"),
        ("chat_template.jinja", "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3, "still running"),
    ],
)
def test_damaged_checkpoints(refused, tmp_path, monkeypatch, file, content, expected):
    monkeypatch.setattr("layerbisect.reference.template._SECONDS", 0.5)
    (edited_checkpoint("llama", tmp_path / "model") / file).write_text(content)
    assert expected in refused("model")


def test_nan_in_the_reference_is_an_error(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    model = edited_checkpoint("llama", tmp_path / "model", tensors=lambda weights: weights[name].fill_(torch.nan))
    assert "NaN or Inf in layer.1.out" in reference(model, "--dump", tmp_path / "dump", expect=2).stderr
    assert (tmp_path / "dump" / ".unfinished").exists()
    assert "NaN or Inf" in reference(model, "--rows-argmax", expect=2).stderr


UNDER_A_CAP = """
import json, sys
from layerbisect.reference.cli import main
print([main(arguments) for arguments in json.loads(sys.argv[1])])
"""


def test_whatever_claims_much_memory_is_refused_under_a_4_gb_cap(tmp_path):
    """One process tries them all, since its imports take seconds."""

    def checkpoint(file, content):
        (edited_checkpoint("llama", folder := tmp_path / str(len(names(tmp_path)))) / file).write_text(content)
        return [folder]

    calls = {
        "--size wants at most": ["--solid", "1,2,3", "--size", "900000x900000"],
        "huge.png: has more than the limit": ["--image", write_huge_png(tmp_path / "huge.png")],
        "past the model's context length": ["--prompt", "7" * 33000],
        "but the config wants": checkpoint("config.json", '{"model_type": "llama", "hidden_size": 1048576}'),
        "is damaged": checkpoint("model.safetensors", "\x7f" * 100),
        "chat template": checkpoint("chat_template.jinja", "{{ 'x' * 9000000000 }}"),
    }
    healthy = [MODELS / "llama", "--prompt", "Hello"]
    arguments = json.dumps([[str(word) for word in call] for call in [*calls.values(), healthy]])
    options = {"preexec_fn": cap_memory, "env": os.environ | ONE_THREAD, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, arguments], **options)
    assert done.stdout.splitlines()[-1] == str([2] * len(calls) + [0]), done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert all(words in error for words, error in zip(calls, errors, strict=True)), errors
