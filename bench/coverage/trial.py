"""One architecture: shrinks it, plants a bug in one layer of a bf16 port, and asks `--explain` where the bug is."""

import contextlib
import io
import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import layerbisect
import torch
import transformers
from layerbisect._layers import text_layers
from layerbisect.reference.cli import main as reference
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fixtures.make.pictures import blobs
from fixtures.shrink import Architecture, shrink

PROMPT = "Describe the picture in a few words, and then say what the weather is like."
_VISIBLE = 0.05  # a bug must move the layer's output by this share of its norm
_SECONDS = 600

# `unrunnable` means that transformers itself can't make or run the tiny checkpoint.
Result = Literal["named", "placed", "failed", "unrunnable"]


@dataclass(frozen=True)
class Outcome:
    model_type: str
    takes_pictures: bool
    result: Result
    reason: str = ""


def attempt(architecture: Architecture, folder: Path, programs: Path) -> Outcome:
    def outcome(result: Result, reason: object = "") -> Outcome:
        text = " ".join(str(reason).replace(str(folder / "model"), "MODEL").replace(f"{folder}/", "").split())
        return Outcome(architecture.model_type, architecture.takes_pictures, result, text)

    try:
        port = Port(architecture, folder)
    except Exception as error:  # whatever the model's code raises
        return outcome("unrunnable", f"{type(error).__name__}: {error}")
    try:
        port.make_reference()
        tap = f"layer.{port.plant_bug()}.out"
        report = explain(programs, port.reference, port.dump(folder / "ours"))
    except Exception as error:
        return outcome("failed", error)
    steps = report["steps"]
    if steps["not_reproduced"]:
        return outcome("failed", f"the replay doesn't reproduce {', '.join(steps['not_reproduced'])}")
    if steps["wrong"] != [tap] or f"layer.{report['layer']}.out" != tap:
        wrong = ", ".join(steps["wrong"]) or "none"
        return outcome(
            "failed", f"the bug is in {tap}, the verdict at {report['tap']}, and the wrong steps are {wrong}"
        )
    return outcome("named" if report["cause"] else "placed")


def explain(programs: Path, reference: Path, ours: Path) -> Any:
    command = [str(programs / "probe"), "--explain", str(reference), str(ours), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    if done.returncode not in (0, 1, 3):
        raise RuntimeError(done.stderr.strip().rpartition("error: ")[2])
    return json.loads(done.stdout)


class Port:
    """The tiny model in torch's own bf16 kernels."""

    def __init__(self, architecture: Architecture, folder: Path) -> None:
        self.checkpoint, self.reference = shrink(architecture, folder / "model"), folder / "ref"
        self.picture = folder / "picture.png" if architecture.takes_pictures else None
        loader = transformers.AutoProcessor if self.picture else transformers.AutoTokenizer
        self.processor: Any = loader.from_pretrained(self.checkpoint)
        self.inputs = self._inputs()
        self.model = architecture.auto_model.from_pretrained(self.checkpoint, dtype=torch.bfloat16)
        if not self.run().logits.isfinite().all():
            raise ValueError("its logits are not finite")

    @torch.no_grad()
    def run(self) -> Any:
        return self.model(**self.inputs)

    def make_reference(self, *flags: str) -> None:
        given = ["--image", str(self.picture)] if self.picture else ["--none"]
        given += [] if self.processor.chat_template else ["--raw"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            code = reference([str(self.checkpoint), *given, "--prompt", PROMPT, *flags, "--dump", str(self.reference)])
        if code != 0:
            raise RuntimeError(f"reference: {errors.getvalue().strip().rpartition('error: ')[2]}")

    def dump(self, folder: Path) -> Path:
        with layerbisect.capture(self.model, folder, precision="bf16"):
            self.run()
        return folder

    def plant_bug(self) -> int:
        """Exchanges the halves of the last matrix that matters in a middle layer, and gives that layer's number."""
        layers = text_layers(self.model)
        layer = layers[number := (len(layers) - 1) // 2]
        with _MatricesInUse(layer) as watch:
            healthy = self._output_of(layer)
        for matrix in reversed(watch.used):
            kept, matrix.data = matrix.data, matrix.data.roll(matrix.shape[-2] // 2, -2)
            if (self._output_of(layer) - healthy).norm() > _VISIBLE * healthy.norm():
                return number
            matrix.data = kept
        raise RuntimeError(f"no matrix of layer {number} changes its output")

    def _output_of(self, layer: Any) -> Tensor:
        outputs: list[Tensor] = []
        with layer.register_forward_hook(lambda _, __, output: outputs.append(tree_leaves(output)[0].float())):
            self.run()
        return outputs[0]

    def _inputs(self) -> dict[str, Any]:
        picture = blobs(90, 120, seed=0)
        content: Any = PROMPT
        if self.picture:
            picture.save(self.picture)
            content = [{"type": "image", "path": str(self.picture)}, {"type": "text", "text": PROMPT}]
        if self.processor.chat_template:
            chat = [{"role": "user", "content": content}]
            settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = self.processor.apply_chat_template(chat, **settings)
        else:
            inputs = self.processor(images=[picture], text=[PROMPT], add_special_tokens=False, return_tensors="pt")
        return dict(inputs.to(torch.bfloat16) if isinstance(inputs, transformers.BatchFeature) else inputs)


class _MatricesInUse(TorchFunctionMode):
    """Lists a layer's matrices in the order in which the forward first uses them."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._matrices = {weight for weight in layer.parameters() if weight.ndim > 1}
        self.used: dict[Tensor, None] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.used |= {each: None for each in args if isinstance(each, Tensor) and each in self._matrices}
        return result
