"""Bad input gives a clear error and exit code 2, under a 4 GB memory cap, and leaves an earlier dump alone."""

import json
import os
import shutil
import signal
import struct
import subprocess
import time
import zlib

import numpy as np
import pytest
from support import (
    MODELS,
    PHOTO,
    PORTRAIT,
    PROGRAMS,
    Dump,
    assert_match,
    compare,
    probe,
    write_frames,
    write_json,
)
from support.system import ONE_THREAD, cap_files, cap_memory

PROBE = PROGRAMS / "probe"


@pytest.fixture
def refused(tmp_path):
    """Runs probe in tmp_path, and gives its error."""
    (tmp_path / "dump").mkdir()
    (earlier := tmp_path / "dump" / "ids.i32").write_bytes(b"kept")

    def error(*arguments, **environment):
        environment = os.environ | ONE_THREAD | environment
        options = {"cwd": tmp_path, "preexec_fn": cap_memory, "timeout": 120, "env": environment}
        result = probe(*arguments, "--dump", "dump", expect=2, **options)
        assert earlier.read_bytes() == b"kept" and not result.stdout
        assert "bug in probe" not in result.stderr and "out of memory" not in result.stderr
        return result.stderr

    return error


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--taps layer.99.out", "--taps names no tap of this model, which has 8 text layers"),
        ("--solid 1,2,300", "--solid wants R,G,B"),
        ("--solid 1,2,3 --size 900000x900000", "--size wants HxW, of at most 178956970 pixels"),
        ("--size 9x9", "--size needs --solid"),
        ("--fps 2", "--fps needs --video"),
        ("--repeat 0", "--repeat wants a number"),
        ("--expect red", "pass --decode"),
        ("--dtype int3", "--dtype"),
        ("--device tpu", "--device wants cpu, cuda, cuda:N or mps"),
        ("--taps layer.3.ouy", "matches no tap"),
        ("--precision q4", "'--precision <P>' cannot be used with"),
        ("--decode 4000000000", "context length of 32768"),
        ("--image nowhere.png", "cannot read nowhere.png"),
        ("--raw --prompt=", "the prompt has no tokens"),
        ("./nowhere", "./nowhere is not a folder"),
    ],
)
def test_wrong_calls(refused, flags, expected):
    assert expected in refused(*flags.split())


def test_a_failed_download_says_to_pass_a_folder(refused, tmp_path):
    error = refused("nobody/nothing", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "nobody/nothing" in error and "pass its folder as MODEL" in error


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 900_000, 900_000, 8, 2, 0, 0, 0)
    return PORTRAIT.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + PORTRAIT.read_bytes()[33:]


def turn(content, **more):
    return json.dumps([{"role": "user", "content": content} | more]).encode()


def picture_at(url):
    return turn([{"type": "image_url", "image_url": {"url": url}}])


