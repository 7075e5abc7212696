"""`--fault`: the model makes a mistake that a derived cause names."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from . import forward
from .errors import blame
from .model import Model
from .options import Options
from .prompt import Prompt


@contextmanager
def making(model: Model, options: Options, prompt: Prompt) -> Iterator[None]:
    """Makes the faults within the block, once each has been shown to run and to change the result."""
    from .edits import Fault, applied  # costs imports that a healthy run has no use for

    faults = list(dict.fromkeys(map(Fault.parse, options.fault)))
    with applied(model, faults):  # a fault that names nothing is refused before any forward
        pass
    with blame(f"{model.family.checkpoint.name}: its forward failed"):
        healthy = _digest(model, prompt, options.decode)
    for fault in faults:
        with blame(f"--fault {fault}: the model can't run with it"), applied(model, [fault]):
            if _digest(model, prompt, options.decode) == healthy:
                raise fault.error("changes nothing in this model on this input")
    with applied(model, faults):
        yield


def _digest(model: Model, prompt: Prompt, steps: int) -> bytes:
    digest = hashlib.sha256()

    def take(tap: str, values: Tensor) -> None:
        if tap.endswith((".out", "embed", "final_norm", "logits")):
            if not values.isfinite().all():
                raise ValueError(f"{tap} is not finite")
            digest.update(values.float().cpu().numpy().tobytes())

    forward.run(model, prompt, steps, take)
    return digest.digest()
