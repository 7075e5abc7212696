"""Where in a model each float tap is, and how the tensor there becomes rows and back."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

from torch import Tensor

from .._layers import blocks, side_by_side

Visit = Callable[[Tensor], Tensor | None]  # is shown a tensor, and may give another to take its place


@dataclass(frozen=True)
class Site:
    module: Any
    is_input: bool = False
    is_text: bool = True
    # Where a forward runs a layer more than once, each pass has its own number, and so its own site.
    call: int = 0
    calls: int = 1

    def rows(self, tensor: Tensor) -> Tensor:
        """Rows x width. Several residual streams lie side by side in a row, wherever the model keeps them."""
        return (side_by_side(tensor) if self.is_text else tensor).flatten(0, -2)

    def shaped(self, rows: Tensor, like: Tensor) -> Tensor:
        """The inverse of `rows`: gives them the layout, type and device of the model's own tensor."""
        if self.is_text and like.ndim == 4 and len(like) > 1:
            rows = rows.unflatten(1, (len(like), -1)).transpose(0, 1)
        return rows.reshape(like.shape).to(like)

    def hook(self, visit: Visit) -> AbstractContextManager[Any]:
        """Shows `visit` the tensor at this site, in the model's own layout, until the handle is closed."""
        turns = cycle(range(self.calls))

        def before(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if next(turns) != self.call:
                return None
            name = None if args else _first_float(kwargs)
            other = visit(args[0] if name is None else kwargs[name])
            if other is None:
                return None
            return ((other, *args[1:]), kwargs) if name is None else (args, kwargs | {name: other})

        def after(_: Any, __: Any, output: Any) -> Any:
            if next(turns) != self.call:
                return None
            other = visit(output if isinstance(output, Tensor) else output[0])
            return None if other is None else with_first(output, other)

        register = partial(self.module.register_forward_pre_hook, before, with_kwargs=True)
        handle: AbstractContextManager[Any] = register() if self.is_input else self.module.register_forward_hook(after)
        return handle


def find_sites(tower: Sequence[Any], passes: Sequence[Any], decoder: Any, head: Any) -> dict[str, Site]:
    """The sites in the order of the forward. `passes` are the text layers as they run, with any repeats."""
    sites = {"vision.embed": Site(tower[0], is_input=True, is_text=False)} if tower else {}
    sites |= {f"vision.layer.{index}.out": Site(layer, is_text=False) for index, layer in enumerate(tower)}
    calls = Counter(passes)
    sites["embed"] = Site(passes[0], is_input=True, calls=calls[passes[0]])
    for index, layer in enumerate(passes):
        for part, module in (blocks(layer) | {"out": layer}).items():
            sites[f"layer.{index}.{part}"] = Site(module, call=passes[:index].count(layer), calls=calls[layer])
    holds_head = any(part is head for part in decoder.modules())
    sites["final_norm"] = Site(head, is_input=True) if holds_head else Site(decoder)
    return sites


def with_first(output: Any, tensor: Tensor) -> Any:
    """A module's output with another tensor in its first place."""
    if isinstance(output, Tensor):
        return tensor
    if isinstance(output, dict):  # one of transformers' output classes
        output[next(iter(output))] = tensor
        return output
    if hasattr(output, "_replace"):
        return output._replace(**{output._fields[0]: tensor})
    return type(output)((tensor, *output[1:]))


def _first_float(kwargs: dict[str, Any]) -> str:
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor) and value.is_floating_point()]
    return "hidden_states" if "hidden_states" in names else names[0]
