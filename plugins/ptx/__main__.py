"""Compile the Numba kernels to the PTX that edgekit ships. It needs numba-cuda, and no GPU."""

import hashlib
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from numba import cuda, int32, int64

from edgekit.plugins import cuda_kernels, cuda_launch
from edgekit.plugins.crop_kernel import cut_crops
from edgekit.plugins.cuda_launch import Launch, TensorArgument
from edgekit.plugins.operators import DeformConv, create_mmcv_pool
from edgekit.plugins.ptx import ENTRY, PTX_DIRECTORY

# The lowest compute capability that CUDA 13 supports. A driver JIT-compiles this PTX for any later GPU.
_CAPABILITY = (7, 5)
# A driver rejects a PTX version newer than its own, and JetPack 6 has CUDA 12.2 to 12.6. The kernels use no newer
# instruction, which the tests verify with ptxas.
_VERSION = "8.2"
_SOURCES = (
    "crop_job",
    "crop_kernel",
    "cuda_kernels",
    "cuda_launch",
    "cuda_pointers",
    "kernel_params",
    "operators",
    "sampling",
    "ptx/__main__",
)
DIGEST_FILE = PTX_DIRECTORY / "sources.sha256"


def compute_sources_digest() -> str:
    texts = [(PTX_DIRECTORY.parent / f"{name}.py").read_text() for name in _SOURCES]
    return hashlib.sha256("".join(texts).encode()).hexdigest() + "\n"


def list_kernels() -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """Return the kernel and its argument types for each PTX file name."""
    kernels: dict[str, Any] = {"cut_crops": (cut_crops, (int64, int64, int32, int32, int32))}
    for launch in _iterate_launches():
        kernel = getattr(cuda_kernels, launch.kernel)
        values = [
            np.empty(argument.shape, argument.dtype) if isinstance(argument, TensorArgument) else argument
            for argument in launch.arguments
        ]
        kernels[launch.file] = kernel, tuple(map(kernel.typeof_pyval, values))
    return kernels


def _iterate_launches() -> Iterator[Launch]:
    """Yield a launch of each deformable kernel for each supported pair of feature and offset dtypes."""
    conv = DeformConv((1, 1))
    rois = TensorArgument(0, (1, 5), np.dtype("f4"))
    for features, offsets in (("f4", "f4"), ("f2", "f2"), ("f2", "f4")):
        image = TensorArgument(0, (1, cuda_launch.PACK_CHANNELS, 1, 1), np.dtype(features))
        offset = TensorArgument(0, (1, 2, 1, 1), np.dtype(offsets))
        yield cuda_launch.sample_columns(conv, image, image, offset)
        yield cuda_launch.pool_bins(create_mmcv_pool(1, 1.0, 0, 0.1), image, image, rois, offset)
        yield cuda_launch.add_product(image.reshape(1, 1, 1), image, image)
        if cuda_launch.can_pack(conv, image):
            yield cuda_launch.pack_channels(image, image)
            yield cuda_launch.sample_columns(conv, image, image, offset, packed=True)


def compile_kernel(kernel: Any, signature: tuple[Any, ...]) -> str:
    """Return the PTX of `kernel` for the argument types in `signature`, with its entry point renamed to `ENTRY`."""
    # Helper functions are compiled for the current device, whatever `cc` says.
    device = SimpleNamespace(compute_capability=_CAPABILITY)
    with mock.patch.object(cuda.dispatcher, "get_current_device", lambda: device):
        ptx, _ = cuda.compile_ptx(kernel.py_func, signature, cc=_CAPABILITY)
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = ptx.replace(mangled, ENTRY)
    ptx = re.sub(r"\.version \S+", f".version {_VERSION}", ptx)
    # Numba declares a variable for each function's Python environment, which no kernel reads.
    lines = [line for line in ptx.splitlines() if line.strip() and "NumbaEnv" not in line]
    return "\n".join(lines) + "\n"


def main() -> None:
    for stale in PTX_DIRECTORY.glob("*.ptx"):
        stale.unlink()
    for name, (kernel, signature) in list_kernels().items():
        (PTX_DIRECTORY / f"{name}.ptx").write_text(compile_kernel(kernel, signature))
    DIGEST_FILE.write_text(compute_sources_digest())


if __name__ == "__main__":
    main()
