"""An ONNX graph's weights: plain ones, and those of ONNX Runtime's MatMulNBits and GatherBlockQuantized."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, external_data_helper, helper, numpy_helper
from torch import Tensor

from ...arithmetic import Kernel
from ...errors import InputError, blame
from ...grids import Grid
from ..entry import FLOATS, Entry, Files, Type
from . import ADVICE

_FLOATS = {
    TensorProto.DOUBLE: "F64",
    TensorProto.FLOAT: "F32",
    TensorProto.FLOAT16: "F16",
    TensorProto.BFLOAT16: "BF16",
}
_INT8_KERNEL = 4  # the `accuracy_level` at which MatMulNBits rounds its input
_NO_WEIGHT = re.compile(r"(cos|sin)_cache|/constants/")


def read(paths: list[Path]) -> Files:
    entries = []
    for path in paths:
        with blame(f"{path}: can't be read", ADVICE):
            entries += _Graph(path).entries()
    return Files(entries)


class _Graph:
    def __init__(self, path: Path) -> None:
        self._path, self._graph = path, onnx.load(path, load_external_data=False).graph
        self._stored = {tensor.name: tensor for tensor in self._graph.initializer}

    def entries(self) -> list[Entry]:
        entries, parts = {}, set()
        for node in self._graph.node:
            settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            if node.op_type == "MatMulNBits" and node.input[1] in self._stored:
                entries[node.input[1]] = self._matrix(node, settings)
                parts.update(node.input[1:5])
            elif node.op_type == "GatherBlockQuantized":
                if node.input[0] in self._stored:  # or else it looks the rows up in the head
                    entries[node.input[0]] = self._table(node, settings)
                parts.update(node.input)
        multiplied = {node.input[1] for node in self._graph.node if node.op_type == "MatMul"}
        for name, tensor in self._stored.items():
            if name not in parts and tensor.data_type in _FLOATS and tensor.dims and not _NO_WEIGHT.search(name):
                entries[name] = self._floats(tensor, is_transposed=name in multiplied and len(tensor.dims) == 2)
        return [entries[name] for name in self._stored if name in entries]

    def _floats(self, tensor: Any, is_transposed: bool) -> Entry:
        def values() -> Tensor:
            floats = self._floats_of(tensor.name)
            return floats.T if is_transposed else floats

        shape = tuple(tensor.dims)[:: -1 if is_transposed else 1]
        return self._entry(tensor.name, shape, FLOATS[_FLOATS[tensor.data_type]], values, None)

    def _matrix(self, node: Any, settings: dict[str, Any]) -> Entry:
        shape, bits, block = (settings["N"], settings["K"]), settings.get("bits", 4), settings["block_size"]
        _, packed, scales, zeros, groups = [*node.input, "", ""][:5]
        is_half = self._stored[scales].data_type != TensorProto.FLOAT
        inputs = Grid(127, block=block) if settings.get("accuracy_level") == _INT8_KERNEL else None
        values = partial(self._dequantise, shape, bits, block, packed, scales, zeros, groups)
        kernel = Kernel(inputs, is_half) if inputs or is_half else None
        return self._entry(packed, shape, _type(bits, block), values, kernel)

    def _table(self, node: Any, settings: dict[str, Any]) -> Entry:
        packed, _, scales, zeros = [*node.input, ""][:4]
        stored, bits, block = self._stored[packed], settings.get("bits", 4), settings.get("block_size", 128)
        shape = stored.dims[0], stored.dims[1] * (8 // bits if stored.data_type == TensorProto.UINT8 else 1)
        values = partial(self._dequantise, shape, bits, block, packed, scales, zeros, "")
        return self._entry(packed, shape, _type(bits, block), values, None)

    def _entry(self, name: str, shape: tuple[int, ...], kind: Type, read: Any, kernel: Kernel | None) -> Entry:
        def values() -> Tensor:
            with blame(f"{self._path}: {name} can't be read"):
                return torch.as_tensor(read()).contiguous()

        # Exporters name a weight after its node, such as mlp.up_proj.MatMul.weight_Q4.
        plain = re.sub(r"\.(MatMul|Add)(?=\.)|_Q[0-9](G[0-9]+)?$", "", name)
        return Entry(plain, shape, kind, values, kernel, is_layout_known=False)

    def _dequantise(
        self, shape: tuple[int, int], bits: int, block: int, packed: str, scales: str, zeros: str, groups: str
    ) -> Tensor:
        rows, width = shape
        steps = self._floats_of(scales).reshape(rows, -1)
        group = self._floats_of(groups).long()[:width] if groups else torch.arange(width) // block
        levels = self._levels(packed, rows, bits)[:, :width]
        if zeros:
            levels -= self._levels(zeros, rows, bits)[:, group]
        elif self._stored[packed].data_type == TensorProto.UINT8:
            levels -= 2 ** (bits - 1)
        return levels * steps[:, group]

    def _levels(self, name: str, rows: int, bits: int) -> Tensor:
        """Bytes hold several values each, the first in the lowest bits. Any other type has one value an element."""
        if self._stored[name].data_type != TensorProto.UINT8:
            return self._floats_of(name).reshape(rows, -1)
        packed, shifts = torch.tensor(self._array(name)), torch.arange(0, 8, bits, dtype=torch.uint8)
        return packed.reshape(rows, -1, 1).bitwise_right_shift(shifts).bitwise_and(2**bits - 1).flatten(1).float()

    def _floats_of(self, name: str) -> Tensor:
        return torch.from_numpy(self._array(name).astype(np.float32))

    def _array(self, name: str) -> np.ndarray:
        """onnx's own loader refuses data behind a link, which is how the hub's cache holds every file."""
        tensor = self._stored[name]
        if not external_data_helper.uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        place = external_data_helper.ExternalDataInfo(tensor)
        file = self._path.parent / place.location
        if Path(place.location).is_absolute() or ".." in Path(place.location).parts or not file.is_file():
            raise InputError(f"{self._path}: its weights are in {place.location!r}, which is not a file beside it")
        data = np.fromfile(file, np.uint8, place.length or -1, offset=place.offset or 0).tobytes()
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data))


def _type(bits: int, block: int) -> Type:
    return Type.of_bits(bits, block, is_calibrated=True)
