"""The TensorRT backend, which creates runners for engines that are already built and validated."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from edgekit.arrays import Array, Feeds
from edgekit.backends.specs import TENSORRT, describe_variants
from edgekit.backends.trt.builder import TensorRTBuilder
from edgekit.backends.trt.cropper import Cropper
from edgekit.backends.trt.engine import Engine
from edgekit.backends.trt.frames import CudaImage
from edgekit.backends.trt.gpu import Gpu
from edgekit.backends.trt.runner import EngineRunner
from edgekit.bundle.manifest import Variant
from edgekit.bundle.store import Bundle
from edgekit.crops import Crop, CropBatch
from edgekit.frame import DeviceImage


class TensorRTBackend:
    """A `Backend` that owns `engines` and `cropper`.

    Args:
        bundle: The bundle that the engines were built from.
        builder: The TensorRT installation that built them.
        gpu: The GPU that they run on.
        engines: The engines, by graph name.
        variants: The variant that each engine was built from, by graph name.
        cropper: The loaded crop kernel, or None if OpenCV extracts the crops.
    """

    spec = TENSORRT
    name = spec.name
    on_gpu = spec.on_gpu

    def __init__(
        self,
        bundle: Bundle,
        builder: TensorRTBuilder,
        gpu: Gpu,
        engines: Mapping[str, Engine],
        variants: Mapping[str, Variant],
        cropper: Cropper | None,
    ) -> None:
        self._bundle = bundle
        self._gpu = gpu
        self._engines = dict(engines)
        self.cropper = cropper
        self.variants = variants
        self.description = f"{builder.description} on {gpu.description} ({describe_variants(variants)})"

    def create_runner(self, graph: str) -> EngineRunner:
        return self._engines[graph].create_runner(self._gpu, self.cropper)

    def wrap_device_array(self, array: Any) -> DeviceImage:
        return CudaImage(array, self._gpu, self._extract_crop)

    def profile_layers(self, graph: str, feeds: Feeds) -> dict[str, float]:
        with closing(self.create_runner(graph)) as runner:
            return runner.profile_layers(feeds)

    def get_max_batch_size(self, graph: str) -> int:
        return self._bundle.manifest.graphs[graph].dims["batch"][2]

    def close(self) -> None:
        self._gpu.activate()
        self._engines.clear()
        if self.cropper is not None:
            self.cropper.close()
            self.cropper = None

    def _extract_crop(self, request: Crop) -> Array:
        crops = CropBatch([request], (1, *request.shape))
        return (self.cropper.extract(crops, "copied") if self.cropper else crops.extract())[0]
