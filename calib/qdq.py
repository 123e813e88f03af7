"""Writing Q/DQ graphs: one for TensorRT and one for ONNX Runtime's CPU kernels, from the same ranges."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgekit.arrays import Array
from edgekit.bundle.manifest import QdqScheme
from edgekit.calib.placement import find_quantisable_layers, find_unfusable_layers, place_qdq_pairs
from edgekit.calib.ranges import Range, select_range
from edgekit.calib.rounding import round_weights
from edgekit.calib.statistics import ActivationStatistics, PatchMoments
from edgekit.calib.weights import get_bias, get_output_axis, get_weight
from edgekit.graphs.editing import parse_model, redirect_uses, replace_graph_output, serialise_model
from edgekit.graphs.marks import mark_node
from edgekit.plugins.builder import add_constant, add_node

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits, and saturates silently past 255 x 64 x 2.
_WEIGHT_LEVELS: dict[QdqScheme, int] = {"asymmetric": 64, "symmetric": 127}
_BIAS_LEVELS = 2**30
_MIN_NORMAL_FP16 = 2.0**-14


@dataclass(frozen=True)
class _RoundedWeights:
    levels: Array
    scales: Array
    bias: Array


class Quantiser:
    """Writes Q/DQ forms of one float graph. It caches the rounded weights, which take seconds to compute."""

    def __init__(self, content: bytes, statistics: ActivationStatistics) -> None:
        self._content = content
        self._moments = statistics.moments
        self.histograms = statistics.histograms
        self.ranges: dict[str, Range] = {}
        # Each layer that may be INT8, and whether it is grouped.
        self.layers = {
            str(n.name): n.attributes.get_int("group", 1) > 1
            for n in find_quantisable_layers(parse_model(content).graph)
        }
        self._rounded_weights: dict[tuple[str, QdqScheme], _RoundedWeights] = {}

    def set_range_method(self, method: str) -> None:
        self.ranges = {name: select_range(histogram, method) for name, histogram in self.histograms.items()}

    def extend_float_layers(self, scheme: QdqScheme, float_layers: Sequence[str]) -> tuple[str, ...]:
        """Return `float_layers`, followed by the grouped layers that then cannot be INT8 in `scheme`."""
        if scheme != "symmetric" or not any(self.layers.values()):
            return tuple(float_layers)
        return (*float_layers, *find_unfusable_layers(parse_model(self._content).graph, float_layers))

    def write_graph(self, scheme: QdqScheme, float_layers: Collection[str] = ()) -> bytes:
        model = parse_model(self._content)
        graph = model.graph
        placement = place_qdq_pairs(graph, scheme, float_layers)
        ranges = {value: self.ranges[str(source.name)] for value, source in placement.tensors.items()}
        layer_inputs = {layer: value for layer in placement.layers if (value := layer.inputs[0]) is not None}
        origins = {layer: placement.tensors[value] for layer, value in layer_inputs.items()}
        # Pixel tensors whose consumers have very small weights. Each consumer gets its own pair, after a division.
        divided = {
            origin
            for layer, origin in origins.items()
            if scheme == "symmetric"
            and self.histograms[str(origin.name)].keeps_full_range
            and _compute_pixel_gain(layer) > 1
        }
        for layer, source in layer_inputs.items():
            gain = 1.0
            if origins[layer] in divided:
                gain = _compute_pixel_gain(layer)
                low, high = ranges[source]
                source = _divide_input(graph, layer, gain)
                ranges[source] = Range(low / gain, high / gain)
            key = str(layer.name), scheme
            if key not in self._rounded_weights:
                self._rounded_weights[key] = _round_layer(layer, scheme, self._moments[str(layer.name)], gain)
            input_scale, _ = _compute_scale_and_zero_point(ranges[source], scheme)
            _replace_weights(graph, layer, self._rounded_weights[key], input_scale, scheme)
        for value, value_range in ranges.items():
            if placement.tensors.get(value) not in divided:
                _quantise_tensor(graph, value, *_compute_scale_and_zero_point(value_range, scheme))
        return serialise_model(model)


def _compute_scale_and_zero_point(value_range: Range, scheme: QdqScheme) -> tuple[Array, Array]:
    if scheme == "symmetric":
        return _round_up_to_normal_fp16(
            np.array(max(value_range.high / 127, -value_range.low / 128))
        ), np.array(0, np.int8)
    scale = max((value_range.high - value_range.low) / 255, 1e-9)
    return np.array(scale, np.float32), np.array(round(-value_range.low / scale), np.uint8)


def _compute_pixel_gain(layer: ir.Node) -> float:
    """Return a power of two to move from the pixels into the weights of a layer that reads them.

    With 1/255 folded into those weights, their scales would be FP16 subnormals.
    """
    weight = get_weight(layer)
    median_scale = np.median(np.abs(weight).reshape(len(weight), -1).max(1)) / _WEIGHT_LEVELS["symmetric"]
    if not 0 < median_scale < 4 * _MIN_NORMAL_FP16:
        return 1.0
    return float(2 ** np.ceil(np.log2(64 * _MIN_NORMAL_FP16 / median_scale)))


def _divide_input(graph: ir.Graph, layer: ir.Node, gain: float) -> ir.Value:
    assert layer.inputs[0] is not None
    factor = add_constant(graph, f"{layer.name}/gain", np.array(1 / gain, np.float32))
    divided = _add_marked_node(graph, "Mul", f"{layer.name}/divide", [layer.inputs[0], factor], {})
    layer.replace_input_with(0, divided)
    return divided


def _round_layer(layer: ir.Node, scheme: QdqScheme, moments: PatchMoments, gain: float) -> _RoundedWeights:
    """Return the weights of `layer`, multiplied by `gain` and rounded."""
    weight = get_weight(layer)
    bias = get_bias(layer)
    max_level = _WEIGHT_LEVELS[scheme]
    scales = np.maximum(gain * np.abs(weight).reshape(len(weight), -1).max(1) / max_level, 1e-12)
    if scheme == "symmetric":
        scales = _round_up_to_normal_fp16(scales)
    levels, correction = round_weights(weight, scales / gain, max_level, moments)
    return _RoundedWeights(
        levels.astype(np.int8),
        scales.astype(np.float32),
        (correction if bias is None else bias + correction).astype(np.float32),
    )


def _replace_weights(
    graph: ir.Graph, layer: ir.Node, weights: _RoundedWeights, input_scale: Array, scheme: QdqScheme
) -> None:
    name = str(layer.name)
    scales = weights.scales
    per_output = (-1, *[1] * (weights.levels.ndim - 1))
    axis = get_output_axis(layer)
    if scheme == "symmetric":
        # TensorRT 8 takes neither stored int8 weights nor int32 biases.
        rounded = np.ascontiguousarray((weights.levels * scales.reshape(per_output)).swapaxes(0, axis))
        zeros = np.zeros(len(scales), np.int8)
        weight = _add_qdq_pair(
            graph, add_constant(graph, f"{name}/weight", rounded), scales, zeros, {"axis": axis}
        )
        bias = add_constant(graph, f"{name}/bias", weights.bias)
    else:
        # A dead channel's very small weights would otherwise push its bias past int32.
        scales = np.maximum(scales, np.abs(weights.bias) / input_scale / _BIAS_LEVELS).astype(np.float32)
        levels = np.round(weights.levels * (weights.scales / scales).reshape(per_output)).astype(np.int8)
        weight = _add_quantised_constant(
            graph, f"{name}/weight", np.ascontiguousarray(levels.swapaxes(0, axis)), scales, axis
        )
        bias_scales = scales * input_scale
        bias = _add_quantised_constant(
            graph, f"{name}/bias", np.round(weights.bias / bias_scales).astype(np.int32), bias_scales, 0
        )
    layer.replace_input_with(1, weight)
    # MatMul has no bias, so its rounding goes uncorrected.
    if layer.op_type != "MatMul":
        layer.resize_inputs(3)
        layer.replace_input_with(2, bias)


def quantise_by_nearest_rounding(
    graph: ir.Graph, layers: Iterable[ir.Node], scales: Mapping[ir.Value, float]
) -> None:
    """Insert symmetric Q/DQ pairs with the tensor `scales`, with each weight rounded to its nearest level."""
    for layer in layers:
        weight = get_weight(layer)
        weight_scales = np.maximum(np.abs(weight).reshape(len(weight), -1).max(1) / 127, 1e-12).astype(
            np.float32
        )
        assert layer.inputs[1] is not None
        zeros = np.zeros(len(weight), np.int8)
        layer.replace_input_with(
            1, _add_qdq_pair(graph, layer.inputs[1], weight_scales, zeros, {"axis": get_output_axis(layer)})
        )
    for value, scale in scales.items():
        _quantise_tensor(graph, value, np.array(scale, np.float32), np.array(0, np.int8))


def _quantise_tensor(graph: ir.Graph, value: ir.Value, scale: Array, zero: Array) -> None:
    uses = list(value.uses())
    dequantised = _add_qdq_pair(graph, value, scale, zero, {})
    redirect_uses(uses, dequantised)
    replace_graph_output(graph, value, dequantised)


def _round_up_to_normal_fp16(scales: Array) -> Array:
    """Round up to normal FP16 numbers. A build may convert scales to FP16, and flush subnormal ones to zero."""
    fp16_scales = np.maximum(scales * (1 - 2.0**-12), _MIN_NORMAL_FP16).astype(np.float16)
    return np.where(fp16_scales < scales, np.nextafter(fp16_scales, np.float16(np.inf)), fp16_scales).astype(
        np.float32
    )


def _add_qdq_parameters(graph: ir.Graph, name: str, scale: Array, zero: Array) -> list[ir.Value]:
    return [add_constant(graph, f"{name}/scale", scale), add_constant(graph, f"{name}/zero", zero)]


def _add_marked_node(
    graph: ir.Graph, op_type: str, name: str, inputs: list[ir.Value], attributes: Mapping[str, int]
) -> ir.Value:
    output = add_node(graph, op_type, name, inputs, attributes)
    mark_node(graph[-1])
    return output


def _add_qdq_pair(
    graph: ir.Graph, value: ir.Value, scale: Array, zero: Array, axis: Mapping[str, int]
) -> ir.Value:
    name = f"/int8:{value.name}"
    parameters = _add_qdq_parameters(graph, name, scale, zero)
    integers = _add_marked_node(graph, "QuantizeLinear", f"{name}/Q", [value, *parameters], axis)
    return _add_marked_node(graph, "DequantizeLinear", f"{name}/DQ", [integers, *parameters], axis)


def _add_quantised_constant(
    graph: ir.Graph, name: str, integers: Array, scales: Array, axis: int
) -> ir.Value:
    parameters = _add_qdq_parameters(graph, name, scales, np.zeros(len(scales), integers.dtype))
    return add_node(
        graph,
        "DequantizeLinear",
        f"{name}/DQ",
        [add_constant(graph, name, integers), *parameters],
        {"axis": axis},
    )
