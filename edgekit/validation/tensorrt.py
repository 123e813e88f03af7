"""Assembling a TensorRT backend from validated engines and a validated crop kernel."""

import logging

from edgekit.backends.trt.backend import TensorRTBackend
from edgekit.backends.trt.builder import TensorRTBuilder
from edgekit.backends.trt.gpu import Gpu
from edgekit.bundle.store import Bundle
from edgekit.validation.crop_kernel import open_cropper
from edgekit.validation.engine_factory import EngineFactory
from edgekit.validation.engines import SelectedEngine, select_engine

log = logging.getLogger("edgekit")


def select_engines(
    bundle: Bundle, builder: TensorRTBuilder, gpu: Gpu, force: bool = False
) -> dict[str, SelectedEngine]:
    """Return the engine of each of the bundle's graphs, by graph name. `force` bypasses every cache."""
    if bundle.manifest.precision == "int8" and not builder.supports_int8:
        log.warning("%s has no INT8 convolutions, so this bundle runs in floats.", builder.description)
    factories = [EngineFactory(bundle, name, builder, gpu, force) for name in bundle.manifest.graphs]
    if force:
        factories[0].timings_path.unlink(missing_ok=True)
    return {factory.graph_name: select_engine(factory) for factory in factories}


def open_tensorrt_backend(bundle: Bundle, builder: TensorRTBuilder, gpu: Gpu) -> TensorRTBackend:
    selected = select_engines(bundle, builder, gpu)
    engines = {name: selection.engine for name, selection in selected.items()}
    variants = {name: selection.variant for name, selection in selected.items()}
    cropper, _ = open_cropper(gpu)
    return TensorRTBackend(bundle, builder, gpu, engines, variants, cropper)
