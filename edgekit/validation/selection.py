"""Selecting a backend and loading a bundle on it. A backend's libraries are imported only if it is selected."""

import logging
from pathlib import Path

from edgekit.backends.protocol import Backend
from edgekit.backends.specs import BACKENDS, TENSORRT
from edgekit.bundle.store import Bundle
from edgekit.errors import EdgekitError
from edgekit.jetson.board import find_board

log = logging.getLogger("edgekit")

_BACKEND_NAMES = ("auto", *BACKENDS)
_MAX_THREADS = 256
_GPU_DRIVER_PATHS = (
    "/dev/nvidiactl",
    "/dev/nvmap",
    "/usr/lib/wsl/lib/libcuda.so.1",
    "C:/Windows/System32/nvcuda.dll",
)


def check_backend_name(name: str) -> None:
    if name not in _BACKEND_NAMES:
        raise EdgekitError(
            f"There is no backend named {name!r}.", f"Choose one of: {', '.join(_BACKEND_NAMES)}."
        )


def open_backend(bundle: Bundle, name: str = "auto", threads: int | None = None) -> Backend:
    """Load `bundle` on the backend `name`, building its engines if they are not cached.

    "auto" selects TensorRT where it and a GPU are present. Once a backend is selected, its failures are errors.
    """
    check_backend_name(name)
    if threads is not None and not 1 <= threads <= _MAX_THREADS:
        raise EdgekitError(f"The number of threads is {threads}.", f"Give from 1 to {_MAX_THREADS}.")
    if name == TENSORRT.name or (name == "auto" and _has_gpu_driver()):
        from edgekit.backends.trt.builder import load_builder_for_gpu
        from edgekit.backends.trt.gpu import Gpu
        from edgekit.validation.tensorrt import open_tensorrt_backend

        try:
            gpu = Gpu()
            builder = load_builder_for_gpu(gpu)
        except EdgekitError as error:
            if name == TENSORRT.name:
                raise
            log.warning(
                "Running on the CPU, though there seems to be a GPU. %s %s", error.cause, error.remedy
            )
        else:
            return open_tensorrt_backend(bundle, builder, gpu)
    from edgekit.backends.onnxrt import OnnxRuntimeBackend

    return OnnxRuntimeBackend(bundle, threads)


def _has_gpu_driver() -> bool:
    """Look for a driver's files, since importing CUDA's bindings costs a CPU-only machine time and memory."""
    return find_board() is not None or any(Path(path).exists() for path in _GPU_DRIVER_PATHS)
