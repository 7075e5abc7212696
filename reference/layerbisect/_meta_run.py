"""Runs a module on the meta device under an accelerator's rules, which few of meta's own kernels enforce."""

import copy
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ._devices import DeviceError

_COPIES = ("copy_", "_to_copy")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # these take their indices from the CPU too
_OUR_FRAMES = (f"{Path(torch.__file__).parent}/", __file__)


def run_on_meta(module: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], move_buffers: bool) -> None:
    tensors = [*module.state_dict(keep_vars=True).values(), *(module.buffers() if move_buffers else ())]
    rules = _Rules()
    # With these in its memo, deepcopy swaps the weights without copying them, and the caller's module is left alone.
    rules.watch(copy.deepcopy(module, {id(each): rules.move(each) for each in tensors if isinstance(each, Tensor)}))
    inputs, keywords = tree_map_only(Tensor, rules.move, (inputs, keywords))
    with torch.no_grad(), rules:
        rules.root(*inputs, **keywords)


class _Rules(TorchDispatchMode):
    """Sees every operation.

    Meta tensors have no values, yet code reads grid sizes and masks. So whatever doesn't stem from a float weight or
    input is computed on the CPU as well.
    """

    def __init__(self) -> None:
        super().__init__()
        self.root = nn.Module()
        self.running: list[str] = []
        self.values = WeakIdKeyDictionary()  # of a meta tensor, where they are known
        self.made_from = WeakIdKeyDictionary()  # of a CPU tensor's storage, which its views share

    def move(self, tensor: Tensor) -> Tensor:
        moved = torch.empty_like(tensor, device="meta")
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(moved, requires_grad=False)
        if not (tensor.is_floating_point() or tensor.is_meta):
            self.values[moved] = tensor.to("cpu", copy=True)
        return moved

    def watch(self, root: nn.Module) -> None:
        self.root = root
        for path, module in root.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: self.running.append(path))
            module.register_forward_hook(self._leave)

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        tensors = _tensors((args, kwargs))
        on_meta = [each for each in tensors if each.is_meta]
        if not on_meta and str(kwargs.get("device")) != "meta":
            result = operation(*args, **kwargs)
            for made in _tensors(result):
                sources = [each.untyped_storage() for each in tensors if not _is_alias(each, made)]
                self.made_from.setdefault(made.untyped_storage(), []).extend(sources)
            return result
        self._refuse_strays(name, args, tensors if on_meta else [])
        if all(each in self.values for each in on_meta):
            return self._with_values(operation, args, kwargs)
        return self._without_values(operation, args, kwargs)

    def _with_values(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        known_args, known_kwargs = tree_map_only(Tensor, lambda each: self.values.get(each, each), (args, kwargs))
        known = operation(*known_args, **known_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if _gives_to_host(operation, args, kwargs):
            return known
        try:
            result = operation(*args, **kwargs)
        except RuntimeError:  # its shape depends on the values
            result = tree_map_only(Tensor, lambda each: torch.empty_like(each, device="meta"), known)
        for on_meta, on_cpu in zip(_tensors(result), _tensors(known), strict=True):
            self.values[on_meta] = on_cpu
        return result

    def _without_values(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        if name == "_to_copy" and _gives_to_host(operation, args, kwargs):
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if name in _INDEXING:  # the shape depends on a mask's values
            args = (args[0], tree_map_only(Tensor, lambda index: self.values.get(index, index), args[1]), *args[2:])
        if operation._schema.is_mutable and isinstance(args[0], Tensor):
            self._forget(args[0])
        if name in ("_local_scalar_dense", "nonzero", "equal"):
            raise NotImplementedError(f"{_caller()} reads values that stem from float weights or inputs; meta has none")
        return operation(*args, **kwargs)

    def _forget(self, overwritten: Tensor) -> None:
        for tensor in [each for each in self.values if _is_alias(each, overwritten)]:
            del self.values[tensor]

    def _refuse_strays(self, operation: str, args: Any, tensors: list[Tensor]) -> None:
        if operation in _COPIES:
            return
        if operation in _INDEXING and args[0].is_meta:
            tensors = _tensors(args[2:])
        # A tensor without axes goes along as a plain number.
        if strays := [each for each in tensors if not each.is_meta and each.ndim > 0]:
            raise self._error(strays[0], operation)

    def _error(self, stray: Tensor, operation: str) -> DeviceError:
        held = {id(tensor.untyped_storage()): (path, name) for path, name, tensor in _held_tensors(self.root)}
        source = next((held[id(each)] for each in self._ancestry(stray.untyped_storage()) if id(each) in held), None)
        path, buffer = source or (self.running[-1], None)
        owner = self.root.get_submodule(path)
        what = f"`{buffer}` stayed" if buffer else f"a tensor of shape {list(stray.shape)} was made"
        advice = "Move it to the input's device where it is used" if buffer else "Make it with device=input.device"
        if buffer in dict(owner.named_buffers(recurse=False)):
            advice += "; if your engine calls module.to(device), which moves this buffer, pass move_buffers=True"
        module = f"{path} ({type(owner).__name__})" if path else type(owner).__name__
        message = f"{module}: {what} on the CPU, and meets the device's tensors in `{operation}` at {_caller()}."
        return DeviceError(f"{message} {advice}.", path, buffer)

    def _ancestry(self, storage: Any) -> list[Any]:
        """The storage, then those that it was made from, nearest first."""
        found, seen = [storage], {id(storage)}
        for each in found:
            parents = [parent for parent in self.made_from.get(each, []) if id(parent) not in seen]
            seen.update(map(id, parents))
            found.extend(parents)
        return found


def _gives_to_host(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = operation.overloadpacket.__name__
    return str(kwargs.get("device")) == "cpu" or (name == "copy_" and not args[0].is_meta)


def _is_alias(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _held_tensors(root: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """Each tensor in a buffer or an attribute, inside lists and dicts too, with its module's path and its name."""
    for path, module in root.named_modules():
        attributes = {name: value for name, value in vars(module).items() if name not in ("_buffers", "_parameters")}
        for name, value in (dict(module.named_buffers(recurse=False)) | attributes).items():
            yield from ((path, name, tensor) for tensor in _tensors(value))


def _caller() -> str:
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_OUR_FRAMES))
    return f"{frame.filename}:{frame.lineno}"
