"""Wrappers for the CUDA driver calls that running an engine requires."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgekit.arrays import Array
from edgekit.errors import EdgekitError

# The alignment, in bytes, that TensorRT requires of a tensor's address.
_ALIGNMENT = 256


def align_size(size: int) -> int:
    """Round `size`, in bytes, up to a multiple of the tensor alignment."""
    return (size + _ALIGNMENT - 1) & -_ALIGNMENT


@dataclass(frozen=True)
class Buffer:
    """A pinned host byte array `host` at `host_address`, and a range of equal size at the device address `device`."""

    host: Array
    host_address: int
    device: int

    def slice_from(self, offset: int) -> "Buffer":
        """Return a view that starts `offset` bytes into this buffer."""
        return Buffer(self.host[offset:], self.host_address + offset, self.device + offset)


class Gpu:
    """The first visible GPU, through the primary context, which TensorRT and torch also use."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise EdgekitError(
                "The package cuda-bindings is not installed.", "Install it: pip install cuda-bindings"
            ) from error
        self.driver = driver
        self._success = driver.CUresult.CUDA_SUCCESS
        try:
            self.call("cuInit", 0)
            self._device = self.call("cuDeviceGet", 0)
        except (RuntimeError, OSError, EdgekitError) as error:
            raise EdgekitError(
                "No NVIDIA GPU with a working driver was found.",
                "Run this on the device, or use the CPU: --backend onnxruntime",
            ) from error
        self._context = self.call("cuDevicePrimaryCtxRetain", self._device)
        self.activate()
        major = self._get_attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self._get_attribute("COMPUTE_CAPABILITY_MINOR")
        sm_count = self._get_attribute("MULTIPROCESSOR_COUNT")
        # True on a Jetson, where the GPU and the CPU share physical memory.
        self.is_integrated = bool(self._get_attribute("INTEGRATED"))
        name = self.call("cuDeviceGetName", 128, self._device).split(b"\0")[0].decode()
        # All Orin modules report the same name, and a power mode can disable SMs, so include the SM count.
        self.description = f"{name}, sm_{major}{minor}, {sm_count} SMs"
        self.capability = f"{major}{minor}"

    def call(self, function: str, *arguments: Any) -> Any:
        """Call the driver function named `function` with `arguments`, and return its first result, if any.

        Raise `EdgekitError` if the status is not `CUDA_SUCCESS`.
        """
        status, *results = getattr(self.driver, function)(*arguments)
        if status != self._success:
            raise EdgekitError(
                f"CUDA reported {status.name} in {function}.",
                "If the GPU is out of memory, close other programs that use it; otherwise check its driver.",
            )
        return results[0] if results else None

    def activate(self) -> None:
        """Make the primary context current on the calling thread. Each thread has its own current context."""
        self.call("cuCtxSetCurrent", self._context)

    def get_device_address(self, address: int) -> int | None:
        """Return the device pointer for `address`, or None if this GPU cannot read that memory.

        A kernel that read such memory would invalidate the CUDA context.
        """
        attributes = self.driver.CUpointer_attribute
        try:
            if (
                self.call("cuPointerGetAttribute", attributes.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
                != 0
            ):
                return None
            return int(
                self.call("cuPointerGetAttribute", attributes.CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address)
            )
        except EdgekitError:
            return None

    def _get_attribute(self, name: str) -> int:
        attribute = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self._device))


class CudaStream:
    """A non-blocking CUDA stream on `gpu`. It owns its allocations and CUDA graphs, and `close` frees them."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._call = gpu.call
        gpu.activate()
        self._stream = self._call("cuStreamCreate", gpu.driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._cleanup_calls: list[tuple[str, Any]] = [("cuStreamDestroy", self._stream)]
        self.handle = int(self._stream)
        self.driver_handle = self._stream

    def allocate_device_memory(self, size: int) -> int:
        """Allocate `size` bytes on the device, and return their address."""
        pointer = self._call("cuMemAlloc", max(size, 1))
        self._cleanup_calls.append(("cuMemFree", pointer))
        return int(pointer)

    def allocate_buffer(self, size: int) -> Buffer:
        """Allocate `size` bytes of pinned host memory, and as many on the device."""
        host = self._allocate_pinned(size)
        return Buffer(host, host.ctypes.data, self.allocate_device_memory(size))

    def allocate_mapped_buffer(self, size: int) -> Buffer:
        """Allocate `size` bytes of pinned host memory, which the GPU reads in place at `Buffer.device`."""
        host = self._allocate_pinned(size)
        device_address = int(self._call("cuMemHostGetDevicePointer", host.ctypes.data, 0))
        return Buffer(host, host.ctypes.data, device_address)

    def upload(self, buffer: Buffer, size: int, offset: int = 0) -> None:
        """Enqueue a host-to-device copy of `size` bytes of `buffer`, starting at byte `offset`."""
        if size:
            self._call(
                "cuMemcpyHtoDAsync", buffer.device + offset, buffer.host_address + offset, size, self._stream
            )

    def download(self, buffer: Buffer, size: int) -> None:
        """Enqueue a device-to-host copy of the first `size` bytes of `buffer`."""
        if size:
            self._call("cuMemcpyDtoHAsync", buffer.host_address, buffer.device, size, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        """Enqueue a copy of `size` bytes from the device address `source` to the device address `target`."""
        if size:
            self._call("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def synchronise(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        """Capture the work of `enqueue` as a CUDA graph. Return a function that launches it, or None on failure."""
        mode = self._gpu.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            try:
                enqueue()
            finally:
                graph = self._call("cuStreamEndCapture", self._stream)
                self._cleanup_calls.append(("cuGraphDestroy", graph))
            executable = self._call("cuGraphInstantiate", graph, 0)
        except EdgekitError:
            return None
        self._cleanup_calls.append(("cuGraphExecDestroy", executable))
        return lambda: self._call("cuGraphLaunch", executable, self._stream)

    def _allocate_pinned(self, size: int) -> Array:
        pointer = self._call("cuMemHostAlloc", max(size, 1), self._gpu.driver.CU_MEMHOSTALLOC_DEVICEMAP)
        self._cleanup_calls.append(("cuMemFreeHost", pointer))
        return np.ctypeslib.as_array((ctypes.c_uint8 * max(size, 1)).from_address(int(pointer)))

    def close(self) -> None:
        self._gpu.activate()
        while self._cleanup_calls:
            self._call(*self._cleanup_calls.pop())
