"""Finds a model's text layers by running a few tokens through it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn


def layers_that_run(module: nn.Module, forward: Callable[[], Any]) -> list[nn.Module]:
    """The text layers in the order that `forward` calls them, with any repeats.

    They are the members of the heaviest list of modules that runs, and of any other list of the same classes.
    """
    lists = _outermost_lists(module)
    called: list[nn.Module] = []
    with ExitStack() as stack:
        for member in {member for members in lists for member in members}:
            stack.enter_context(member.register_forward_pre_hook(lambda layer, _: called.append(layer)))
        forward()
    running = [members for members in lists if any(member in called for member in members)]
    heaviest: Any = max(running, key=lambda members: sum(weight.numel() for weight in members.parameters()), default=[])
    classes = {type(member) for member in heaviest}
    passes = [layer for layer in called if type(layer) in classes]
    # A layer that only pictures reach, such as a cross-attention, must keep its number.
    is_plain = passes == [layer for layer in heaviest if layer in called]
    return list(heaviest) if is_plain else passes


def _outermost_lists(module: nn.Module) -> list[nn.ModuleList]:
    """Lists of plain linear layers or tables are not among them."""
    if isinstance(module, nn.ModuleList):
        return [module] if any(next(member.children(), None) for member in module if member is not None) else []
    return [members for child in module.children() for members in _outermost_lists(child)]
