"""Deformable convolution as one GridSample and a 1x1 Conv, which TensorRT can fuse and quantise."""

import numpy as np
import onnx_ir as ir

from edgekit.plugins.builder import FLOAT, GraphTensor, NodeBuilder, add_constant
from edgekit.plugins.lower_border import clamp_position
from edgekit.plugins.operators import DeformConv

COLUMNS_LABEL = "columns"
"""Label of the node that outputs the samples. The lowered and plugin graphs share it, and so their INT8 ranges."""

# A position at which both bilinear neighbours are padding.
_OUTSIDE_POSITION = -2.0


def sample_columns(
    builder: NodeBuilder,
    op: DeformConv,
    input: ir.Value,
    weight: ir.Value,
    offset: ir.Value,
    mask: ir.Value | None,
) -> GraphTensor:
    """Add nodes to `builder` that sample `input` at `offset`, times `mask`, and return [N, C x taps, oH, oW].

    The tensors are the inputs of `op`. Only the shape of `weight` is used.
    """
    # TensorRT requires GridSample's data and grid to have one dtype, so the data is also FP32.
    with builder.keep_fp32():
        channels = builder.get_sizes(weight, 1)[0] * op.group
        size = builder.get_sizes(input, 2, 3)
        rows, columns = builder.get_sizes(offset, 2, 3)
        shifts = builder.as_float(offset).reshape(-1, op.taps, 2, rows, columns)
        grid = []
        for axis, outputs in enumerate(
            (builder.create_range(rows).reshape(-1, 1), builder.create_range(columns))
        ):
            taps = np.indices(op.kernel_shape)[axis].reshape(-1, 1, 1) * op.dilations[axis] - op.pads[axis]
            position = (
                outputs * float(op.strides[axis]) + taps.astype(np.float32) + shifts.gather(axis, axis=2)
            )
            extent = builder.as_float(size[axis])
            _, position = clamp_position(position, extent, op.border, _OUTSIDE_POSITION)
            grid.append(((position * 2.0 + (1.0 - extent)) / extent).reshape(-1, op.taps, rows * columns, 1))
        grouped = builder.as_float(input).reshape(-1, channels // op.offset_group, *size)
        samples = grouped.apply("GridSample", builder.add_op("Concat", *reversed(grid), axis=3))
        if input.dtype not in (FLOAT, None):
            samples = samples.cast(input.dtype)
    if mask is not None:
        samples = samples * builder.as_tensor(mask).reshape(-1, 1, op.taps, rows * columns)
    return samples.reshape(-1, channels * op.taps, rows, columns, label=COLUMNS_LABEL)


def convolve_columns(
    op: DeformConv, columns: GraphTensor, weight: ir.Value, bias: ir.Value | None
) -> GraphTensor:
    """Return the 1x1 Conv of `columns` [N, C x taps, oH, oW] with `weight` and `bias`, in the groups of `op`."""
    inputs = [_flatten_weight(columns.builder, weight), *([bias] if bias else [])]
    return columns.apply("Conv", *inputs, label="Conv", group=op.group, kernel_shape=(1, 1))


def _flatten_weight(builder: NodeBuilder, weight: ir.Value) -> ir.Value:
    """Reshape `weight` to a 1x1 kernel. A constant weight remains an initializer, which quantisers require."""
    constant = ir.convenience.get_const_tensor(weight)
    graph = weight.graph
    if constant is None or not isinstance(graph, ir.Graph):
        return builder.add_op("Reshape", weight, [0, -1, 1, 1]).value
    name = f"{weight.name}/flat"
    if name in graph.initializers:
        return graph.initializers[name]
    array = constant.numpy()
    return add_constant(graph, name, array.reshape(len(array), -1, 1, 1))
