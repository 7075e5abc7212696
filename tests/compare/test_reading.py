"""Every form of a dump gives the verdict and the figures of the clean one."""

import collections
import os
import pickle
import shlex

import numpy as np
import pytest
import safetensors.torch
import torch
from bare import bf16_bits, broken_from, only, place, refusal, save, tap_entry, taps_of, text_taps_from, verdict


@pytest.fixture
def port(taps):
    """Wrong from layer 1 on, so that a misread can pass neither for a match nor for that."""
    return broken_from(taps, "layer.1.out", 0.3) | only(taps, "pooled", "argmax")


@pytest.fixture
def assert_same(ref, tmp_path, port):
    clean = verdict(ref, save(tmp_path / "clean", port))
    assert place(clean) == ("diverged", "layer.1.out", 0, "uniform")

    def check(path, *flags):
        report = verdict(ref, path, *flags)
        assert (place(report), report["unchecked"]) == (place(clean), clean["unchecked"])
        for found, expected in zip(report["taps"], clean["taps"], strict=True):
            assert found["max"] == pytest.approx(expected["max"], abs=0.004), found["tap"]
        return report

    return check


def tensors(port, float_type=torch.float32):
    return {tap: torch.tensor(v).to(float_type if v.dtype.kind == "f" else torch.int64) for tap, v in port.items()}


@pytest.mark.parametrize(
    ("floats", "integers", "order"),
    [("<f4", "<i4", "C"), (">f4", ">i8", "C"), ("<f8", "<u2", "F"), (">f2", "<f4", "F")],
)
def test_npy(assert_same, port, ours, floats, integers, order):
    ours.mkdir()
    for tap, values in port.items():
        np.save(ours / f"{tap}.npy", values.astype(floats if values.dtype.kind == "f" else integers, order=order))
    assert_same(ours)


ARCHIVES = {
    "plain.npz": lambda path, port: np.savez(path, **port),
    "deflated.npz": lambda path, port: np.savez_compressed(path, **port),
    "bf16.safetensors": lambda path, port: safetensors.torch.save_file(tensors(port, torch.bfloat16), path),
    "dict.pt": lambda path, port: torch.save(tensors(port), path),
    "ordered.pth": lambda path, port: torch.save(collections.OrderedDict(tensors(port, torch.bfloat16)), path),
    "protocol5.pt": lambda path, port: torch.save(tensors(port, torch.float16), path, pickle_protocol=5),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_one_archive_alone_or_in_a_folder(assert_same, port, ours, name):
    ours.mkdir()
    ARCHIVES[name](ours / name, port | {"rope_table": np.zeros(3)})
    assert assert_same(ours / name)["ignored"] == [f"{ours / name}[rope_table]"]
    assert_same(ours)


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "pt"])
def test_one_archive_for_each_tap(assert_same, port, ours, suffix):
    write = {
        "npz": lambda tensor, path: np.savez(path, tensor.numpy()),
        "safetensors": lambda tensor, path: safetensors.torch.save_file({"data": tensor}, path),
        "pt": torch.save,
    }
    ours.mkdir()
    for tap, tensor in tensors(port).items():
        write[suffix](tensor, ours / f"{tap}.{suffix}")
    assert_same(ours)


def test_torch_views_and_parameters(assert_same, port, tmp_path):
    saved = tensors(port)
    saved["embed"] = saved["embed"].T.contiguous().T
    saved["layer.0.out"], saved["layer.1.out"] = torch.stack([saved["layer.0.out"], saved["layer.1.out"]], 1).unbind(1)
    saved["final_norm"] = torch.nn.Parameter(saved["final_norm"])
    torch.save(saved | {"note": "text", "steps": [1, 2.5, None], "array": np.zeros(3)}, tmp_path / "views.pt")
    assert len(assert_same(tmp_path / "views.pt")["ignored"]) == 3


