"""A fake CUDA driver that runs on the CPU, to test edgekit's driver calls without a GPU.

It enforces the rules that edgekit could break. Each stream has its own queue, which runs only when that stream is
synchronised, so a read that depends on another stream's pending work sees stale memory. A captured graph replays
fixed addresses, and only capturable functions may be called during a capture. Every driver call is also passed to the
real bindings, which validate its arguments before they look for a GPU. Kernels are the shipped PTX, run by
`tests.fakes.ptx`.
"""

import ctypes
import itertools
import shutil
import threading
from collections import deque
from contextlib import suppress

import numpy as np
from cuda.bindings import driver as real_driver

from tests.fakes.ptx import load_program

_CAPTURABLE_SUFFIXES = ("Async", "EndCapture", "LaunchKernel")
# The latest PTX version that JetPack 6.2 (CUDA 12.6) supports.
_MAX_PTX_VERSION = 8.5
# The null handle and CU_STREAM_LEGACY both identify the default stream.
_DEFAULT_STREAM_HANDLES = 0, 1


class FakeDriver:
    """Replaces `cuda.bindings.driver`. A method `_cuName` implements the driver function `cuName`.

    Loading a kernel requires `runs_ptx` to be True, and a C compiler.
    """

    def __init__(self):
        self.memory, self.graphs, self.calls = {}, [], []
        self._queues = dict.fromkeys(_DEFAULT_STREAM_HANDLES, deque())  # noqa: RUF024
        self._stream_handles = itertools.count(16)
        self._captures = {}
        self._capturing_threads = set()
        self.can_capture = True
        self.name = b"Fake GPU"
        self.runs_ptx = False
        self.is_integrated = False
        self.alter_ptx = lambda ptx: ptx
        self.programs = []
        self.uploaded_bytes = self.downloaded_bytes = 0
        self._unmapped = set()

    def __getattr__(self, function):
        if not function.startswith("cu"):
            return getattr(real_driver, function)

        def call_function(*arguments):
            with suppress(RuntimeError):
                getattr(real_driver, function)(*arguments)
            is_capturing = threading.get_ident() in self._capturing_threads
            assert not is_capturing or function.endswith(_CAPTURABLE_SUFFIXES), function
            self.calls.append(function)
            result = getattr(type(self), f"_{function}", lambda *_: None)(self, *arguments)
            if isinstance(result, real_driver.CUresult):
                return result, None
            return (real_driver.CUresult.CUDA_SUCCESS, *([] if result is None else [result]))

        return call_function

    def enqueue(self, work, stream=0):
        """Append `work` to the capture or queue of `stream`. A destroyed or unknown stream raises KeyError."""
        self._captures.get(int(stream), self._queues[int(stream)]).append(work)

    def is_allocated(self, address, size=1):
        return any(
            start <= address and address + size <= start + len(block) for start, block in self.memory.items()
        )

    def view(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        assert self.is_allocated(address, size)
        return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(shape)

    def to_device(self, array):
        return FakeDeviceArray(self, array)

    def _cuDeviceGet(self, index):
        return real_driver.CUdevice(index)

    def _cuDevicePrimaryCtxRetain(self, device):
        return real_driver.CUcontext(1)

    def _cuCtxGetCurrent(self):
        return real_driver.CUcontext(1)

    def _cuDeviceGetAttribute(self, attribute, device):
        return (
            self.is_integrated
            if attribute == real_driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED
            else 8
        )

    def _cuDeviceGetName(self, length, device):
        return self.name.ljust(length, b"\0")

    def _cuStreamCreate(self, flags):
        # A blocking stream would synchronise with the default stream, which is not modelled.
        assert flags == real_driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        handle = next(self._stream_handles)
        self._queues[handle] = deque()
        return real_driver.CUstream(handle)

    def _cuStreamDestroy(self, stream):
        del self._queues[int(stream)]

    def _cuMemHostAlloc(self, size, flags):
        assert size > 0
        padded_block = np.full(size + 256, 0xFF, np.uint8)
        block = padded_block[-padded_block.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block
        if flags is not None:
            self._unmapped.add(block.ctypes.data)
        return block.ctypes.data

    def _cuMemHostGetDevicePointer(self, pointer, flags):
        self._unmapped.remove(pointer)
        return real_driver.CUdeviceptr(pointer)

    def _cuMemAlloc(self, size):
        return real_driver.CUdeviceptr(self._cuMemHostAlloc(size, None))

    def _cuMemFree(self, pointer):
        self._unmapped.discard(int(pointer))
        del self.memory[int(pointer)]

    _cuMemFreeHost = _cuMemFree

    def _cuPointerGetAttribute(self, attribute, pointer):
        values_by_attribute = {
            "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": 0,
            "CU_POINTER_ATTRIBUTE_DEVICE_POINTER": pointer,
        }
        return (
            values_by_attribute[attribute.name]
            if self.is_allocated(pointer)
            else real_driver.CUresult.CUDA_ERROR_INVALID_VALUE
        )

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.enqueue(lambda: np.copyto(self.view(target, size, "u1"), self.view(source, size, "u1")), stream)

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        def copy_to_device():
            self.uploaded_bytes += size
            np.copyto(self.view(target, size, "u1"), self.view(source, size, "u1"))

        self.enqueue(copy_to_device, stream)

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        def copy_to_host():
            self.downloaded_bytes += size
            ctypes.memmove(target, self.view(source, size, "u1").ctypes.data, size)

        self.enqueue(copy_to_host, stream)

    def _cuMemsetD8Async(self, target, value, size, stream):
        self.enqueue(lambda: self.view(target, size, "u1").fill(value), stream)

    def _cuStreamSynchronize(self, stream):
        queue = self._queues[int(stream)]
        while queue:
            if queue.popleft()() is False:
                queue.clear()
                return real_driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS

    def _cuModuleLoadData(self, image):
        if not (self.runs_ptx and shutil.which("cc")):
            return real_driver.CUresult.CUDA_ERROR_JIT_COMPILER_NOT_FOUND
        ptx = self.alter_ptx(image[: image.index(0)].decode())
        if float(ptx.split(".version")[1].split()[0]) > _MAX_PTX_VERSION:
            return real_driver.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        self.programs.append(load_program(ptx))
        return real_driver.CUmodule(len(self.programs))

    def _cuModuleGetFunction(self, module, name):
        assert name.decode() == self.programs[int(module) - 1].entry
        return real_driver.CUfunction(int(module))

    def _cuLaunchKernel(self, function, *arguments):
        grid, block = arguments[:3], arguments[3:6]
        shared_bytes, stream, pointers, extra = arguments[6:]
        assert min(*grid, *block) >= 1 and max(grid[1:]) <= 65535 and np.prod(block) <= 1024
        assert not (shared_bytes or extra)
        program = self.programs[int(function) - 1]
        parameters = program.read_parameters(pointers)

        def run_kernel():
            allocations = [
                (start, start + len(array))
                for start, array in self.memory.items()
                if start not in self._unmapped
            ]
            return program.run(grid, block, parameters, allocations)

        self.enqueue(run_kernel, stream)

    def _cuStreamBeginCapture(self, stream, mode):
        self._captures[int(stream)] = []
        self._capturing_threads.add(threading.get_ident())

    def _cuStreamEndCapture(self, stream):
        self.graphs.append(self._captures.pop(int(stream)))
        self._capturing_threads.remove(threading.get_ident())
        return (
            real_driver.CUgraph(len(self.graphs))
            if self.can_capture
            else real_driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        )

    def _cuGraphInstantiate(self, graph, flags):
        return real_driver.CUgraphExec(int(graph))

    def _cuGraphLaunch(self, executable, stream):
        self._queues[int(stream)].extend(self.graphs[int(executable) - 1])


class FakeDeviceArray:
    """Another library's device array. `host` is its memory, which a test may replace with a strided view."""

    def __init__(self, driver, array):
        address = int(driver._cuMemAlloc(max(array.nbytes, 1)))
        self.host = driver.view(address, array.shape, array.dtype)
        self.host[...] = array
        self.shape = array.shape
        self._driver = driver

    def copy_to_host(self):
        assert self._driver._cuStreamSynchronize(0) is None
        return self.host.copy()

    @property
    def __cuda_array_interface__(self):
        return {**self.host.__array_interface__, "version": 2}


class FakeNumbaCuda:
    """The part of `numba.cuda` that the deformable operators use: device arrays."""

    def __init__(self, driver):
        self.to_device = driver.to_device
        self._driver = driver

    def current_context(self):
        pass

    def device_array(self, shape, dtype):
        return self.to_device(np.full(shape, 0xFF, dtype))

    def from_cuda_array_interface(self, interface, owner):
        array = self.to_device(np.empty(0))
        array.host = self._driver.view(interface["data"][0], interface["shape"], interface["typestr"])
        array.owner = owner
        return array
