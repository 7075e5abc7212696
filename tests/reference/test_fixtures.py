"""The committed fixtures are what the builder makes, and the published sizes are the real ones."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import DEFAULT_PICTURE, FAMILIES, MODELS

from fixtures.make import checkpoint, pictures


@pytest.mark.parametrize("family", FAMILIES)
def test_the_builder_gives_the_committed_files(tmp_path, family):
    built = checkpoint.build(family, tmp_path)
    committed = sorted((MODELS / family).iterdir())
    assert [file.name for file in committed] == sorted(file.name for file in built.iterdir())
    assert sum(file.stat().st_size for file in committed) < 3_000_000
    for file in committed:
        if file.suffix == ".safetensors":  # exp() may round otherwise on another CPU
            torch.testing.assert_close(load_file(built / file.name), load_file(file))
        else:
            assert (built / file.name).read_text() == file.read_text(), file.name


def test_every_family_is_committed():
    assert sorted(checkpoint.FAMILIES) == FAMILIES


def test_the_builder_gives_the_committed_pictures(tmp_path):
    for folder in ("default", "pictures"):
        (tmp_path / folder).mkdir()
    pictures.write_all(tmp_path)
    built = sorted(file.relative_to(tmp_path) for file in tmp_path.rglob("*.*"))
    assert DEFAULT_PICTURE in [MODELS.parent / name for name in built]
    for name in built:
        np.testing.assert_array_equal(Image.open(tmp_path / name), Image.open(MODELS.parent / name), str(name))


def test_another_seed_changes_every_tensor(tmp_path):
    fresh = load_file(checkpoint.build("minicpmv4_7", tmp_path, seed=1) / "model.safetensors")
    committed = load_file(MODELS / "minicpmv4_7" / "model.safetensors")
    assert [name for name, weight in committed.items() if torch.equal(weight, fresh[name])] == []


@pytest.mark.parametrize(
    ("family", "tensors", "parameters"), [("minicpmv4_7", 780, 1_554_476_272), ("minicpmv2_6", 789, 8_099_175_152)]
)
def test_published_sizes(family, tensors, parameters):
    shapes = checkpoint.FAMILIES[family][0](checkpoint.PUBLISHED_SIZES[family]).shapes()
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (tensors, parameters)