def test_a_pickles_code_is_never_run(assert_same, port, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(tensors(port) | {"extra": MakesFolder()}, tmp_path / "dump.pt")
    assert assert_same(tmp_path / "dump.pt")["ignored"] == [f"{tmp_path / 'dump.pt'}[extra]"]
    assert not (tmp_path / "ran").exists()


def test_a_plain_pickle_says_how_to_save(ref, tmp_path, port):
    (tmp_path / "old.pt").write_bytes(pickle.dumps(port))
    assert "zip format" in refusal(ref, tmp_path / "old.pt")


def test_a_leading_batch_axis_and_64_bit_ids(assert_same, port, tmp_path):
    batched = {tap: tensor[None] for tap, tensor in tensors(port).items()}
    torch.save(batched | {"positions": batched["positions"].transpose(0, 1)}, tmp_path / "batch.pt")
    assert_same(tmp_path / "batch.pt")


LAYOUTS = {
    "by row": lambda planes: planes.T,
    "row numbers first": lambda planes: np.vstack([np.arange(planes.shape[1]), planes]),
    "zeros last": lambda planes: np.vstack([planes, 0 * planes[0]]),
    "four by row": lambda planes: np.vstack([planes, 0 * planes[0]]).T,
    "padded": lambda planes: np.pad(planes, [(0, 0), (0, 11)]),
    "padded by row": lambda planes: np.pad(planes, [(0, 0), (0, 11)]).T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_position_layouts(assert_same, judge, port, ours, layout):
    assert_same(save(ours, port | {"positions": LAYOUTS[layout](port["positions"])}))
    assert judge(port | {"positions": LAYOUTS[layout](port["positions"][[0, 2, 1]])})["tap"] == "positions"


def test_one_plane_is_right_only_for_a_1d_model(judge, judge_text, taps, text_taps):
    assert judge_text(text_taps | {"positions": text_taps["positions"][0]})["verdict"] == "match"
    assert judge(taps | {"positions": taps["positions"][0]})["tap"] == "positions"


@pytest.mark.parametrize("ids_too", [False, True])
@pytest.mark.parametrize("extra", [1, 40, None])
def test_padded_rows_even_with_nan(assert_same, port, ours, ids_too, extra):
    extra = extra or len(port["ids"])
    for tap, values in port.items():
        if values.dtype.kind == "f":
            port[tap] = np.pad(values, [(0, extra), (0, 0)], constant_values=np.nan)
        elif ids_too:
            port[tap] = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, extra)])
    assert any("padding" in notice for notice in assert_same(save(ours, port))["notices"])


def test_one_more_token_is_not_padding(judge, taps):
    assert judge({"ids": np.append(taps["ids"], taps["ids"][-1])})["tap"] == "ids"


def test_only_the_last_row(judge, taps, port):
    last = len(taps["ids"]) - 1
    healthy = judge({tap: taps[tap][-1] for tap in ("final_norm", "logits", "argmax")} | only(taps, "ids"))
    assert healthy["verdict"] == "match"
    assert any("last row" in notice for notice in healthy["notices"])
    assert place(judge({"final_norm": port["final_norm"][-1]}))[:3] == ("diverged", "final_norm", last)


def test_other_spellings_and_stray_files(assert_same, port, ours):
    for file in save(ours, port).iterdir():
        file.rename(ours / file.name.replace("layer.", "layer_0").replace(".out", "").upper())
    strays = [".DS_Store", "._ids.i32", "notes.txt", "q_rope.f32", "weights.bin"]
    for name in strays:
        (ours / name).write_text("stray")
    assert assert_same(ours)["ignored"] == [str(ours / name) for name in strays]


@pytest.mark.parametrize("others", [("final_norm",), ("pooled", "final_norm")])
def test_one_file_of_all_deepstack_sets(judge, taps, others):
    sets = np.stack([taps[tap] for tap in sorted(taps) if tap.startswith("deepstack")])
    assert tap_entry(judge(only(taps, *others) | {"deepstack": sets}), "deepstack.1")["status"] == "match"
    assert judge(only(taps, *others[:-1]) | {"deepstack": sets[::-1]})["tap"] == "deepstack.0"


