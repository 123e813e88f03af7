"""A deserialised TensorRT engine."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekit import cache
from edgekit.backends.trt.builder import TensorRTBuilder
from edgekit.backends.trt.cropper import Cropper
from edgekit.backends.trt.gpu import Gpu
from edgekit.backends.trt.runner import EngineRunner


@dataclass(frozen=True)
class Engine:
    """`handle` is TensorRT's ICudaEngine. `runtime` is referenced here because it has to outlive the engine."""

    trt: Any
    handle: Any
    runtime: Any
    kernel_cache_path: Path

    def create_runner(self, gpu: Gpu, cropper: Cropper | None = None) -> EngineRunner:
        return EngineRunner(self.trt, self.handle, gpu, self.kernel_cache_path, cropper)


def deserialise_engine(builder: TensorRTBuilder, serialised: bytes) -> Engine | None:
    """Return the engine, or None if TensorRT rejects `serialised`."""
    runtime = builder.trt.Runtime(builder.logger)
    handle = runtime.deserialize_cuda_engine(serialised)
    if handle is None:
        return None
    kernel_cache_path = cache.get_entry_path(".kernels", hashlib.sha256(serialised).hexdigest())
    return Engine(builder.trt, handle, runtime, kernel_cache_path)
