"""What test_real_engines.py asks an engine's script to run. The script's working folder has a folder for each case."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

STEPS, CHUNK = 3, 16
PROMPT = "What is in it, and why?"


@dataclass(frozen=True)
class Case:
    folder: Path
    checkpoint: str
    picture: str | None
    settings: dict

    @property
    def ours(self):
        return self.folder / "ours"

    @property
    def ids(self):
        return np.fromfile(self.folder / "ref" / "ids.i32", "<i4")

    def inputs(self, processor, tensors="pt"):
        return processor(text=[self.text(processor)], images=[self.image()], return_tensors=tensors)

    def text(self, processor):
        content = [{"type": "image"}, {"type": "text", "text": PROMPT}]
        return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def image(self):
        from PIL import Image

        return Image.open(self.picture).convert("RGB")


def cases():
    return [Case(file.parent, **json.loads(file.read_text())) for file in sorted(Path.cwd().glob("*/case.json"))]
