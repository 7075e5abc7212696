"""--raw, --messages, --video, --inputs-from and --suite."""

import base64
import json
import re
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file
from support import MODELS, PHOTO, PORTRAIT, ROOT, Dump, assert_match, reference, write_frames, write_json


@pytest.fixture
def run(tmp_path):
    def dump(family, *flags, taps="ids,positions,pixels"):
        reference(MODELS / family, *flags, "--taps", taps, "--floor", "none", "--dump", tmp_path / "dump")
        return Dump(tmp_path / "dump")

    return dump


def text(dump):
    """The prompt, with each run of placeholders shown as P."""
    whole = "".join(dump.manifest["tokens"][str(token)] for token in dump["ids"])
    pad = "<image>" if dump.manifest["architecture"] == "idefics3" else r"<\|(image|video)_pad\|>|<unk>"
    return re.sub(f"({pad})+", "P", whole)


@pytest.mark.parametrize(
    ("family", "prompt", "expected"),
    [
        ("idefics3", "Hi", "<fake_token_around_image><global-img>P<fake_token_around_image>Hi"),
        ("minicpmv4_7", "a<|image_pad|>b", "a<image_id>0</image_id><image>P</image>b"),
        ("qwen3_vl", "Hi", "<|vision_start|>P<|vision_end|>Hi"),
        ("minicpmv4_0", "Hi", "<image_id>0</image_id><image>P</image>Hi"),
    ],
)
def test_raw_adds_only_the_missing_placeholders(run, family, prompt, expected):
    assert text(run(family, "--raw", "--no-slices", "--image", PHOTO, "--prompt", prompt)) == expected


@pytest.mark.parametrize(("family", "start"), [("llama", "<|begin_of_text|>"), ("minicpmv4_0", "<s>")])
def test_one_start_token_and_none_with_raw(run, family, start):
    assert text(run(family, "--prompt", "Hi")).count(start) == 1
    assert text(run(family, "--prompt", "Hi", "--raw")) == "Hi"


def test_messages_with_tools_turns_and_pictures(run, tmp_path):
    (tmp_path / "local.jpg").write_bytes(PHOTO.read_bytes())
    data_url = "data:image/png;base64," + base64.b64encode(PORTRAIT.read_bytes()).decode()
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"zone":"UTC"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "A"}, {"type": "image_url", "image_url": {"url": "local.jpg"}}],
        },
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url}}]},
    ]
    request = json.dumps({"model": "any", "tools": [{"name": "clock"}], "messages": messages}, indent=1)
    (tmp_path / "chat.json").write_text(request, encoding="utf-8-sig", newline="\r\n")
    dump = run("qwen3_vl", "--messages", tmp_path / "chat.json")
    assert text(dump) == (
        '<|im_start|>system\nBe brief.\n\nYou can call these tools:\n<tools>\n{"name": "clock"}\n</tools><|im_end|>\n'
        "<|im_start|>user\nA<|vision_start|>P<|vision_end|><|im_end|>\n"
        '<|im_start|>assistant\n\n<tool_call>\n{"name": "clock", "arguments": {"zone": "UTC"}}\n'
        "</tool_call><|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nnoon\n</tool_response><|im_end|>\n"
        "<|im_start|>user\n<|vision_start|>P<|vision_end|><|im_end|>\n<|im_start|>assistant\n"
    )
    assert dump.manifest["request"]["pictures"] == ["picture.0.jpg", "picture.1.png"]
    assert dump.manifest["request"]["messages"]["messages"][4]["content"] == [{"type": "image"}]
    pixels = dump["pixels"]
    np.testing.assert_array_equal(pixels, run("qwen3_vl", "--image", PHOTO, "--image", PORTRAIT)["pixels"])


