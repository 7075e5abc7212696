"""Each bad input gets one clear line and exit 2, quickly and under a memory cap."""

import json
import os
import shutil
import struct
import zipfile

import numpy as np
import pytest
import torch
from bare import only, refusal, save, taps_of, verdict
from support.system import cap_memory


@pytest.fixture
def refused(ref, ours):
    return lambda *flags: refusal(ref, ours, *flags, preexec_fn=cap_memory, timeout=20)


@pytest.fixture(autouse=True)
def _some_taps(ours, taps):
    save(ours, only(taps, "ids", "embed"))


@pytest.mark.parametrize("cut", [1, 4, "a row"])
@pytest.mark.parametrize("tap", ["layer.0.out", "pooled", "positions"])
def test_a_size_that_fits_no_shape(refused, ours, taps, tap, cut):
    name = f"{tap}.i32" if tap == "positions" else f"{tap}.f32"
    size = (taps[tap].nbytes - 8 if tap == "positions" else taps[tap][0].nbytes) if cut == "a row" else cut
    stored = taps[tap].tobytes()[:-size]
    (ours / name).write_bytes(stored)
    assert name in refused()


def test_a_file_shorter_than_its_manifest_says(refused, ref, ours):
    shutil.copytree(ref, ours, dirs_exist_ok=True)
    os.truncate(ours / "vision.embed.f32", 1000)
    assert "vision.embed.f32" in refused()


def npy(header):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + bytes(64)


def shaped(shape, descr="'<f4'"):
    return npy(f"{{'descr': {descr}, 'fortran_order': True, 'shape': {shape}}}")


def safetensors(shape):
    header = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 64]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(64)


HEADERS = {
    "huge.npy": shaped((10**9, 10**6)),
    "overflowing.npy": shaped((2**62, 2**62, 16)),
    "negative.npy": shaped((-4, 4)),
    "objects.npy": shaped((4,), "'|O'"),
    "nested.npy": shaped("(" * 3000 + ")" * 3000),
    "long-header.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    "empty.npy": b"",
    "huge.safetensors": safetensors([10**9, 10**9]),
    "long-header.safetensors": b"\xff" * 64,
    "cut.npz": b"PK\x03\x04" + bytes(40),
    "cut.pt": b"PK\x03\x04" + bytes(40),
}


@pytest.mark.parametrize("case", HEADERS)
def test_a_header_that_lies(refused, ours, case):
    name = "final_norm." + case.split(".")[1]
    (ours / name).write_bytes(HEADERS[case])
    assert name in refused()


def test_a_torch_view_that_claims_terabytes(refused, ours):
    torch.save(torch.zeros(1).expand(10**6, 10**6), ours / "final_norm.pt")
    assert "final_norm.pt: claims the shape" in refused()


def test_a_list_that_holds_itself(refused, ours):
    loop = [torch.zeros(1)]
    loop += [loop, loop]
    torch.save(loop, ours / "all.pt")
    assert "all.pt" in refused()


def sparse(path, size, start=b""):
    path.write_bytes(start)
    os.truncate(path, size)


@pytest.mark.parametrize("name", ["argmax.i32", "positions.i32", "topk.ids.i32", "layer.0.out.f16"])
def test_more_rows_than_memory_holds(refused, ours, name):
    sparse(ours / name, 2 << 30)
    message = refused()
    assert name in message
    assert "past the limit" in message


def test_an_enormous_log_is_listed_unread(ref, ours):
    sparse(ours / "run.log", 3 << 30, b"\xff")
    assert verdict(ref, ours)["ignored"] == [f"{ours / 'run.log'} (a log of over 128 MB)"]


