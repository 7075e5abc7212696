"""Tables of numbers and 8-bit floats, as NumPy, pandas, spreadsheets and torch save them."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from bare import broken_from, only, place, refusal, save, tap_entry, verdict
from support import row_errors


def table(values, separator, start=""):
    return start + "".join(separator.join(map(str, row)) + "\n" for row in values.reshape(len(values), -1))


def as_pandas(values):
    rows = values.reshape(len(values), -1)
    heading = "," + ",".join(map(str, range(rows.shape[1])))
    return "\n".join([heading, *(f"{number}," + ",".join(map(str, row)) for number, row in enumerate(rows))])


WRITERS = {
    "savetxt.txt": np.savetxt,
    "commas.csv": lambda path, values: np.savetxt(path, values, delimiter=",", header="made by\n2 engines"),
    "tabs.tsv": lambda path, values: np.savetxt(path, values, delimiter="\t", newline="\r\n"),
    "flat.txt": lambda path, values: values.tofile(path, sep=" "),
    "column.txt": lambda path, values: np.savetxt(path, values.ravel()),
    "list.txt": lambda path, values: path.write_text(str(values.tolist())),
    "pandas.csv": lambda path, values: path.write_text(as_pandas(values)),
    "excel.csv": lambda path, values: path.write_text(table(values, ";", "Values\n\n").replace(".", ","), "utf-16"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_text_gives_the_figures_of_the_clean_dump(ref, taps, tmp_path, ours, form):
    port = broken_from(taps, "layer.1.out", 0.3) | only(taps, "argmax")
    clean = verdict(ref, save(tmp_path / "clean", port))
    ours.mkdir()
    for tap, values in port.items():
        WRITERS[form](ours / f"{tap}.{form[-3:]}", values)
    report = verdict(ref, ours)
    assert (report["taps"], report["ignored"]) == (clean["taps"], [])
    assert place(report)[:2] == ("diverged", "layer.1.out")


@pytest.mark.parametrize(
    ("text", "words"),
    [("1 2 3\n4 5\n", "line 2 has 2 values"), ("1 2 x\n", "line 1 has `x`"), ("[[1. 2. ... 9.]", "np.savetxt")],
)
def test_a_damaged_table_names_its_line(ref, taps, ours, text, words):
    (save(ours, only(taps, "ids")) / "embed.txt").write_text(text)
    assert words in refusal(ref, ours)


def test_a_log_or_a_copy_under_a_taps_name_is_no_table(ref, taps, ours):
    np.savetxt(save(ours, only(taps, "ids")) / "ids.txt", taps["ids"][:5])
    (ours / "argmax.txt").write_text("12\nrows-argmax: " + " ".join(map(str, taps["argmax"])))
    report = verdict(ref, ours)
    assert (report["argmax"]["agreement"], report["ignored"]) == (1, [str(ours / "ids.txt")])


def save_fp8(folder, values, kind, suffix):
    """Gives the values as they were stored."""
    stored = torch.tensor(values).to(getattr(torch, kind))
    if suffix == "npy":
        np.save(folder / "final_norm.npy", stored.view(torch.uint8).numpy().view(getattr(ml_dtypes, kind)))
    else:
        {"pt": torch.save, "safetensors": safetensors.torch.save_file}[suffix](
            {"final_norm": stored}, folder / f"all.{suffix}"
        )
    return stored.float().numpy()


FORMS = [(kind, suffix) for kind in ("float8_e4m3fn", "float8_e5m2") for suffix in ("npy", "pt", "safetensors")]


@pytest.mark.parametrize(("kind", "suffix"), [*FORMS, ("float8_e4m3fnuz", "pt"), ("float8_e5m2fnuz", "pt")])
def test_fp8_is_read_and_its_rounding_is_no_bug(ref, taps, tmp_path, ours, kind, suffix):
    stored = save_fp8(save(ours, only(taps, "ids")), taps["final_norm"], kind, suffix)
    entry = tap_entry(verdict(ref, ours), "final_norm")
    assert entry["status"] == "noise"
    assert entry["max"] == pytest.approx(row_errors(taps["final_norm"], stored).max(), rel=1e-3)
    save_fp8(ours, 1.5 * taps["final_norm"], kind, suffix)
    assert verdict(ref, ours)["tap"] == "final_norm"

    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, kind)).float().numpy()
    finite = every[np.isfinite(every), None].repeat(2, 1)
    save_fp8(save(ours, {}), finite, kind, suffix)
    assert verdict(save(tmp_path / "exact", {"final_norm": finite}), ours)["taps"][0]["max"] == 0
