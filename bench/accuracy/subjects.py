"""The models, and seeded inputs for each with their reference dumps."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from random import Random

from layerbisect.reference.checkpoint import find_checkpoint
from layerbisect.reference.cli import main as reference
from PIL import Image

from bench import SMOLVLM
from fixtures import make as fixtures
from fixtures.make.checkpoint import build
from fixtures.make.pictures import blobs, landscape

from . import taps

DECODE_STEPS = 3
TAPS_WITH_BLOCKS = "layers,layer.*.attn,layer.*.mlp"

_ORIENTATION_TAG = 0x0112
_TURNS = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}


@dataclass(frozen=True)
class Input:
    prompt: str
    pictures: list[Path]
    reference: Path
    is_sliced: bool = True

    def flags(self) -> list[str]:
        pictures = [word for picture in self.pictures for word in ("--image", str(picture))]
        slices = [] if self.is_sliced else ["--no-slices"]
        return ["--prompt", self.prompt, *pictures, *slices, "--decode", str(DECODE_STEPS)]

    def decoded(self) -> list[int]:
        """The tokens that the reference fed at its decode steps."""
        return list(map(int, taps.read(self.reference / "decode.ids.i32")))


@dataclass(frozen=True)
class Subject:
    name: str
    folder: Path  # of the checkpoint
    inputs: list[Input]


def make_subject(name: str, folder: Path, seed: int, precisions: list[str]) -> Subject:
    random = Random(f"{seed} {name}")
    folder.mkdir(parents=True)
    pictures: list[list[Path]]
    if name == "smolvlm":
        checkpoint, words, pictures = find_checkpoint(SMOLVLM, with_code=False).folder, (75, 90), [[], []]
    elif name == "smolvlm-picture":
        checkpoint, words = find_checkpoint(SMOLVLM, with_code=False).folder, (10, 20)
        pictures = _pictures(random, folder)[:1]
    else:
        checkpoint, words = build(name, folder / "checkpoint", seed=seed), (30, 55)
        pictures = _pictures(random, folder)
    inputs = [
        Input(
            random_prompt(random, random.randint(*words)),
            files,
            folder / f"reference-{index}",
            name != "smolvlm-picture",
        )
        for index, files in enumerate(pictures)
    ]
    floors = ",".join(precision for precision in precisions if precision != "f32") or "none"
    for given in inputs:
        dump = ["--taps", TAPS_WITH_BLOCKS, "--floor", floors, "--dump", str(given.reference)]
        with contextlib.redirect_stdout(io.StringIO()):
            if reference([str(checkpoint), *given.flags(), *dump]) != 0:
                raise RuntimeError(f"reference failed on {checkpoint}")
    return Subject(name, checkpoint, inputs)


def random_prompt(random: Random, length: int) -> str:
    """Sentences in a fresh order, so that a trained model sees prose."""
    text = " ".join((Path(fixtures.__file__).parent / "corpus.txt").read_text().split())
    sentences = [f"{sentence.rstrip('.')}." for sentence in text.split(". ") if ":" not in sentence]
    random.shuffle(sentences)
    return " ".join(" ".join(sentences).split()[:length])


def _pictures(random: Random, folder: Path) -> list[list[Path]]:
    """One input has a photo that is stored turned, one a tall picture, and one two small pictures."""
    turned, tall, first, second = (folder / name for name in ("turned.jpg", "tall.png", "first.png", "second.png"))
    orientation = random.choice(list(_TURNS))
    exif = Image.Exif()
    exif[_ORIENTATION_TAG] = orientation
    _picture(random, 240, 420).transpose(_TURNS[orientation]).save(turned, quality=90, exif=exif)
    _picture(random, 400, 220).save(tall)
    _picture(random, 150, 210).save(first)
    _picture(random, 200, 150).save(second)
    return [[turned], [tall], [first, second]]


def _picture(random: Random, least_height: int, least_width: int) -> Image.Image:
    height, width = (round(edge * random.uniform(1, 1.25)) for edge in (least_height, least_width))
    return Image.blend(landscape(height, width), blobs(height, width, random.getrandbits(32)), random.uniform(0.3, 0.6))