BAD_FILES = {
    "empty.png": ("--image", b"", "not a PNG"),
    "short.png": ("--image", PORTRAIT.read_bytes()[:300], "cannot use the picture"),
    "short.jpg": ("--image", PHOTO.read_bytes()[:3000], "cut short"),
    "huge.png": ("--image", huge_png(), "the limit is 178956970 pixels"),
    "huge.ppm": ("--image", b"P6 900000 900000 255 ", "the limit is 178956970 pixels"),
    "huge.gif": ("--video", b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\1\0\1\0\0", "the limit is 178956970 pixels"),
    "deep.json": ("--messages", b"[" * 100_000, "not valid JSON"),
    "none.json": ("--messages", b'{"messages": []}', "at least one message"),
    "audio.json": ("--messages", turn([{"type": "input_audio"}]), "messages[0]: its content must be text"),
    "remote.json": ("--messages", picture_at("scheme://picture.png"), "pictures are not downloaded"),
    "data.json": ("--messages", picture_at("data:image/png;base64,@@"), "broken data URL"),
    "call.json": ("--messages", turn("", tool_calls=[{"function": {"arguments": "{"}}]), "malformed tool call"),
    "climbing.json": ("--suite", b'{"cases": [{"name": "../out"}]}', "may hold only letters"),
    "late.json": ("--suite", b'{"cases": [{"name": "a"}, {"name": "b", "args": ["--chunk=x"]}]}', "case b"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(refused, tmp_path, name):
    flag, content, expected = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    error = refused(flag, name)
    assert name in error and expected in error


def test_a_fifo_is_not_waited_for(refused, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe is not a regular file" in refused("--image", "pipe")


def test_bad_videos(refused, tmp_path):
    frames = write_frames(tmp_path / "frames", 2)
    assert "takes no video" in refused(MODELS / "minicpmv2_5", "--video", frames)
    shutil.copy(PHOTO, frames)
    assert "frames: its frames differ in size" in refused("--video", frames)
    assert "it has no frames" in refused("--video", "dump")
    assert "only ffmpeg can decode it" in refused("--video", PHOTO, PATH=str(tmp_path))


@pytest.mark.parametrize(("words", "expected"), [(40_000, "context length of 32768"), (5_000_000, "past the limit")])
def test_a_prompt_that_is_too_long(refused, tmp_path, words, expected):
    (tmp_path / "long.json").write_bytes(turn("q " * words))
    assert expected in refused("--messages", "long.json")


def with_text_config(**changes):
    config = json.loads((MODELS / "minicpmv4_7" / "config.json").read_text())
    return json.dumps(config | {"text_config": config["text_config"] | changes}).encode()


LOOP = b"{% for _ in range(99999) %}"
DAMAGE = {
    "config-cut": ("config.json", b'{"model_type": ', "not valid JSON"),
    "config-huge": ("config.json", with_text_config(hidden_size=10**15), "text_config.hidden_size"),
    "config-zero": ("config.json", with_text_config(num_key_value_heads=0), "text_config.num_key_value_heads"),
    "weights-cut": ("model.safetensors", (MODELS / "minicpmv4_7" / "model.safetensors").read_bytes()[:-9], "damaged"),
    "weights-header": ("model.safetensors", struct.pack("<Q", 2**60) + b"{}", "damaged"),
    "tokenizer": ("tokenizer.json", b"{}", "damaged"),
    "template-syntax": ("chat_template.jinja", b"{% if %}", "the chat template failed"),
    "template-loop": ("chat_template.jinja", LOOP * 3 + b"{% endfor %}" * 3, "the chat template failed"),
    "template-recursion": (
        "chat_template.jinja",
        b"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "template failed",
    ),
    "template-output": ("chat_template.jinja", LOOP + b"{{ 'x' * 1000000 }}{% endfor %}", "the chat template failed"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_checkpoints(refused, tmp_path, damage):
    file, content, expected = DAMAGE[damage]
    (shutil.copytree(MODELS / "minicpmv4_7", tmp_path / "model") / file).write_bytes(content)
    error = refused("model")
    assert file in error and expected in error


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding):
    def save(name, value):
        (tmp_path / name).write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding, newline="\r\n")
        return tmp_path / name

    save("chat.json", {"messages": [{"content": "Café\n☕", "role": "user"}], "model": "any"})
    suite = save("suite.json", {"cases": [{"args": ["--messages", "chat.json"], "name": "chat"}]})
    plain = {"name": "plain", "args": ["--prompt", "Café\n☕"]}
    for file in (suite, write_json(tmp_path / "plain.json", {"cases": [plain]})):
        probe("--suite", file, "--taps", "ids", "--dump", tmp_path)
    assert_match(tmp_path / "plain", tmp_path / "chat")


def test_a_closed_pipe_is_quiet(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([PROBE, "--rows-argmax", "--dump", tmp_path], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0 and "argmax" in Dump(tmp_path).taps


def test_a_second_writer_and_a_kill(tmp_path):
    with subprocess.Popen([PROBE, "--decode", "30000", "--dump", tmp_path], stderr=subprocess.DEVNULL) as first:
        try:
            while first.poll() is None and not (tmp_path / "layer.0.out.f32").exists():
                time.sleep(0.01)
            first.send_signal(signal.SIGSTOP)
            assert "another program is writing" in probe("--dump", tmp_path, expect=2).stderr
        finally:
            first.kill()
    assert "is unfinished" in compare(tmp_path, tmp_path, expect=2).stderr
    probe("--dump", tmp_path)
    assert "decode.ids" not in Dump(tmp_path).taps


def test_a_full_disk_leaves_an_unfinished_dump(tmp_path):
    assert "pixels.f32" in probe("--dump", tmp_path, preexec_fn=lambda: cap_files(20_000), expect=2).stderr
    assert "is unfinished" in compare(tmp_path, tmp_path, expect=2).stderr


def test_an_archive_of_inputs_does_not_cost_the_taps_beside_it(tmp_path):
    probe("--none", "--dump", tmp_path)
    np.savez(tmp_path / "inputs.npz", ids=[1, 2])
    assert "would replace" in probe("--inputs-from", tmp_path / "inputs.npz", "--dump", tmp_path, expect=2).stderr


def test_a_window_over_a_long_prompt_needs_little_memory(tmp_path):
    """A mask of all rows by all rows would pass the cap."""
    np.ones(16_000, "<i4").tofile(tmp_path / "ids.i32")
    options = {"preexec_fn": cap_memory, "env": os.environ | ONE_THREAD}
    flags = ["--fault", "window=64", "--taps", "final_norm", "--dump", tmp_path / "dump"]
    probe(MODELS / "llama", "--inputs-from", tmp_path, *flags, **options)
    assert len(Dump(tmp_path / "dump")["final_norm"]) == 16_000
