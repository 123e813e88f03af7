"""The CUDA kernels as PTX, and launching them straight through the driver. Nothing here needs Numba.

After a change to a kernel's source, run `python -m edgekit.plugins.ptx`; a test fails until you do.
"""

import ctypes
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

PTX_DIRECTORY = Path(__file__).parent
ENTRY = "kernel"

DriverCall = Callable[..., Any]
"""Calls a function of CUDA's driver by name, raises if it fails, and returns its result."""
Dimensions = tuple[int, int, int]

# Integers are packed as signed: addresses are far below 2**63, and sizes may be compared with negative numbers.
_PARAMETER_CODES = {"u8": "b", "u32": "i", "u64": "q", "f32": "f"}


def read_ptx(name: str) -> bytes:
    """Return the content of the shipped file `name`.ptx."""
    return (PTX_DIRECTORY / f"{name}.ptx").read_bytes()


class PtxKernel:
    """The PTX file `name`, loaded into the current context through the driver function `call`."""

    def __init__(self, call: DriverCall, name: str) -> None:
        ptx = read_ptx(name)
        self.call = call
        self._module = call("cuModuleLoadData", ptx + b"\0")
        self.function = call("cuModuleGetFunction", self._module, ENTRY.encode())
        declared = re.findall(rf"\.param \.(\w+) {ENTRY}_param_", ptx.decode())
        self.codes = [_PARAMETER_CODES[ptx_type] for ptx_type in declared]

    def close(self) -> None:
        self.call("cuModuleUnload", self._module)


class KernelLauncher:
    """Launches `kernel` with fixed `grid` and `block` dimensions. Use it from one thread at a time."""

    def __init__(self, kernel: PtxKernel, grid: Dimensions, block: Dimensions) -> None:
        self._kernel = kernel
        self._geometry = (*grid, *block)
        # The driver takes a pointer to each parameter, and copies the values before it returns.
        self._layout = struct.Struct("=" + "".join(f"{c}{8 - struct.calcsize(c)}x" for c in kernel.codes))
        self._values = (ctypes.c_uint64 * len(kernel.codes))()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(kernel.codes))(*range(first, first + self._layout.size, 8))

    def __call__(self, stream: Any, *parameters: float) -> None:
        self._layout.pack_into(self._values, 0, *parameters)
        kernel = self._kernel
        pointers = ctypes.addressof(self._pointers)
        kernel.call("cuLaunchKernel", kernel.function, *self._geometry, 0, stream, pointers, 0)
