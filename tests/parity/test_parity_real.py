"""probe matches reference on real weights."""

import pytest
from support import PHOTO, PORTRAIT, compare, probe
from support.parity import CHUNKS, assert_parity

from fixtures.make.pictures import landscape

pytestmark = pytest.mark.real
# With trained towers the bound is the other taps' 1e-4.
BOUNDS = {"pooled": 1e-4}
ASK = ["--prompt", "Describe it.", "--rows-argmax", "--taps", "layers,layer.*"]


def test_text(tmp_path, smolvlm):
    assert_parity(tmp_path, smolvlm, "--none", "--taps", "all", "--rows-argmax", "--decode", 4, chunks=[0, 7])


def test_spaces_before_digits(tmp_path, smolvlm):
    """transformers' tokenizer class overrules the splitter in this model's tokenizer.json."""
    assert_parity(tmp_path, smolvlm, "--prompt", "a  1\n\n 234", "--taps", "ids")


def test_one_picture_at_every_chunk_size(tmp_path, smolvlm):
    assert_parity(tmp_path, smolvlm, "--image", PHOTO, "--no-slices", *ASK, "--decode", 4, chunks=CHUNKS, **BOUNDS)
    assert compare(tmp_path / "ref", tmp_path / "chunk-64", "--json").json["verdict"] == "match"


def test_a_tiled_picture(tmp_path, smolvlm):
    landscape(200, 900).save(tmp_path / "wide.jpg")  # one row of four tiles, to keep the run short
    assert_parity(tmp_path, smolvlm, "--image", tmp_path / "wide.jpg", *ASK, chunks=[64], **BOUNDS)


def test_the_pixels_of_a_grid_of_tiles(tmp_path, smolvlm):
    assert_parity(tmp_path, smolvlm, "--image", PHOTO, "--image", PORTRAIT, "--taps", "ids,positions,pixels")


def test_two_pictures(tmp_path, smolvlm):
    assert_parity(tmp_path, smolvlm, "--image", PHOTO, "--image", PORTRAIT, "--no-slices", *ASK, chunks=[64], **BOUNDS)


def test_a_text_only_checkpoint(tmp_path, smollm):
    assert_parity(tmp_path, smollm, "--taps", "all", "--rows-argmax", "--decode", 4, chunks=[7])


def test_it_sees_blue(smolvlm):
    question = "What colour is this picture? One word."
    assert "Blue" in probe(smolvlm, "--solid", "0,0,255", "--no-slices", "--prompt", question, "--decode", 3).stdout
