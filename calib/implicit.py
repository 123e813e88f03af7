"""A TensorRT calibration cache, for DeepStream and others that quantise a float graph themselves."""

import struct
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from edgekit.arrays import Feeds
from edgekit.calib.activations import create_activation_reader
from edgekit.calib.placement import place_qdq_pairs
from edgekit.calib.qdq import quantise_by_nearest_rounding
from edgekit.calib.ranges import select_range
from edgekit.calib.statistics import Histogram
from edgekit.graphs.editing import parse_model, serialise_model
from edgekit.graphs.marks import is_marked

# TensorRT 8.5.2, as in JetPack 5.
_HEADER = "TRT-8502-EntropyCalibration2"


def compute_tensor_scales(
    content: bytes, samples: Iterable[Feeds], method: str, seed: int
) -> dict[str, float]:
    """Return the scale of each backbone tensor in the FP32 graph `content`. Layers with no scale stay in float."""
    outputs = (value for node in parse_model(content).graph if is_marked(node) for value in node.outputs)
    histograms = {
        str(value.name): Histogram()
        for value in outputs
        # A channel gate, with one value for each channel, stays in float here too.
        if value.dtype == ir.DataType.FLOAT
        and not (value.shape and all(size == 1 for size in value.shape[2:]))
    }
    if not histograms:
        return {}
    run = create_activation_reader(content, histograms)
    random = np.random.default_rng(seed)
    for feeds in samples:
        for name, values in run(feeds).items():
            histograms[name].add_values(values, random)
    ranges = {name: select_range(histogram, method) for name, histogram in histograms.items()}
    return {name: max(high, -low, 1e-6) / 127 for name, (low, high) in ranges.items()}


def format_calibration_cache(scales: Mapping[str, float]) -> bytes:
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    return "\n".join([_HEADER, *lines, ""]).encode()


def simulate_cache(content: bytes, scales: Mapping[str, float]) -> bytes:
    """Return the Q/DQ graph that TensorRT derives from `content` and `scales`, with every possible layer in INT8."""
    model = parse_model(content)
    placement = place_qdq_pairs(model.graph, "symmetric")
    tensors = {value: scales[str(value.name)] for value in placement.tensors if value.name in scales}
    quantise_by_nearest_rounding(
        model.graph, [layer for layer in placement.layers if layer.inputs[0] in tensors], tensors
    )
    return serialise_model(model)
