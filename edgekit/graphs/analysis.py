"""A graph's parameter and multiply-add counts, and its backbone's stride, receptive field and padding (as in
SiamDW).
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from edgekit.arrays import Array
from edgekit.bundle.manifest import Precision
from edgekit.graphs.editing import get_input_specs
from edgekit.graphs.marks import is_marked, migrate_marks

_WINDOW_OPS = ("Conv", "MaxPool", "AveragePool")


@dataclass(frozen=True)
class ReceptiveAxis:
    """The receptive fields of the cells along one axis of a feature map.

    `first` and `last` are each cell's first and last input pixel, and `padded` is True where a cell depends on
    padding. `stride` is the distance between cells, in input pixels.
    """

    first: Array
    last: Array
    padded: Array
    stride: int

    def slice_cells(self, index: slice) -> "ReceptiveAxis":
        """Return the axis with only the cells that `index` selects."""
        return ReceptiveAxis(
            self.first[index], self.last[index], self.padded[index], self.stride * (index.step or 1)
        )

    def pad(self, before: int, after: int) -> "ReceptiveAxis":
        """Return the axis with `before` and `after` cells of padding added."""
        steps = np.arange(-before, len(self.first) + after)
        inner = steps.clip(0, len(self.first) - 1)
        overhang = (steps - inner) * self.stride
        return ReceptiveAxis(
            self.first[inner] + overhang,
            self.last[inner] + overhang,
            self.padded[inner] | (steps != inner),
            self.stride,
        )

    def apply_window(self, taps: int, dilation: int, stride: int, count: int) -> "ReceptiveAxis":
        """Return the `count` output cells of a sliding window of `taps` elements, with `dilation` and `stride`."""
        indices = np.arange(count)[:, None] * stride + np.arange(taps) * dilation
        return ReceptiveAxis(
            self.first[indices].min(1),
            self.last[indices].max(1),
            self.padded[indices].any(1),
            self.stride * stride,
        )


@dataclass(frozen=True)
class BackboneGeometry:
    """The geometry of the feature map `tensor`. Pairs are (height, width).

    `padding_map` has one string for each row of cells, with # for each cell that depends on padding.
    """

    tensor: str
    input_size: tuple[int, ...]
    output_size: tuple[int, ...]
    stride: tuple[int, ...]
    receptive_field: tuple[int, ...]
    padded_cells: int
    padding_map: list[str]


def infer_graph_shapes(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> ir.Graph:
    """Set the inputs of `model` to `shapes`, by name, and return its graph with all shapes inferred."""
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            dim.dim_value = size
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    return migrate_marks(ir.from_proto(onnx.shape_inference.infer_shapes(model, data_prop=True)).graph)


def count_parameters(graph: ir.Graph) -> int:
    """Return the number of weight and bias elements in the convolutions and matrix products of `graph`."""
    layers = (node for node in graph if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"))
    weights = {
        value for node in layers for value in node.inputs[1:] if value and value.const_value is not None
    }
    return sum(math.prod(_get_static_shape(value)) for value in weights)


def compute_low_precision_fraction(
    content: bytes, dims: Mapping[str, Sequence[int]], precision: Precision
) -> float:
    """Return the fraction of the multiply-adds of the serialised model `content` that run in `precision`.

    `dims` maps each dynamic dimension to its (minimum, typical, maximum) size. The typical size is used.
    """
    shapes = {
        name: [dims[size][1] if isinstance(size, str) else size for size in spec.shape]
        for name, spec in get_input_specs(content).items()
    }
    graph = infer_graph_shapes(onnx.load_from_string(content), shapes)

    def is_converted(node: ir.Node) -> bool:
        if precision == "fp16":
            return is_marked(node)
        sources = [value.producer() for value in node.inputs[:2] if value]
        return all(source is not None and source.op_type == "DequantizeLinear" for source in sources)

    return count_multiply_adds(filter(is_converted, graph)) / max(count_multiply_adds(graph), 1)


def count_multiply_adds(nodes: Iterable[ir.Node]) -> int:
    """Return the multiply-add count of the convolutions and matrix products in `nodes` that have static shapes."""
    total = 0
    for node in nodes:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and (
            result := _get_static_shape(node.outputs[0])
        ):
            first, second = (_get_static_shape(value) for value in node.inputs[:2])
            if node.op_type == "ConvTranspose":
                total += math.prod(first) * math.prod(second[1:])
            else:
                total += math.prod(result) * math.prod(second[1:] if node.op_type == "Conv" else first[-1:])
    return total


def compute_backbone_geometry(graph: ir.Graph) -> BackboneGeometry | None:
    """Return the geometry of the last convolutional feature map of `graph`, or None if there is none.

    `graph` must have static shapes. Global gates and normalisations do not count towards the receptive field.
    """
    axes: dict[ir.Value, list[ReceptiveAxis]] = {}
    size: tuple[int, ...] = ()
    last = None
    for node in [node for node in graph if is_marked(node)] or graph:
        source = node.inputs[0] if node.inputs else None
        result = _get_static_shape(node.outputs[0])
        if (
            not axes
            and source
            and len(_get_static_shape(source)) == 4
            and _get_static_shape(source)[1] in (1, 3)
        ):
            size = _get_static_shape(source)[2:]
            axes[source] = [_create_input_axis(count) for count in size]
        if (
            last is None
            and node.op_type == "Conv"
            and source
            and (packed_pixels := _count_packed_pixels(source))
        ):
            _, _, height, packed_width = _get_static_shape(source)
            size = height, packed_pixels * packed_width
            axes[source] = [
                _create_input_axis(height),
                _create_input_axis(packed_pixels * packed_width).apply_window(
                    packed_pixels, 1, packed_pixels, packed_width
                ),
            ]
        input_axes = [axes[value] for value in node.inputs if value in axes]
        if input_axes and len(result) == 4 and (output_axes := _propagate_axes(node, input_axes, result[2:])):
            axes.update(dict.fromkeys(node.outputs, output_axes))
            last = node.outputs[0] if last is not None or node.op_type == "Conv" else None
    if last is None:
        return None
    rows, columns = axes[last]
    padded = rows.padded[:, None] | columns.padded
    return BackboneGeometry(
        tensor=str(last.name),
        input_size=size,
        output_size=padded.shape,
        stride=(rows.stride, columns.stride),
        receptive_field=tuple(int((axis.last - axis.first).max()) + 1 for axis in (rows, columns)),
        padded_cells=int(padded.sum()),
        padding_map=["".join(".#"[cell] for cell in row) for row in padded.tolist()],
    )


def _create_input_axis(count: int) -> ReceptiveAxis:
    return ReceptiveAxis(np.arange(count), np.arange(count), np.zeros(count, bool), 1)


def _count_packed_pixels(value: ir.Value | None) -> int | None:
    """Return the number of adjacent pixels of a row that were reshaped into the channels of `value`, or None."""
    while (
        value is not None and (node := value.producer()) and node.op_type in ("Sub", "Transpose", "Reshape")
    ):
        before, after = _get_static_shape(node.inputs[0]), _get_static_shape(value)
        is_image = node.op_type == "Reshape" and len(before) == len(after) == 4 and before[3] == 3
        if is_image and before[:2] == after[:2] and after[3] > 3:
            return after[3] // 3
        value = node.inputs[0]
    return None


def _propagate_axes(
    node: ir.Node, inputs: list[list[ReceptiveAxis]], size: tuple[int, ...]
) -> list[ReceptiveAxis] | None:
    """Return the receptive axes of the output of `node`, of spatial `size`, or None if they cannot be derived."""
    constants = [ir.convenience.get_const_tensor(value) if value else None for value in node.inputs[1:]]
    operands: list[Any] = []
    if node.op_type in ("Slice", "Pad"):
        operands = [None if tensor is None else tensor.numpy().tolist() for tensor in constants]
    result = inputs[0]
    if node.op_type in _WINDOW_OPS:
        result = [
            _propagate_window(node, axis, axis_index, size[axis_index])
            for axis_index, axis in enumerate(result)
        ]
    elif node.op_type == "Pad" and operands and operands[0] and len(operands[0]) == 8:
        result = [
            axis.pad(operands[0][2 + axis_index], operands[0][6 + axis_index])
            for axis_index, axis in enumerate(result)
        ]
    elif node.op_type == "Slice" and len(operands) > 2 and all(operands):
        steps = operands[3] if len(operands) > 3 else [1] * 4
        slices = {
            axis % 4: slice(*bounds)
            for axis, *bounds in zip(operands[2], operands[0], operands[1], steps, strict=False)
        }
        result = [
            axis.slice_cells(slices.get(2 + axis_index, slice(None)))
            for axis_index, axis in enumerate(result)
        ]
    elif node.op_type in ("Transpose", "Reshape", "GlobalAveragePool", "GridSample"):
        return None
    else:
        same_size = [axes for axes in inputs if tuple(len(axis.first) for axis in axes) == size]
        result = [_merge_axes(group) for group in zip(*same_size, strict=True)]
    return result if tuple(len(axis.first) for axis in result) == size else None


def _propagate_window(node: ir.Node, axis: ReceptiveAxis, axis_index: int, count: int) -> ReceptiveAxis:
    attributes = node.attributes
    taps = (attributes.get_ints("kernel_shape") or _get_static_shape(node.inputs[1])[2:])[axis_index]
    stride, dilation = (attributes.get_ints(name, [1, 1])[axis_index] for name in ("strides", "dilations"))
    total_padding = max((count - 1) * stride + (taps - 1) * dilation + 1 - len(axis.first), 0)
    auto_padding = {"SAME_UPPER": total_padding // 2, "SAME_LOWER": total_padding - total_padding // 2}
    before = auto_padding.get(
        attributes.get_string("auto_pad", ""), attributes.get_ints("pads", [0] * 4)[axis_index]
    )
    return axis.pad(before, max(total_padding - before, 0)).apply_window(taps, dilation, stride, count)


def _merge_axes(axes: Sequence[ReceptiveAxis]) -> ReceptiveAxis:
    first, last, padded = (
        np.array([getattr(axis, name) for axis in axes]) for name in ("first", "last", "padded")
    )
    return ReceptiveAxis(first.min(0), last.max(0), np.asarray(padded.any(0)), axes[0].stride)


def _get_static_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Return the shape of `value`, or () unless it is fully static."""
    return value.shape.numpy() if value and value.shape is not None and value.shape.is_static() else ()
