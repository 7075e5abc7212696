"""The fixtures, and inputs made from them."""

import fcntl
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "target" / "release"
MODELS = ROOT / "fixtures" / "models"
DEFAULT_PICTURE = ROOT / "fixtures" / "default" / "picture.png"
PHOTO = ROOT / "fixtures" / "pictures" / "photo.jpg"
PORTRAIT = ROOT / "fixtures" / "pictures" / "portrait.png"

FAMILIES = sorted(folder.name for folder in MODELS.iterdir())
VISION_FAMILIES = [name for name in FAMILIES if "vision_config" in (MODELS / name / "config.json").read_text()]
VIDEO_FAMILIES = [name for name in VISION_FAMILIES if name not in ("idefics3", "minicpmv2_5")]


def download(model):
    """Fetches a model into the standard cache and gives its id. Only a refused download may skip a test."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"NOT TESTED: the download of {model} was refused: {error}")
    return model


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def edited_checkpoint(family, folder, *, config=None, tensors=None):
    """A copy of a fixture. `config` and `tensors` are functions that change the dict that they are given."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(MODELS / family, folder)
    if config:
        config(settings := json.loads((folder / "config.json").read_text()))
        write_json(folder / "config.json", settings)
    if tensors:
        tensors(weights := {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()})
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_frames(folder, count, height=120, width=200):
    """A folder of frames that all differ, with names that sort wrongly as plain text."""
    from fixtures.make.pictures import blobs

    folder.mkdir()
    for index in range(count):
        blobs(height, width, seed=index).save(folder / f"frame{index + 8}.png")
    return folder


@contextmanager
def installing(name):
    """Gives a folder under scratch/, which no other test process may fill meanwhile."""
    (folder := ROOT / "scratch" / name).parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder
