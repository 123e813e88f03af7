"""Which backends the demo runs on."""

import logging

from edgekit.backends.onnxrt import import_onnxruntime
from edgekit.backends.specs import BACKENDS, ONNX_RUNTIME, TENSORRT, BackendSpec
from edgekit.backends.trt import builder
from edgekit.backends.trt.gpu import Gpu
from edgekit.errors import EdgekitError


def find_usable_backends(name: str) -> list[BackendSpec]:
    """Return the CPU, as the reference, and then the GPU. If `name` is a backend's, it has to be usable."""
    usable = [ONNX_RUNTIME, TENSORRT]
    requested = BACKENDS.get(name)
    if requested and not requested.on_gpu:
        usable.remove(TENSORRT)
    else:
        try:
            builder.load_builder_for_gpu(Gpu())
        except EdgekitError:
            if requested:
                raise
            usable.remove(TENSORRT)
    try:
        import_onnxruntime()
    except EdgekitError as error:
        if TENSORRT not in usable:
            raise
        logging.getLogger("edgekit").warning("There is no comparison with the CPU. %s", error.cause)
        usable.remove(ONNX_RUNTIME)
    return usable
