"""capture/c/layerbisect.h, compiled as C99 and as C++."""

import contextlib
import json
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
from layerbisect import DumpError, Writer
from support import MODELS, ROOT, Dump, compare, names, probe, reference
from support.guides import run_guide
from support.system import cap_files
from support.tap_table import assert_holds, every_file, no_taps

COMPILERS = {"c99": ["cc", "-std=c99"], "c++": ["c++", "-x", "c++", "-std=c++11"]}
STRICT = ["-O2", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-pedantic", "-Werror"]
F32, F16, BF16, F64, I32, I64 = range(6)
ONE_ID = ["rows", "ids", I32, 1, 1]


@pytest.fixture(scope="module", params=COMPILERS)
def write(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("header") / "driver"
    source = Path(__file__).with_name("header_driver.c")
    subprocess.run([*COMPILERS[request.param], *STRICT, "-I", ROOT / "capture/c", source, "-o", program], check=True)

    def write(folder, *steps, values=bytes(4096), precision="none", expect=0, **options):
        command = [str(word) for word in (program, folder, precision, *steps)]
        done = subprocess.run(command, input=values, capture_output=True, **options)
        assert done.returncode == expect, done.stderr
        return done.stderr.decode()

    return write


def test_chunks_join_into_the_reference(write, tmp_path, llama_ref):
    ref, steps, values = Dump(llama_ref), [], b""
    for start in range(0, len(ref["ids"]), 7):
        for tap in ref.manifest["shapes"]:
            rows = (ref[tap].T if tap.endswith("positions") else ref[tap])[start : start + 7]
            if tap.endswith("positions"):
                steps += ["positions", tap, 1, len(rows)]
                values += rows[:, 0].tobytes()
            elif tap in ref.taps:
                steps += [
                    "rows",
                    tap,
                    F32 if rows.ndim == 2 else I32,
                    len(rows),
                    rows.shape[1] if rows.ndim == 2 else 1,
                ]
                values += rows.tobytes()
    write(tmp_path, *steps, values=values, precision="f32")
    ours = Dump(tmp_path)
    assert ours.taps == ref.taps
    assert all(np.array_equal(ours[tap], ref[tap]) for tap in ref.taps)
    report = compare(llama_ref, tmp_path, "--json").json
    assert (report["verdict"], report["precision"], report["unchecked"]) == ("match", "f32", [])


def test_every_name_of_the_table_is_written_and_replaced(write, tmp_path):
    files, steps = every_file(), []
    for name, values in files.items():
        if name.endswith("positions"):
            steps += ["positions", name, *values.shape]
        else:
            steps += ["rows", name, I32 if values.dtype.kind == "i" else F32, len(values), values[0].size]
    write(tmp_path, *steps, values=b"".join(values.tobytes() for values in files.values()))
    assert_holds(tmp_path, files)
    write(tmp_path)
    assert list(names(tmp_path)) == ["manifest.json"]
    for name in no_taps():
        assert "is not the name of a tap" in write(tmp_path, "rows", name, F32, 1, 8, expect=2)
    assert "wants integers" in write(tmp_path, "rows", "layer.0.experts", F32, 1, 2, expect=2)


def test_three_planes_are_stored_plane_by_plane(write, tmp_path):
    values = np.array([0, 1, 10, 11, 20, 21, 2, 12, 22], "<i4").tobytes()
    write(tmp_path, "positions", "positions", 3, 2, "positions", "positions", 3, 1, values=values)
    assert Dump(tmp_path)["positions"].tolist() == [[0, 1, 2], [10, 11, 12], [20, 21, 22]]


@pytest.mark.parametrize(
    ("kind", "suffix", "size"), [(F16, "f16", 2), (BF16, "bf16", 2), (F64, "f64", 8), (I64, "i64", 8)]
)
def test_each_type(write, tmp_path, kind, suffix, size):
    write(tmp_path, "rows", "embed", kind, 2, 3, values=bytes(range(6 * size)))
    assert (tmp_path / f"embed.{suffix}").read_bytes() == bytes(range(6 * size))
    assert json.loads((tmp_path / "manifest.json").read_text())["shapes"] == {"embed": [2, 3]}


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["rows", "../embed", F32, 1, 4], "../embed: is not the name of a tap"),
        (["rows", "layer.07.out", F32, 1, 4], "is not the name of a tap"),
        (["rows", "embed", F32, 1, 4, "rows", "embed", F32, 1, 5], "embed: these rows have another type or width"),
        (["rows", "ids", F32, 1, 1], "ids: wants integers"),
        (["rows", "positions", I32, 1, 3], "layerbisect_append_positions"),
        (["rows", "embed", F32, -1, 4], "is one negative?"),
    ],
)
def test_a_wrong_call_is_reported_and_leaves_the_dump_unfinished(write, tmp_path, steps, message):
    assert message in write(tmp_path / "ours", *steps, *ONE_ID, expect=2)
    assert ".unfinished" in names(tmp_path / "ours") and "ids.i32" not in names(tmp_path / "ours")


def test_files_are_private_whatever_the_umask(write, tmp_path):
    write(tmp_path / "new", *ONE_ID, umask=0)
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "new").iterdir()} == {0o600}


