"""The operators on a user's CUDA arrays: Numba's, CuPy's, PyTorch's or any with the array interface.

All work goes to the default stream, so memory may be reused as soon as the launches that use it are queued.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from math import prod
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba import cuda

from edgekit.plugins import cuda_launch as launch
from edgekit.plugins.cublas import find_cublas
from edgekit.plugins.cuda_launch import Launch, TensorArgument, call_driver
from edgekit.plugins.operators import DeformConv, DeformPool, Shape

_DEFAULT_STREAM = 1  # Its handle in `__cuda_array_interface__`.
_MAX_POOL_BYTES = 2**28
_MAX_POOL_BLOCKS = 64
_TIMED_LAUNCHES = 10
# The plain and packed kernels may round a sum differently, by one float16 ULP.
_PACKING_TOLERANCE = 2e-3

Layout = tuple[Shape, np.dtype] | None


class CudaArray(NamedTuple):
    address: int
    shape: Shape
    dtype: np.dtype


class _DeviceBlock(NamedTuple):
    size: int
    context: int
    address: int
    owner: Any


class _PooledMemory:
    """A device allocation. It returns to `free_blocks` on deletion, since allocating is slower than the kernels."""

    free_blocks: ClassVar[list[_DeviceBlock]] = []

    def __init__(self, size: int, context: int) -> None:
        self._block: _DeviceBlock | None = None
        for index, block in enumerate(self.free_blocks):
            if block.size == size and block.context == context:
                del self.free_blocks[index]
                break
        else:
            while self.free_blocks and not self._has_capacity(size):
                del self.free_blocks[0]
            owner = cuda.device_array(max(size, 1), np.uint8)
            block = _DeviceBlock(size, context, owner.__cuda_array_interface__["data"][0], owner)
        self._block = block
        self.address = block.address

    def __del__(self) -> None:
        if self._block is not None and self._has_capacity(self._block.size):
            self.free_blocks.append(self._block)

    def _has_capacity(self, size: int) -> bool:
        total = size + sum([block.size for block in self.free_blocks])
        return len(self.free_blocks) < _MAX_POOL_BLOCKS and total <= _MAX_POOL_BYTES


def wrap_cuda_array(name: str, interface: dict[str, Any]) -> CudaArray:
    """Validate `interface`, the `__cuda_array_interface__` of the argument `name`, and wait for its stream."""
    shape = tuple(interface["shape"])
    dtype = np.dtype(interface["typestr"])
    strides = interface.get("strides")
    if strides and 0 not in shape and not _is_contiguous(shape, strides, dtype.itemsize):
        raise ValueError(f"{name}: expected a C-contiguous array, got strides {strides} for {shape}")
    if interface.get("mask") is not None:
        raise ValueError(f"{name}: expected a plain array, got a masked one")
    if interface.get("stream") not in (None, _DEFAULT_STREAM):
        _get_context()
        call_driver("cuStreamSynchronize", interface["stream"])
    return CudaArray(interface["data"][0], shape, dtype)


def apply_operator(op: DeformConv | DeformPool, shape: Shape, arrays: Sequence[CudaArray | None]) -> Any:
    """Run `op` on `arrays`, in its input order, and return the result as a Numba device array of `shape`."""
    assert arrays[0] is not None
    dtype = arrays[0].dtype
    context = _get_context()
    out = _PooledMemory(prod(shape) * dtype.itemsize, context)
    if 0 not in shape:
        layouts = ((shape, dtype), *[array and (array.shape, array.dtype) for array in arrays])
        addresses = [out.address, *[array.address if array else 0 for array in arrays]]
        _prepare_operator(op, layouts, context).run(addresses)
    interface = {"version": 3, "data": (out.address, False), "shape": shape, "typestr": dtype.str}
    return cuda.from_cuda_array_interface(interface, owner=out)


@lru_cache(maxsize=256)
def _prepare_operator(
    op: DeformConv | DeformPool, layouts: tuple[Layout, ...], context: int
) -> "Launch | _CudaConvolution":
    tensors: list[Any] = [layout and TensorArgument(slot, *layout) for slot, layout in enumerate(layouts)]
    if isinstance(op, DeformPool):
        return launch.pool_bins(op, *tensors)
    return _CudaConvolution(op, context, *tensors)


class _CudaConvolution:
    """A prepared convolution: sampling into columns, followed by a matrix product."""

    # By layer signature: whether the packed kernel is both correct and faster on this GPU.
    use_packed_by_signature: ClassVar[dict[tuple[Any, ...], bool]] = {}

    def __init__(
        self,
        op: DeformConv,
        context: int,
        out: TensorArgument,
        input: TensorArgument,
        weight: TensorArgument,
        offset: TensorArgument,
        bias: TensorArgument | None,
        mask: TensorArgument | None,
    ) -> None:
        self._context = context
        self._columns = columns = TensorArgument(
            6, op.get_columns_shape(input.shape, offset.shape), input.dtype
        )
        self._scratch_bytes = [columns.size * input.dtype.itemsize]
        self._plain_launches = [launch.sample_columns(op, columns, input, offset, mask, out, bias)]
        self._packed_launches: list[Launch] = []
        if launch.can_pack(op, input):
            packed = TensorArgument(7, input.shape, input.dtype)
            self._scratch_bytes.append(packed.size * input.dtype.itemsize)
            self._packed_launches = [
                launch.pack_channels(packed, input),
                launch.sample_columns(op, columns, packed, offset, mask, out, bias, packed=True),
            ]
        self._signature = op, input.shape[1], offset.dtype, columns.size.bit_length(), context

        images = out.shape[0]
        outputs = out.shape[1] // op.group
        pixels = prod(out.shape[2:])
        depth = prod(weight.shape[1:])
        self._matrices = (
            weight.reshape(op.group, outputs, depth),
            columns.reshape(images, op.group, depth, pixels),
            out.reshape(images, op.group, outputs, pixels),
        )
        self._cublas = find_cublas()

    def run(self, addresses: list[int]) -> None:
        scratch = [_PooledMemory(size, self._context) for size in self._scratch_bytes]
        addresses = addresses + [memory.address for memory in scratch]
        use_packed = self._packed_launches and self.use_packed_by_signature.get(self._signature)
        if use_packed is None:
            use_packed = self._evaluate_packing(addresses)
        for step in self._packed_launches if use_packed else self._plain_launches:
            step.run(addresses)
        if self._cublas:
            self._cublas.add_product(*self._matrices, addresses)
        else:
            warnings.warn(
                "cuBLAS was not found, so deform_conv2d multiplies without tensor cores", stacklevel=5
            )
            launch.add_product(*self._matrices).run(addresses)

    def _evaluate_packing(self, addresses: list[int]) -> bool:
        """Run both sampling kernels on this call's input, and return True if the packed one is correct and
        faster.

        The result is cached, unless every sample is zero, which verifies nothing.
        """
        expected, plain_seconds = self._measure_sampling(self._plain_launches, addresses)
        max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if not max_magnitude:
            return False
        try:
            actual, packed_seconds = self._measure_sampling(self._packed_launches, addresses)
            is_correct = np.allclose(
                actual, expected, rtol=0, atol=_PACKING_TOLERANCE * max_magnitude, equal_nan=True
            )
        except RuntimeError:
            is_correct = False
        if not is_correct:
            warnings.warn("deform_conv2d's faster kernel fails on this GPU, so it is not used", stacklevel=6)
        use_packed = self.use_packed_by_signature[self._signature] = (
            is_correct and packed_seconds < plain_seconds
        )
        return use_packed

    def _measure_sampling(self, launches: list[Launch], addresses: list[int]) -> tuple[np.ndarray, float]:
        """Run `launches`, and return the columns as float32 and the duration of `_TIMED_LAUNCHES` runs in
        seconds.
        """
        columns = np.empty(self._columns.size, self._columns.dtype)
        address = addresses[self._columns.slot]
        # Fill the columns with NaN (all bits set), so that the previous kernel's output cannot hide a missing
        # write.
        call_driver("cuMemsetD8Async", address, 0xFF, columns.nbytes, 0)
        seconds = 0.0
        for repeats in (1, _TIMED_LAUNCHES):
            started = perf_counter()
            for step in launches * repeats:
                step.run(addresses)
            call_driver("cuStreamSynchronize", 0)
            seconds = perf_counter() - started
        call_driver("cuMemcpyDtoHAsync", columns.ctypes.data, address, columns.nbytes, 0)
        call_driver("cuStreamSynchronize", 0)
        return columns.astype(np.float32), seconds


def _get_context() -> int:
    """Return the thread's CUDA context. Numba's lookup is slow, so it is used only to create one."""
    with suppress(RuntimeError):  # The driver may not be initialised yet.
        if context := int(call_driver("cuCtxGetCurrent")):
            return context
    cuda.current_context()
    return int(call_driver("cuCtxGetCurrent"))


def _is_contiguous(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return all(
        size == 1 or stride == itemsize * prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )
