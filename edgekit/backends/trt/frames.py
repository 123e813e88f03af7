"""Frames in GPU memory: any object with `__cuda_array_interface__`."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from edgekit.arrays import Array
from edgekit.backends.trt.gpu import Buffer, CudaStream, Gpu
from edgekit.errors import EdgekitError
from edgekit.frame import DeviceImage

# The handle of the default stream, in both the driver API and the CUDA array interface.
_DEFAULT_STREAM = 1


class CudaImage(DeviceImage):
    """A view of the caller's device array, valid for the duration of one call.

    Args:
        array: uint8 BGR [height, width, 3], with any strides, such as a view of BGRx or planar pixels.
        gpu: The GPU that must be able to read `array`.
        extract_crop: Extracts one crop request, and returns it in host memory.
    """

    def __init__(self, array: Any, gpu: Gpu, extract_crop: Callable[[Any], Array]) -> None:
        interface = array.__cuda_array_interface__
        shape = tuple(interface["shape"])
        dtype = np.dtype(interface["typestr"])
        if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3 or 0 in shape:
            raise EdgekitError(
                f"A frame must be a uint8 array of height x width x 3, but this is {dtype} of shape {shape}.",
                "Pass BGR frames. A view will do: frame[..., :3] of BGRx, or planes.permute(1, 2, 0).",
            )
        self.shape = shape
        self.strides = tuple(interface.get("strides") or (3 * shape[1], 3, 1))
        self._owner = array
        self._gpu = gpu
        self._extract_crop = extract_crop
        gpu.activate()
        address = gpu.get_device_address(interface["data"][0])
        if address is None:
            raise EdgekitError(
                "This frame's memory is not on the GPU that the model runs on.",
                "Models use the first visible GPU. Put the frame there, or set CUDA_VISIBLE_DEVICES.",
            )
        self.address = address
        # PyTorch and Numba report no stream even while their work on the default stream is pending.
        gpu.call("cuStreamSynchronize", gpu.driver.CUstream(interface.get("stream") or _DEFAULT_STREAM))

    def extract(self, request: Any) -> Array:
        return self._extract_crop(request)

    def download(self) -> Array:
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        offset = -sum(span for span in spans if span < 0)
        content = np.empty(sum(map(abs, spans)) + 1, np.uint8)
        with closing(CudaStream(self._gpu)) as stream:
            stream.download(Buffer(content, content.ctypes.data, self.address - offset), content.size)
            stream.synchronise()
        return np.ndarray(self.shape, np.uint8, content, offset, self.strides)