def test_never_writes_through_a_symlink(write, tmp_path):
    (folder := tmp_path / "dump").mkdir()
    (target := tmp_path / "target").write_text("mine")
    (folder / "ids.i32").symlink_to(target)
    write(folder, *ONE_ID)
    assert "ids.i32" in write(folder, *ONE_ID, "link", folder / "ids.i32", target, *ONE_ID, expect=2)
    assert target.read_text() == "mine"
    (tmp_path / "link").symlink_to(folder)
    assert "is a symlink" in write(f"{tmp_path}/link/", *ONE_ID, expect=2)


def test_replaces_the_earlier_dump_and_nothing_else(write, tmp_path):
    with Writer(tmp_path) as earlier:
        earlier.append("layer.9.out", [1.0])
    for name in ("embed.f16", "topk.ids.i32", "picture.3.jpg", "notes.txt", "mine.f32"):
        (tmp_path / name).write_text("old")
    write(tmp_path, *ONE_ID)
    assert names(tmp_path) == ["ids.i32", "manifest.json", "mine.f32", "notes.txt"]
    (tmp_path / "manifest.json").write_text('{"name": "extension", "version": "1.0"}')
    assert "manifest.json: is not a dump's" in write(tmp_path, *ONE_ID, expect=2)
    assert "ids.i32" in names(tmp_path)


@pytest.mark.parametrize("name", ["manifest.json", "picture.1.jpg"])
def test_leaves_another_programs_files_alone(write, tmp_path, name):
    (tmp_path / name).write_text('{"name": "an app", "version": 1}')
    assert f"{name}: is not a dump's" in write(tmp_path, *ONE_ID, expect=2)
    assert names(tmp_path) == [name]


@pytest.mark.parametrize(
    ("files", "lost"),
    [
        (["logits.npy", "train.py"], "logits.npy"),
        (["logits.npy"], "logits.npy"),
        (["logits.npy", "manifest.json"], "logits.npy"),
        (["logits.npy", ".unfinished"], "logits.npy"),
        (["embed.f32", "train.py"], "embed.f32"),
        (["embed.f32"], None),
        (["train.py"], None),
        (["embed.f32", "train.py", "manifest.json"], None),
    ],
)
def test_all_three_writers_refuse_to_lose_a_users_file(write, tmp_path, files, lost):
    def with_python(folder):
        with pytest.raises(DumpError) if lost else contextlib.nullcontext() as refusal:
            Writer(folder).close()
        return str(refusal and refusal.value)

    code, content = 2 if lost else 0, '{"format": "layerbisect-dump", "version": 1}'
    writers = {
        "c": lambda folder: write(folder, *ONE_ID, expect=code),
        "python": with_python,
        "rust": lambda folder: probe("--none", "--taps", "ids", "--dump", folder, expect=code).stderr,
    }
    for language, writer in writers.items():
        (folder := tmp_path / language).mkdir()
        for name in files:
            (folder / name).write_text(content)
        message = writer(folder)
        if lost:
            assert f"{lost}: is not a dump's" in message
            assert {file.name: file.read_text() for file in folder.iterdir()} == dict.fromkeys(files, content)
        else:
            assert "embed.f32" not in names(folder) and ("train.py" in names(folder)) == ("train.py" in files)


def test_a_second_writer_is_refused(write, tmp_path):
    with Writer(tmp_path) as first:
        first.append("embed", [1.0])
        assert "another program is writing" in write(tmp_path, *ONE_ID, expect=2)
    assert names(tmp_path) == ["embed.f64", "manifest.json"]


def test_a_crash_is_recognised(write, tmp_path, llama_ref):
    write(tmp_path, *ONE_ID, "abort", expect=4)
    assert "is unfinished" in compare(llama_ref, tmp_path, expect=2).stderr


def test_a_full_disk_is_reported(write, tmp_path):
    assert "embed.f32: File too large" in write(tmp_path, "rows", "embed", F32, 10, 100, expect=2, preexec_fn=cap_files)


# Plays the reference's rows back.
ENGINE = """
#include <stdint.h>
#include <stdio.h>
enum {{ WIDTH = {width}, LAYERS = {layers}, ROWS = {rows} }};
static const int32_t ids[] = {{{ids}}};
static void play(const char *file, size_t start, size_t rows, float *hidden) {{
    FILE *from = fopen(file, "rb");
    fseek(from, (long)(4 * start * WIDTH), SEEK_SET);
    if (fread(hidden, 4 * WIDTH, rows, from) == rows) fclose(from);
}}
static void engine_embed(size_t start, size_t rows, float *hidden) {{ play("ref/embed.f32", start, rows, hidden); }}
static void engine_layer(int layer, size_t start, size_t rows, float *hidden) {{
    char file[64];
    snprintf(file, sizeof file, "ref/layer.%d.out.f32", layer);
    play(file, start, rows, hidden);
}}
"""


def test_the_guide(tmp_path):
    reference(MODELS / "llama", "--prompt", "Hello there.", "--floor", "none", "--dump", tmp_path / "known")
    known = Dump(tmp_path / "known")
    (rows, width), layers = known["embed"].shape, sum(tap.endswith(".out") for tap in known.taps)
    ids = ", ".join(map(str, known["ids"]))
    (tmp_path / "engine.h").write_text(ENGINE.format(width=width, layers=layers, rows=rows, ids=ids))
    run_guide("engines/c.md", tmp_path)
    assert np.array_equal(Dump(tmp_path / "ours")[f"layer.{layers - 1}.out"], known[f"layer.{layers - 1}.out"])


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_the_8_bit_precisions(tmp_path, write, precision):
    write(tmp_path, precision=precision)
    assert Dump(tmp_path).manifest["precision"] == precision