@pytest.fixture
def bins(port, ours):
    for file in save(ours, port).glob("layer.*"):
        number = file.name.split(".")[1]
        bf16_bits(port[file.stem]).tofile(ours / f"l_out-{number}.bin")
        file.unlink()
    return ours


def test_bin_files_need_a_rule(assert_same, ref, bins):
    assert all("--map" in name for name in verdict(ref, bins)["ignored"])
    assert assert_same(bins, "--map", "l_out-{N}.bin=layer.{N}.out:bf16")["ignored"] == []


def test_the_command_in_next_keeps_the_flags(ref, bins):
    spaced = bins.rename(bins.with_name("my port"))
    flags = ["--precision", "f16", "--map", "l_out-{N}.bin=layer.{N}.out:bf16"]
    command = verdict(ref, spaced, *flags)["next"].split("`")[-2]
    assert shlex.split(command) == ["probe", "--explain", str(ref), str(spaced), *flags]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_map_file(assert_same, bins, tmp_path, encoding):
    (bins / "pooled.f32").rename(bins / "Image Rows.raw")
    rules = "# my engine\r\n\r\nl_out-{N}.bin = layer.{N}.out : bf16  # halves\r\nimage*.raw=pooled:f32\r\n"
    (tmp_path / "names.map").write_bytes(rules.encode(encoding))
    assert_same(bins, "--map", tmp_path / "names.map")


def test_llama_cpp_names(assert_same, port, ours):
    names = {"embed": "embd", "final_norm": "result_norm"}
    renamed = {names.get(tap, tap.replace("layer.", "l_out-").removesuffix(".out")): v for tap, v in port.items()}
    assert_same(save(ours, renamed))


def test_transformers_module_names(assert_same, port, tmp_path):
    names = {"ids": "input_ids", "positions": "position_ids", "embed": "inputs_embeds", "final_norm": "model.norm"}
    names |= {tap: f"model.language_model.layers.{tap[6:-4]}" for tap in port if tap.startswith("layer.")}
    np.savez(tmp_path / "hooks.npz", **{names.get(tap, tap): values for tap, values in port.items()})
    assert_same(tmp_path / "hooks.npz")


def test_the_last_of_hidden_states_is_the_final_norm(ref, taps, tmp_path):
    names = text_taps_from(taps, "embed")
    states = tuple(torch.tensor(taps[tap])[None] for tap in [*names[:-2], "final_norm"])
    for kept in (states, states[:2]):
        torch.save({"hidden_states": kept}, tmp_path / "output.pt")
        report = verdict(ref, tmp_path / "output.pt")
        assert (report["verdict"], len(report["taps"])) == ("match", len(kept))


def test_hidden_states_as_the_reference(taps, tmp_path, ours):
    names = text_taps_from(taps, "embed")
    states = [torch.tensor(taps[tap])[None] for tap in [*names[:-2], "final_norm"]]
    torch.save({"hidden_states": states}, expected := tmp_path / "expected.pt")
    report = verdict(expected, save(ours, only(taps, *names)))
    assert (report["verdict"], report["unchecked"]) == ("match", [names[-2]])
    torch.save({"hidden_states": [*states[:-1], -states[-1]]}, tmp_path / "port.pt")
    assert verdict(expected, tmp_path / "port.pt")["tap"] == "final_norm"


def test_a_whole_dump_in_upper_case(ref, ours):
    ours.mkdir()
    for file in ref.iterdir():
        (ours / file.name.upper()).symlink_to(file)
    assert verdict(ref, ours) == verdict(ours, ref) == verdict(ref, ref) | {"notices": []}


def line(tokens):
    return "rows-argmax: " + " ".join(map(str, tokens))


