"""Finds a tensor that would stay on the CPU when its module runs on an accelerator, without an accelerator."""

from typing import Any


class DeviceError(RuntimeError):
    """A tensor on the CPU met one on the device."""

    def __init__(self, message: str, module: str, buffer: str | None) -> None:
        super().__init__(message)
        #: The path of the module that holds the tensor, or else of the one that was running; "" is the root.
        self.module = module
        #: The buffer or attribute that it came from. None if the forward made it.
        self.buffer = buffer


def check_devices(module: Any, *inputs: Any, move_buffers: bool = False, **keywords: Any) -> None:
    """Runs a copy of `module` on the meta device, and raises DeviceError where a tensor stayed behind on the CPU.

    The inputs and what a checkpoint holds are moved, as in an engine that loads weights straight to the device.
    `move_buffers` moves the other registered buffers too, as `module.to(device)` does.
    Other keywords go to the forward.
    """
    from ._meta_run import run_on_meta

    run_on_meta(module, inputs, keywords, move_buffers)
