"""Gets layerbisect dumps out of engines that run in Python. Importing this package needs only NumPy."""

from . import genai, openvino, sglang, vllm
from ._capture import Capture, capture
from ._devices import DeviceError, check_devices
from ._folder import DumpError
from ._onnx import OnnxSession
from ._version import __version__
from ._writer import Writer

__all__ = [
    "Capture",
    "DeviceError",
    "DumpError",
    "OnnxSession",
    "Writer",
    "__version__",
    "capture",
    "check_devices",
    "genai",
    "openvino",
    "sglang",
    "vllm",
]