LOGS = {
    "plain": lambda tokens: f"loading\n{line(tokens)}\ndone in 3 s\n".encode(),
    "prefixed": lambda tokens: f"[12:00:01] \x1b[32mINFO\x1b[0m {line(tokens)}\x1b[0m\r\n".encode() + b"\xff\xfe",
    "powershell": lambda tokens: f"{line(tokens)}\r\n".encode("utf-16"),
    "python list": lambda tokens: f"rows-argmax: {tokens.tolist()}".encode(),
    "in chunks": lambda tokens: f"{line(tokens[:64])}\n{line(tokens[64:])}\n".encode(),
    "twice": lambda tokens: f"{line(tokens)}\n{line(tokens)}\n".encode(),
}


@pytest.mark.parametrize("form", LOGS)
def test_the_barest_dump_has_its_argmax_in_a_log(ref, taps, ours, form):
    save(ours, only(taps, "ids", "positions", "pooled"))
    for tokens, expected in [(taps["argmax"], "match"), (np.roll(taps["argmax"], 1), "diverged")]:
        (ours / "run.log").write_bytes(LOGS[form](tokens))
        report = verdict(ref, ours)
        assert (report["verdict"], report["argmax"]["rows"]) == (expected, len(tokens))


def test_a_log_of_two_runs_is_ambiguous(ref, taps, ours):
    (save(ours, only(taps, "ids")) / "runs.txt").write_text(f"{line(taps['argmax'])}\n{line(taps['ids'])}\n")
    assert "runs.txt: has 2 rows-argmax lines" in refusal(ref, ours)


def test_a_log_in_chunks_needs_no_ids(ref, taps, tmp_path):
    (log := tmp_path / "run.log").write_bytes(LOGS["in chunks"](taps["argmax"]))
    assert verdict(ref, log)["argmax"]["agreement"] == 1
    log.write_text(f"{line(taps['argmax'])}\n{line(taps['ids'])}\n")
    assert "run.log: has 2 rows-argmax lines" in refusal(ref, log)


@pytest.fixture
def short(text_taps):
    """24 rows, so that padding to 32 or to 96 gives positions the size of other whole planes."""
    return {tap: text_taps[tap][:24] for tap in ("ids", "layer.0.out")} | {"positions": text_taps["positions"][:, :24]}


def test_padded_positions_with_the_size_of_whole_planes(short, tmp_path, ours):
    ref = save(tmp_path / "short", short)
    three = {"positions": np.pad(short["positions"], [(0, 0), (0, 8)])}
    one = {"positions": np.pad(short["positions"][0], (0, 72))}
    assert verdict(ref, save(ours, short | three))["verdict"] == "match"
    padded_layer = {"layer.0.out": np.pad(short["layer.0.out"], [(0, 72), (0, 0)])}
    assert verdict(ref, save(ours, short | one | padded_layer))["verdict"] == "match"
    assert verdict(ref, save(ours, short | one))["tap"] == "positions"  # four planes, with h and w left at zero


def test_padded_taps_that_a_golden_lacks_are_no_error(taps, tmp_path, ours):
    golden = save(tmp_path / "golden", only(taps, "ids", "positions", "argmax"))
    padded = {"layer.0.out": np.pad(taps["layer.0.out"], [(0, 5), (0, 0)])}
    assert verdict(golden, save(ours, only(taps, "ids", "argmax", "pooled") | padded))["verdict"] == "match"


def test_hidden_states_are_told_by_their_own_names(ref, tmp_path, ours):
    taps = taps_of(ref, decode=True)
    stream = text_taps_from(taps, "embed")
    np.savez(archive := tmp_path / "hidden_states.npz", **only(taps, "ids", *stream[:-1]))
    assert verdict(archive, ref)["verdict"] == "match"
    saved = enumerate([*stream[:-2], "final_norm"])
    states = {f"{when}hidden-states.{n}": taps[when + tap] for n, tap in saved for when in ("", "decode.")}
    save(ours, only(taps, "ids", "decode.ids") | states)
    assert (verdict(ours, ref)["verdict"], verdict(ref, ours)["verdict"]) == ("match", "match")