def test_a_zip_bomb(refused, ours):
    with (
        zipfile.ZipFile(ours / "all.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("final_norm.npy", "w") as entry,
    ):
        for _ in range(400):
            entry.write(bytes(1 << 20))
    assert "all.npz: its" in refused()


MANIFESTS = {
    "not valid JSON": '{"version": 1',
    "recursion limit": '{"version": 1, "x": ' + "[" * 100_000,
    "update layerbisect": '{"format": "layerbisect-dump", "version": 2, "shapes": 7}',
    "not a dump's manifest": '{"name": "an app", "version": "1.0"}',
    "not a valid manifest": '{"version": 1, "shapes": {"ids": [-1]}}',
    "at line 2": '{"version": 1,\n"chunk": "n/a"}',
    '"../ids"': '{"version": 1, "shapes": {"../ids": [1]}}',
    '"/photo.png"': '{"version": 1, "request": {"pictures": ["/photo.png"]}}',
    "not the shape": '{"version": 1, "shapes": {"embed": [4611686018427387904, 4611686018427387904]}}',
}


@pytest.mark.parametrize("words", MANIFESTS)
def test_a_bad_manifest(refused, ours, words):
    (ours / "manifest.json").write_text(MANIFESTS[words])
    message = refused()
    assert "manifest.json" in message
    assert words in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_an_editor_reads_the_same(ref, ours, tmp_path, encoding):
    copy = shutil.copytree(ref, tmp_path / "ref")
    np.fromfile(ref / "final_norm.f32", "<f4").astype("<f2").tofile(ours / "final_norm.f16")
    expected = verdict(copy, ours)
    text = json.dumps(json.loads((ref / "manifest.json").read_text()), sort_keys=True, indent="\t")
    (copy / "manifest.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert verdict(copy, ours) == expected


@pytest.mark.parametrize("name", ["embed.f16", "EMBED.F32", "embd.f32"])
def test_two_files_for_one_tap(refused, ours, name):
    shutil.copy(ours / "embed.f32", ours / name)
    message = refused()
    assert name in message
    assert "embed.f32" in message


@pytest.mark.parametrize("name", ["final_norm.f32", "manifest.json", "run.log", "all.npz"])
def test_a_fifo(refused, ours, name):
    os.mkfifo(ours / name)
    assert f"{name}: is not a regular file" in refused()


def test_an_unfinished_dump(refused, ours):
    (ours / ".unfinished").touch()
    assert "is unfinished" in refused()


def test_no_dump_at_all(ref, tmp_path):
    assert "missing" in refusal(ref, tmp_path / "missing")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "x.bin").touch()
    assert "x.bin" in refusal(ref, tmp_path / "other")


def test_other_checkpoints_are_pointed_out_where_the_values_differ(ref, ours, taps):
    (ours / "manifest.json").write_text('{"version": 1, "model": "someone/finetune"}')
    assert "finetune" not in str(verdict(ref, ours)["notices"])
    taps["embed"][::-1].tofile(ours / "embed.f32")
    assert "the port someone/finetune; check" in str(verdict(ref, ours)["notices"])


def test_different_models(refused, ref, text_ref, ours, taps):
    assert "different models" in refusal(ref, text_ref)
    wider = {tap: np.hstack([taps[tap], taps[tap][::-1]]) for tap in ("layer.0.out", "final_norm")}
    save(ours, wider | only(taps, "ids"))
    assert "different models" in refused()
    np.save(save(ours, {}) / "embed.npy", wider["final_norm"])
    assert "different models" in refused()
    save(ours, only(taps_of(ref), "ids") | {"embed": taps["embed"][:, :32]})
    assert "one model" in refused()


@pytest.mark.parametrize("rule", ["nonsense", "a=layer.x", "a=ids:f8", "a{N}=ids", "a=layer.{N}.out"])
def test_a_bad_rule(refused, tmp_path, rule):
    assert "--map" in refused("--map", rule)
    (tmp_path / "names.map").write_text(f"# rules\n{rule}\n")
    assert "names.map: line 2" in refused("--map", tmp_path / "names.map")


def test_many_expanded_views_are_not_all_copied(refused, ours):
    import torch

    save(ours, {})
    torch.save({f"layer.{n}.out": torch.zeros(1).expand(62_500, 64) for n in range(1000)}, ours / "all.pt")
    assert "has views too large to copy" in refused()
