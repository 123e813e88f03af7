"""One deformable convolution in a TensorRT engine, through the plugin and through the lowering."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from msgspec.structs import replace
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from edgekit import plugins
from edgekit.backends.trt.builder import load_builder_for_gpu
from edgekit.backends.trt.gpu import Gpu
from edgekit.bundle import probes
from edgekit.bundle.manifest import PLUGIN_FORM, Graph, Manifest, Precision, Variant, Weights
from edgekit.bundle.probes import Probe
from edgekit.bundle.settings import GraphSettings
from edgekit.bundle.store import Bundle
from edgekit.demo import isolation
from edgekit.errors import EdgekitError
from edgekit.graphs.backbone import mark_backbone
from edgekit.graphs.editing import get_input_specs, parse_model, serialise_model
from edgekit.graphs.half import with_half_backbone
from edgekit.validation.candidates import can_build_plugins
from edgekit.validation.engine_factory import EngineFactory
from edgekit.validation.engines import lock_builds
from edgekit.validation.outputs import ProbeSet
from edgekit.validation.reference import load_reference
from edgekit.validation.tolerances import measure_tolerances

_LOWERED_FORM = "lowering"
_GRAPH_PASSES = {_LOWERED_FORM: plugins.lower_deformable, PLUGIN_FORM: plugins.route_to_plugins}
_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")
_PROBE_COUNT = 2
_INPUT_SHAPE = 1, 16, 12, 12
# A modulated 3x3 layer between convolutions, as in a backbone, so that its FP16 variant samples in FP16.
_LAYER = """
<ir_version: 8, opset_import: ["": 17, "edgekit": 1]>
layer (float[1, 16, 12, 12] input) => (float[1, 16, 12, 12] output) {
    features = Conv(input, input_weight)
    offset = Conv(features, offset_weight)
    mask_logits = Conv(features, mask_weight)
    mask = Sigmoid(mask_logits)
    output = edgekit.DeformConv<
        kernel_shape = [3, 3], strides = [1, 1], pads = [1, 1, 1, 1], dilations = [1, 1],
        group = 1, offset_group = 1, legacy_border = 0
    >(features, weight, offset, bias, mask)
}
"""
_WEIGHT_SHAPES = {
    "input_weight": (16, 16, 1, 1),
    "offset_weight": (18, 16, 1, 1),
    "mask_weight": (9, 16, 1, 1),
    "weight": (16, 16, 3, 3),
    "bias": (16,),
}


@dataclass(frozen=True)
class DeformableResult:
    """One engine's result. `fault` is why it failed, and `skipped` is why it was not built."""

    route: str
    precision: Precision
    probe_error: float | None = None
    p50_ms: float | None = None
    fault: str | None = None
    skipped: str | None = None


def check_deformable_layer() -> Iterator[DeformableResult]:
    """Yield a result for each route and precision. Each engine is built in its own process."""
    for route in _GRAPH_PASSES:
        for precision in _PRECISIONS:
            logging.getLogger("edgekit").info("Checking a deformable layer (%s, %s).", route, precision)
            try:
                yield isolation.run_in_subprocess(_check_engine, route, precision)
            except EdgekitError as error:
                yield DeformableResult(route, precision, fault=error.cause)


def create_layer_bundle(route: str, precision: Precision) -> Bundle:
    """Return an in-memory bundle with one variant of the layer. Its probes are the lowered graph's, on the CPU."""
    lowered = _create_layer_graph(plugins.lower_deformable)
    run_reference = load_reference(lowered)
    random = np.random.default_rng(1)
    inputs = [{"input": random.standard_normal(_INPUT_SHAPE, np.float32)} for _ in range(_PROBE_COUNT)]
    probe_set = ProbeSet([Probe(feeds, run_reference(feeds)) for feeds in inputs])
    variant = measure_tolerances(Variant("main.onnx", precision, route), lowered, probe_set)
    content = _create_layer_graph(_GRAPH_PASSES[route])
    files = {
        variant.file: with_half_backbone(content) if precision == "fp16" else content,
        "probes.npz": probes.pack_probes(probe_set.probes),
    }
    manifest = Manifest(
        model="deformable layer",
        precision=precision,
        settings=GraphSettings(get_input_specs(lowered), {}),
        weights=Weights("random", "none", random=True),
        graphs={"main": Graph((variant,), "probes.npz", {}, 1)},
    )
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return Bundle(Path(manifest.model), replace(manifest, files=hashes), files)


def _check_engine(route: str, precision: Precision) -> DeformableResult:
    gpu = Gpu()
    builder = load_builder_for_gpu(gpu)
    if route == PLUGIN_FORM:
        if not can_build_plugins(builder):
            return DeformableResult(route, precision, skipped=f"{builder.description} cannot load it here.")
        builder.register_plugins()
    bundle = create_layer_bundle(route, precision)
    (variant,) = bundle.manifest.graphs["main"].variants
    with lock_builds():
        result, _ = EngineFactory(bundle, "main", builder, gpu, force=True).build_variant(variant)
    return DeformableResult(route, precision, result.probe_error, result.milliseconds, result.failure)


def _create_layer_graph(replace_deformable: Callable[[ir.Model], int]) -> bytes:
    proto = onnx.parser.parse_model(_LAYER)
    random = np.random.default_rng(0)
    for name, shape in _WEIGHT_SHAPES.items():
        weight = 0.25 * random.standard_normal(shape, np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    model = parse_model(proto.SerializeToString())
    replace_deformable(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model = parse_model(serialise_model(model))
    mark_backbone(model.graph)
    return serialise_model(model)
