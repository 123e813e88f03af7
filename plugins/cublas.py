"""The cuBLAS matrix product, which gives the convolution tensor cores outside TensorRT."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_longlong, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from numba import config, cuda

from edgekit.plugins.cuda_launch import TensorArgument

# From cublas_api.h and library_types.h.
_NO_TRANSPOSE, _COMPUTE_FLOAT32, _DEFAULT_ALGORITHM = 0, 68, -1
_DATA_TYPES = {"f": 0, "e": 2}  # Keyed by the NumPy type codes of float32 and float16.


@dataclass(frozen=True)
class Cublas:
    library: Any
    handle: c_void_p

    def add_product(
        self, weight: TensorArgument, columns: TensorArgument, out: TensorArgument, addresses: Sequence[int]
    ) -> None:
        """Compute `out[image, group] += weight[group] @ columns[image, group]` on the default stream.

        Accumulation is in float32. `addresses` holds the tensors' device addresses, indexed by slot.
        """
        images, groups, outputs, pixels = out.shape
        depth = weight.shape[2]
        one = c_float(1)
        # One call covers every image if they share one weight matrix, else every group of one image.
        call_count, batch = (1, images) if groups == 1 else (images, groups)
        for call in range(call_count):
            # cuBLAS is column-major, so it sees each matrix transposed and the factors swap.
            status = self.library.cublasGemmStridedBatchedEx(
                self.handle,
                *map(c_int, (_NO_TRANSPOSE, _NO_TRANSPOSE, pixels, outputs, depth)),
                byref(one),
                *_get_matrix_arguments(columns, addresses, first=call * batch, stride=depth * pixels),
                *_get_matrix_arguments(
                    weight, addresses, first=0, stride=0 if groups == 1 else outputs * depth
                ),
                byref(one),
                *_get_matrix_arguments(out, addresses, first=call * batch, stride=outputs * pixels),
                *map(c_int, (batch, _COMPUTE_FLOAT32, _DEFAULT_ALGORITHM)),
            )
            _check_status(status)


def find_cublas() -> Cublas | None:
    """Return cuBLAS for the current GPU, or None if the library is not installed."""
    return None if config.ENABLE_CUDASIM else _load_cublas(cuda.current_context().device.id)


@cache
def _load_cublas(device: int) -> Cublas | None:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError:
        return None
    handle = c_void_p()
    _check_status(library.cublasCreate_v2(byref(handle)))
    return Cublas(library, handle)


def _get_matrix_arguments(
    array: TensorArgument, addresses: Sequence[int], first: int, stride: int
) -> tuple[c_void_p, c_int, c_int, c_longlong]:
    pointer = addresses[array.slot] + first * stride * array.dtype.itemsize
    return c_void_p(pointer), c_int(_DATA_TYPES[array.dtype.char]), c_int(array.shape[-1]), c_longlong(stride)


def _check_status(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS: expected success, got status {status}")
