"""Runs the model again at a lower precision, and measures how far each tap moves."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._taps import is_tap, site
from .errors import notice
from .forward import Forward, Rows, blocks_of_rows, joined
from .model import Model
from .prompt import Prompt
from .record import Record

_EXACT = ("ids", "pixels", "positions", "argmax")
_ENOUGH_ROWS = 8  # for a floor of their own


class _Errors:
    """A sink that keeps only each row's relative distance from the f32 run, which is already on disk."""

    def __init__(self, record: Record, prompt_rows: int) -> None:
        self.record = record
        self.by_tap: dict[str, list[np.ndarray]] = defaultdict(list)
        self.of_rerouted: dict[str, list[np.ndarray]] = defaultdict(list)
        self._is_rerouted = np.zeros(prompt_rows, bool)  # whether a prompt row has taken other experts so far
        self._last_output: tuple[str, Tensor] | None = None  # a layer's tap, and its difference from the f32 run

    def take(self, tap: str, values: Tensor) -> None:
        if site(tap) == "logits":
            self._take_best(tap.removesuffix("logits") + "topk", values)
        if not is_tap(tap) or site(tap) in _EXACT or tap not in self.record or len(values) == 0:
            return
        if tap.endswith(".experts"):
            if tap.startswith("layer."):
                wanted = np.sort(self.record.rows(tap, 0, len(values)))
                self._is_rerouted |= (values.sort().values.cpu().numpy() != wanted).any(axis=1)
            return
        exact = torch.from_numpy(self.record.rows(tap, sum(map(len, self.by_tap[tap])), len(values)))
        difference, norms = values.float().cpu() - exact, exact.norm(dim=-1).clamp(min=1e-30)
        self._keep(tap, (difference.norm(dim=-1) / norms).numpy())
        if tap.startswith("layer.") and tap.endswith(".out"):
            layer = int(tap.split(".")[1])
            if self._last_output and self._last_output[0] == f"layer.{layer - 1}.out":
                added = difference - self._last_output[1]
                self.by_tap[f"layer.{layer}.added"].append((added.norm(dim=-1) / norms).numpy())
            self._last_output = tap, difference

    def _take_best(self, name: str, logits: Tensor) -> None:
        """The standard deviation of the errors of each row's best logits, which a softmax leaves as it is."""
        if (tap := f"{name}.logits") in self.record:
            rows = sum(map(len, self.by_tap[tap])), len(logits)
            ids, exact = (torch.from_numpy(self.record.rows(each, *rows)) for each in (f"{name}.ids", tap))
            self._keep(tap, (logits.cpu().gather(-1, ids.long()).float() - exact).std(-1).numpy())

    def _keep(self, tap: str, errors: np.ndarray) -> None:
        if tap.startswith(("layer.", "final_norm", "logits", "topk.")):
            first = sum(map(len, self.by_tap[tap]))
            self.of_rerouted[tap].append(errors[self._is_rerouted[first : first + len(errors)] & np.isfinite(errors)])
        self.by_tap[tap].append(errors)

    def joined(self) -> dict[str, np.ndarray]:
        return {tap: np.concatenate(parts) for tap, parts in self.by_tap.items()}


def measure_floors(model: Model, prompt: Prompt, exact: list[Rows], record: Record, precision: str) -> dict[str, Any]:
    """The floor of each tap in `record`, by the manifest's suffix to the precision.

    Some engines quantise the projector and some don't. That changes all image rows, so both ways are measured.
    """
    measured = _FloorRun(model, prompt, record, precision).measure(exact)
    has_projector = prompt.is_image.any() and prompt.pooled is None
    if has_projector and not model.arithmetic(precision, spares_projector=True).is_like(model.arithmetic(precision)):
        run = _FloorRun(model, prompt, record, precision, spares_projector=True)
        measured["+16-bit-projector"] = run.measure(exact)[""]
    return measured


@dataclass(frozen=True)
class _FloorRun:
    model: Model
    prompt: Prompt
    record: Record
    precision: str
    spares_projector: bool = False

    def measure(self, exact: list[Rows]) -> dict[str, Any]:
        """The run takes the tokens and the experts of the f32 run, `exact`. A mixture of experts then runs the prompt
        again and chooses its own experts, which gives the floor of the rows that rounding sends to other ones.
        """
        errors, rounded = self._run(exact, forced=exact[0].routes)
        by_tap = errors.joined()
        floors = {tap: _row_floor(tap, rows, self.prompt) for tap, rows in by_tap.items() if np.isfinite(rows).all()}
        if len(floors) < len(by_tap) or not all(rows.final_norm.isfinite().all() for rows in rounded):
            first = next((tap for tap in by_tap if tap not in floors), "final_norm")
            notice(f"at {self.precision} the model overflows by {first}, so later taps get no {self.precision} floor")
            return {"": floors}
        measured = {"": floors}
        if exact[0].routes:
            errors, rounded[:1] = self._run(exact[:1], forced=[])
            rerouted = {tap: np.concatenate(parts) for tap, parts in errors.of_rerouted.items()}
            measured["+rerouted"] = {tap: _spread(rows) for tap, rows in rerouted.items() if len(rows) >= _ENOUGH_ROWS}
        for tap, high, low in zip(("argmax", "decode.argmax"), exact, rounded, strict=False):
            if tap in self.record:
                floors[tap] = _argmax_floor(self.model, high, low.argmax)
        return measured

    def _run(self, exact: list[Rows], forced: list[Tensor]) -> tuple[_Errors, list[Rows]]:
        errors = _Errors(self.record, len(self.prompt.ids))
        with self.model.at(self.precision, self.spares_projector), ExitStack() as stack:
            forward = Forward(self.model, self.prompt, errors.take, stack, forced)
            rounded = [forward.prefill(f"{self.precision} floor")]
            for steps in exact[1:]:
                # Not every model can add several rows to its cache at once, and routes are forced call by call.
                calls = [steps.ids] if self.model.family.known else steps.ids.split(1)
                rounded.append(joined([forward.decode(ids.tolist()) for ids in calls]))
        return errors, rounded


def _row_floor(tap: str, errors: np.ndarray, prompt: Prompt) -> dict[str, Any]:
    floor: dict[str, Any] = _spread(errors)
    is_image = prompt.is_image.numpy()
    has_prompt_rows = tap.split(".")[0] in ("embed", "layer", "final_norm", "logits", "topk")
    if has_prompt_rows and is_image.any() and not is_image.all():
        floor |= {"text": _spread(errors[~is_image]), "image": _spread(errors[is_image])}
    return floor


def _spread(errors: np.ndarray) -> dict[str, float]:
    return dict(zip(("median", "p90", "max"), map(_short, np.quantile(errors, [0.5, 0.9, 1.0])), strict=True))


def _argmax_floor(model: Model, exact: Rows, choices: Tensor) -> dict[str, float]:
    """A row's regret is the f32 logit that the rounded run's choice gives up."""
    regret = torch.zeros(len(choices))
    with model.at("f32"):
        for rows in blocks_of_rows(model, (choices != exact.argmax).nonzero().flatten()):
            logits = (model.head(exact.final_norm[rows]) if exact.logits is None else exact.logits[rows]).cpu()
            regret[rows] = logits.amax(-1) - logits.gather(-1, choices[rows, None])[:, 0]
    agreement = (choices == exact.argmax).float().mean()
    return {"agreement": _short(agreement), "max_regret": _short(regret.max()), "mean_regret": _short(regret.mean())}


def _short(value: Any) -> float:
    return float(f"{float(value):.4g}")
