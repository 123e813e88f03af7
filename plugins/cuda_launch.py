"""Launches of the deformable kernels on contiguous, non-empty tensors. Nothing here allocates, copies or synchronises.

A launch is prepared once for a set of shapes, and then takes only addresses.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from edgekit.plugins.kernel_params import create_conv_params, create_pool_params
from edgekit.plugins.operators import DeformConv, DeformPool, Shape
from edgekit.plugins.ptx import KernelLauncher, PtxKernel

THREADS_PER_BLOCK = 128
MAX_ELEMENTS = 2**31 - THREADS_PER_BLOCK
CHANNELS_PER_THREAD = 16
"""Channels that share one computation of a tap's corners."""
PACK_CHANNELS = 8
"""The float16 channels that one 16-byte load fetches."""


class TensorArgument(NamedTuple):
    """A tensor argument of a kernel. `slot` is its index in the `addresses` passed to `Launch.run`."""

    slot: int
    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    def reshape(self, *shape: int) -> "TensorArgument":
        return TensorArgument(self.slot, shape, self.dtype)

    def flatten(self) -> "TensorArgument":
        return self.reshape(self.size)


class Launch:
    """A prepared launch of `kernel`, a function name in cuda_kernels.py, on `threads` threads with `arguments`.

    Use it from one thread at a time, in one CUDA context.
    """

    def __init__(self, kernel: str, threads: int, *arguments: Any) -> None:
        tensors = [argument for argument in arguments if isinstance(argument, TensorArgument)]
        largest = max(threads, *(tensor.size for tensor in tensors))
        if largest > MAX_ELEMENTS:
            raise ValueError(f"expected tensors of at most {MAX_ELEMENTS} elements, got one of {largest}")
        self.kernel = kernel
        self.arguments = arguments
        self.blocks = -(-threads // THREADS_PER_BLOCK)
        # Each combination of types is compiled to its own file.
        self.file = f"{kernel}_{''.join(tensor.dtype.char for tensor in tensors)}"
        self._parameters = list(_flatten_arguments(arguments))
        self._slots = [
            (n, value.slot) for n, value in enumerate(self._parameters) if isinstance(value, TensorArgument)
        ]
        self._launcher: KernelLauncher | None = None

    def load(self) -> KernelLauncher:
        """Load the kernel into the current context. `run` does this on first use."""
        if self._launcher is None:
            kernel = _load_kernel(self.file, int(call_driver("cuCtxGetCurrent")))
            self._launcher = KernelLauncher(kernel, (self.blocks, 1, 1), (THREADS_PER_BLOCK, 1, 1))
        return self._launcher

    def run(self, addresses: Sequence[int], stream: int = 0) -> None:
        """Enqueue the kernel on `stream`, with the device `addresses` of its tensors, indexed by slot."""
        for position, slot in self._slots:
            self._parameters[position] = addresses[slot]
        self.load()(stream, *self._parameters)


def call_driver(function: str, *arguments: Any) -> Any:
    """Call the CUDA driver's `function` with `arguments`, and return its result. Raise RuntimeError on failure."""
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function}: expected success, got {status.name}")
    return results[0] if results else None


@cache
def _load_kernel(file: str, context: int) -> PtxKernel:
    return PtxKernel(call_driver, file)


def _flatten_arguments(arguments: Sequence[Any]) -> Iterator[Any]:
    """Flatten `arguments` to Numba's kernel ABI. Each `TensorArgument` is left as a placeholder for its address."""
    for argument in arguments:
        if isinstance(argument, TensorArgument):
            shape = argument.shape
            itemsize = argument.dtype.itemsize
            strides = [itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape))]
            # The first two fields are Numba's `meminfo` and `parent` pointers, which are null on the GPU.
            yield from (0, 0, argument.size, itemsize, argument, *shape, *strides)
        elif isinstance(argument, tuple):
            yield from _flatten_arguments(argument)
        else:
            yield argument


def sample_columns(
    op: DeformConv,
    columns: TensorArgument,
    input: TensorArgument,
    offset: TensorArgument,
    mask: TensorArgument | None = None,
    out: TensorArgument | None = None,
    bias: TensorArgument | None = None,
    packed: bool = False,
) -> Launch:
    """Prepare a launch that samples `input` at `offset`, times `mask`, into `columns` [N, C x taps, oH, oW].

    If `out` is given, the launch also initialises it with `bias`. With `packed`, `input` is the output of
    `pack_channels`.
    """
    batch, channels, _, _ = input.shape
    sources = batch * op.offset_group
    per_group = channels // op.offset_group
    pixels = prod(columns.shape[2:])
    sampling_threads = -(-per_group // CHANNELS_PER_THREAD) * sources * op.taps * pixels
    # A kernel cannot take None, so absent tensors are replaced by empty views that it does not access.
    planes = columns.reshape(0, 1, 1) if out is None else out.reshape(*out.shape[:2], pixels)
    return Launch(
        "sample_packed_columns" if packed else "sample_columns",
        sampling_threads + planes.size,
        create_conv_params(op, input.shape, masked=mask is not None),
        per_group,
        columns.shape[3],
        sampling_threads,
        input.flatten(),
        offset.reshape(sources, 2 * op.taps, pixels),
        (mask or input).reshape(sources if mask else 0, op.taps, pixels),
        columns.flatten(),
        bias or input.reshape(0),
        planes,
    )


def can_pack(op: DeformConv, input: TensorArgument) -> bool:
    """Return True if `input` is float16, with a multiple of `PACK_CHANNELS` channels in each offset group of
    `op`.
    """
    return input.dtype == np.float16 and input.shape[1] // op.offset_group % PACK_CHANNELS == 0


def pack_channels(packed: TensorArgument, input: TensorArgument) -> Launch:
    """Prepare a launch that copies `input` [N, C, H, W] to `packed`, channels last within each pack."""
    return Launch(
        "pack_channels", input.size // PACK_CHANNELS, prod(input.shape[2:]), input.flatten(), packed.flatten()
    )


def pool_bins(
    op: DeformPool,
    out: TensorArgument,
    input: TensorArgument,
    rois: TensorArgument,
    offset: TensorArgument | None = None,
) -> Launch:
    """Prepare a launch that pools `input` over `rois`, displaced by `offset`, into `out`, as `op` defines."""
    params = create_pool_params(op, input.shape, offset and offset.shape)
    return Launch("pool_bins", out.size, params, input.flatten(), rois, offset or input, out)


def add_product(weight: TensorArgument, columns: TensorArgument, out: TensorArgument) -> Launch:
    """Prepare a launch that computes `out[image, group] += weight[group] @ columns[image, group]`."""
    return Launch("add_product", out.size, weight, columns, out)