@pytest.mark.parametrize(
    ("family", "frames", "samples", "expected"),
    [
        ("minicpmv4_7", 9, [1, 4, 7], "<image>P</image>" * 3),
        ("qwen3_vl", 9, [1, 4, 7], "".join(f"<{t} seconds><|vision_start|>P<|vision_end|>" for t in (1.2, 3.5))),
        ("qwen3_5", 1, [0], "<0.0 seconds><|vision_start|>P<|vision_end|>"),
        ("minicpmv2_6", 9, [1, 4, 7], "\n".join(["<image>P</image>"] * 3)),
        ("minicpmv4_5", 4, [0, 1, 2, 3], "\n".join(["<image>P</image>"] * 2)),
    ],
)
def test_video_text(run, tmp_path, family, frames, samples, expected):
    folder = write_frames(tmp_path / "frames", frames)
    dump = run(family, "--video", folder, "--fps", 2, "--max-frames", 3, "--raw", "--prompt", "?")
    assert text(dump) == expected + "?"
    assert dump.manifest["request"]["video"]["samples"] == samples
    assert len(dump.manifest["image_spans"]) == expected.count("P")
    for name, sample in zip(dump.manifest["request"]["pictures"], samples, strict=True):
        assert (dump.folder / name).read_bytes() == (folder / f"frame{sample + 8}.png").read_bytes()


def kept_reds(dump):
    return [Image.open(dump.folder / name).getpixel((0, 0))[0] for name in dump.manifest["request"]["pictures"]]


def test_a_gif_is_sampled_by_its_delays(run, tmp_path):
    first, *rest = (Image.new("RGB", (64, 48), (red, 0, 0)) for red in (10, 20, 30, 40))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=rest, duration=[1000, 100, 300, 700])
    assert kept_reds(run("qwen3_vl", "--video", tmp_path / "clip.gif", "--fps", 2)) == [10, 10, 20, 40, 40]


@pytest.mark.real
def test_ffmpeg_gives_the_frame_on_show_at_each_time(run, tmp_path):
    for index in range(30):
        Image.new("RGB", (64, 48), (index, 0, 0)).save(tmp_path / f"{index}.png")
    encode = ["ffmpeg", "-v", "error", "-framerate", "10", "-i", "%d.png", "-c:v", "png", "clip.mkv"]
    subprocess.run(encode, cwd=tmp_path, check=True)
    assert kept_reds(run("qwen3_vl", "--video", tmp_path / "clip.mkv", "--fps", 2)) == [0, 5, 10, 15, 20, 25]
    assert kept_reds(run("qwen3_vl", "--video", tmp_path / "clip.mkv", "--fps", 2, "--max-frames", 2)) == [5, 20]
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    assert "broken.mp4: ffmpeg can't decode it" in reference("--video", tmp_path / "broken.mp4", expect=2).stderr


def bare_files(folder, taps):
    padded = np.pad(taps["pooled"], ((0, 3), (0, 0)))
    taps["ids"].astype("<i8").tofile(folder / "IDS.i64")
    taps["positions"].T.tofile(folder / "positions.i32")
    padded.astype("<f8").tofile(folder / "pooled.f64")
    np.concatenate([taps[f"deepstack.{index}"] for index in range(3)]).tofile(folder / "deepstack.f32")


def npy_files(folder, taps):
    taps["positions"] = np.vstack([np.arange(len(taps["ids"])), taps["positions"]])
    for tap, values in taps.items():
        np.save(folder / f"{tap.replace('.', '_')}.npy", values[None].astype(values.dtype.newbyteorder()))


def engine_names(folder, taps):
    taps["ids"].tofile(folder / "llamacpp-model-tokens.bin")
    np.pad(taps["positions"], ((0, 1), (0, 5))).tofile(folder / "inp_pos.i32")
    sets = {f"model.visual.deepstack_merger_list.{index}": taps[f"deepstack.{index}"] for index in range(3)}
    np.savez(folder / "hooks.npz", image_features=taps["pooled"], **sets)


