"""The Python writer and `reference --inputs-from` against dump/taps.json."""

import numpy as np
import pytest
from layerbisect import Writer
from layerbisect.reference.given_files import read_taps
from support import names
from support.tap_table import TABLE, assert_holds, every_file, no_taps


def test_the_writer_takes_every_name_and_replaces_every_file(tmp_path):
    with Writer(tmp_path) as dump:
        for name, values in every_file().items():
            dump.append(name, values)
        for name in [*no_taps(), "layer.{N}.out", "layer.01.router"]:
            with pytest.raises(ValueError, match="is not the name of a tap"):
                dump.append(name, [1.0])
    assert_holds(tmp_path, every_file())
    Writer(tmp_path).close()
    assert list(names(tmp_path)) == ["manifest.json"]


@pytest.mark.parametrize("entry", TABLE["taps"], ids=lambda entry: entry["name"])
def test_inputs_from_reads_each_alias_of_an_input_and_nothing_else(tmp_path, entry):
    expected = [entry["name"].format(N=2)] if "inputs" in entry["sets"] else []
    for name in [entry["name"], *entry["aliases"]]:
        for spelling in (name.format(N=2), "Model." + name.format(N="02").upper()):
            folder = tmp_path / spelling
            folder.mkdir()
            np.save(folder / f"{spelling}.npy", np.arange(3))
            assert list(read_taps(folder)) == expected, spelling
