"""layerbisect.Writer."""

import json
import stat
import subprocess
import sys

import numpy as np
import pytest
import torch
from layerbisect import DumpError, Writer
from support import Dump, names
from support.system import full_disk


def test_needs_only_numpy(tmp_path):
    script = (
        "import sys, layerbisect\n"
        "with layerbisect.Writer(sys.argv[1]) as dump: dump.append('embed', [[1.0, 2.0]])\n"
        "print(sorted({'torch', 'transformers', 'PIL'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"


def test_chunks_join_into_one_tap(tmp_path):
    rows = np.arange(20, dtype=np.float32).reshape(5, 4)
    planes = np.arange(15).reshape(3, 5)
    with Writer(tmp_path, precision="bf16") as writer:
        for chunk in (slice(0, 2), slice(2, 5)):
            writer.append("ids", np.arange(5, dtype=np.int32)[None, chunk])
            writer.append("layer.0.out", torch.tensor(rows[None, chunk], requires_grad=True))
            writer.append("positions", planes[:, None, chunk])
        writer.append("decode.positions", [7, 8])
    dump = Dump(tmp_path)
    assert dump["ids"].tolist() == [0, 1, 2, 3, 4]
    assert dump["layer.0.out"].tolist() == rows.tolist()
    assert dump["positions"].tolist() == planes.tolist()
    assert dump["decode.positions"].tolist() == [[7, 8]] * 3
    assert dump.manifest["precision"] == "bf16"


@pytest.mark.parametrize(
    ("values", "suffix", "stored"),
    [
        (torch.tensor([1.0, -2.0], dtype=torch.bfloat16), "bf16", "803f00c0"),
        (torch.tensor([1.0, -2.0], dtype=torch.float16), "f16", "003c00c0"),
        (torch.tensor([1.0]).to(torch.float8_e4m3fn), "f32", "0000803f"),
        (np.array([1.0], ">f4"), "f32", "0000803f"),
        ([1.0], "f64", "000000000000f03f"),
        (np.array([[1, 2], [3, 4]], np.int32).T, "i32", "01000000030000000200000004000000"),
        (np.array([255], np.uint8), "i64", "ff00000000000000"),
        (np.zeros((0, 4), np.float32), "f32", ""),
    ],
)
def test_exact_bytes(tmp_path, values, suffix, stored):
    with Writer(tmp_path) as writer:
        writer.append("embed", values)
    assert (tmp_path / f"embed.{suffix}").read_bytes().hex() == stored


def test_refuses_what_is_not_a_tap_or_does_not_fit(tmp_path):
    with Writer(tmp_path) as writer:
        writer.append("embed", np.zeros((1, 4), np.float32))
        with pytest.raises(ValueError, match="not the name of a tap"):
            writer.append("../embed", [1.0])
        with pytest.raises(ValueError, match=r"holds f32 rows of shape \[4\]"):
            writer.append("embed", np.zeros((1, 5), np.float32))
        with pytest.raises(ValueError, match="3 x rows"):
            writer.append("positions", np.zeros((7, 3)))
    with pytest.raises(DumpError, match="closed"):
        writer.append("ids", [1])


def test_files_are_private(tmp_path):
    with Writer(tmp_path / "new") as writer:
        writer.append("ids", [1])
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "new").iterdir()} == {0o600}


def test_replaces_the_earlier_dump_and_nothing_else(tmp_path):
    for name in ("layer.9.out.bf16", "topk.ids.i32", "picture.3.jpg", "notes.txt", "mine.f32"):
        (tmp_path / name).write_text("old")
    (tmp_path / "manifest.json").write_text('{"version": 1}')
    with Writer(tmp_path) as writer:
        writer.append("ids", [1])
    assert names(tmp_path) == ["ids.i64", "manifest.json", "mine.f32", "notes.txt"]


@pytest.mark.parametrize(("name", "version"), [("manifest.json", "1.0"), ("manifest.json", 1), ("picture.1.jpg", 1)])
def test_leaves_another_programs_files_alone(tmp_path, name, version):
    (tmp_path / name).write_text(json.dumps({"name": "extension", "version": version}))
    with pytest.raises(DumpError, match=f"{name}: is not a dump's"):
        Writer(tmp_path)
    assert names(tmp_path) == [name]
    assert json.loads((tmp_path / name).read_text())["name"] == "extension"


def test_four_planes_are_llama_cpps_or_transformers(tmp_path):
    planes = np.array([[0, 1, 1, 3], [0, 1, 2, 3], [0, 1, 1, 3]])
    for four in np.vstack([planes, np.zeros(4, int)]), np.vstack([np.arange(4), planes]):
        with Writer(tmp_path) as writer:
            writer.append("positions", four)
        assert np.fromfile(tmp_path / "positions.i32", "<i4").tolist() == planes.ravel().tolist()


def test_never_writes_through_a_symlink(tmp_path):
    (folder := tmp_path / "dump").mkdir()
    (target := tmp_path / "target").write_text("mine")
    (folder / "ids.i64").symlink_to(target)
    with Writer(folder) as writer:
        writer.append("ids", [1])
        (folder / "embed.f64").symlink_to(target)
        with pytest.raises(DumpError, match=r"embed\.f64"):
            writer.append("embed", [1.0])
    assert target.read_text() == "mine"
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(DumpError, match="symlink"):
        Writer(tmp_path / "link")


def test_a_second_writer_is_refused(tmp_path):
    with Writer(tmp_path) as first:
        first.append("ids", [1])
        with pytest.raises(DumpError, match="another program is writing"):
            Writer(tmp_path)
    assert names(tmp_path) == ["ids.i64", "manifest.json"]


def test_a_full_disk_leaves_the_dump_unfinished_and_replaceable(tmp_path):
    with full_disk(), pytest.raises(DumpError, match=r"embed\.f64: can't be written"), Writer(tmp_path) as writer:
        writer.append("embed", np.zeros((10, 100)))
    assert names(tmp_path) == [".unfinished", "embed.f64"]
    Writer(tmp_path).close()
    assert names(tmp_path) == ["manifest.json"]