@pytest.mark.parametrize(
    "write",
    [
        bare_files,
        engine_names,
        npy_files,
        lambda folder, taps: np.savez(folder / "all.npz", **taps),
        lambda folder, taps: save_file(taps, folder / "all.safetensors"),
        lambda folder, taps: [torch.save(torch.tensor(values), folder / f"{tap}.pt") for tap, values in taps.items()],
    ],
    ids=["bare", "names", "npy", "npz", "safetensors", "torch"],
)
def test_inputs_from_other_forms(run, tmp_path, write):
    whole = run("qwen3_vl", "--image", PORTRAIT, taps="inputs,final_norm")
    taps = {tap: whole[tap] for tap in whole.taps}
    expected = taps.pop("final_norm")
    (tmp_path / "port").mkdir()
    write(tmp_path / "port", taps)
    np.testing.assert_array_equal(
        run("qwen3_vl", "--inputs-from", tmp_path / "port", taps="final_norm")["final_norm"], expected
    )


def test_inputs_from_feeds_the_given_decode_ids(run, tmp_path):
    np.array([5, 6, 7], "<i4").tofile(tmp_path / "ids.i32")
    np.array([8, 9], "<i4").tofile(tmp_path / "decode.ids.i32")
    dump = run("minicpmv4_7", "--inputs-from", tmp_path, "--decode", 3, taps="layers")
    assert dump["decode.ids"].tolist() == [8, 9, dump["decode.argmax"][1]]
    assert dump["positions"].tolist() == [[0, 1, 2]] * 3
    assert dump["pooled"].shape == (0, 64)


def test_a_suite_equals_its_cases_run_alone(tmp_path):
    (tmp_path / "near.png").write_bytes(PORTRAIT.read_bytes())
    cases = [{"name": "picture", "args": ["--image", "near.png"]}, {"name": "text", "args": ["--prompt", "Two"]}]
    common = [MODELS / "qwen3_5", "--prompt", "One", "--decode", 2]
    reference(*common, "--suite", write_json(tmp_path / "suite.json", {"cases": cases}), "--dump", tmp_path / "all")
    for name, flags in {"picture": ["--image", PORTRAIT], "text": ["--prompt", "Two"]}.items():
        reference(*common, *flags, "--dump", tmp_path / name)
        assert_match(tmp_path / name, tmp_path / "all" / name)


def test_inputs_from_a_dump_of_format_version_1(run):
    kept = ROOT / "dump" / "tests" / "version-1"
    dump = run("qwen3_vl", "--inputs-from", kept, "--decode", 2, taps="inputs")
    for tap in ("ids", "positions", "pooled", "deepstack.0", "decode.ids"):
        np.testing.assert_array_equal(dump[tap], Dump(kept)[tap])


def test_inputs_from_reads_nested_keys_module_paths_bf16_and_padded_planes(tmp_path):
    model, flags = MODELS / "qwen3_vl", ["--floor", "none", "--taps", "ids,positions,pooled"]
    reference(model, "--image", PHOTO, "--prompt", "Hi", *flags, "--dump", tmp_path / "ref")
    ref, port = Dump(tmp_path / "ref"), tmp_path / "port"
    port.mkdir()
    rows = len(ref["ids"]) // 3 * 3  # so that three padded planes have the size of four whole ones
    padded = np.pad(ref["positions"][:, :rows], [(0, 0), (0, rows // 3)]).ravel()
    nested = {"input_ids": torch.tensor(ref["ids"][:rows]), "language_model": {"position_ids": torch.tensor(padded)}}
    torch.save({"model": nested}, port / "inputs.pt")
    pooled = torch.tensor(ref["pooled"]).bfloat16()
    np.save(port / "pooled.npy", pooled.view(torch.uint16).numpy().view("V2"))
    reference(model, "--inputs-from", port, *flags, "--dump", tmp_path / "again")
    again = Dump(tmp_path / "again")
    np.testing.assert_array_equal(again["positions"], ref["positions"][:, :rows])
    np.testing.assert_array_equal(again["pooled"], pooled.float())
