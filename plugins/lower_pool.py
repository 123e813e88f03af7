"""Deformable RoI pooling as gathers from a channels-last table.

GridSample cannot choose an image per RoI, and RoiAlign has neither the authors' rules nor a shift
per bin. Tensors here broadcast to [RoI, class, bin row, bin column, sample row, sample column].
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from edgekit.plugins.builder import FLOAT, INT64, GraphTensor, NodeBuilder
from edgekit.plugins.lower_border import clamp_position, is_inside
from edgekit.plugins.nodes import get_shape
from edgekit.plugins.operators import MIN_AUTHORS_ROI_SIZE, SAMPLE_COUNT_MARGIN, DeformPool, Shape


@dataclass(frozen=True)
class _AxisBins:
    """The bins along one axis of `size` pixels: each bin's `start`, and the bin length `pitch`, in pixels."""

    start: GraphTensor
    pitch: GraphTensor
    size: Any


@dataclass(frozen=True)
class _PixelTable:
    """`pixels` is [image x map x pixel, channel], and `first` is the first row of each bin's map in it."""

    pixels: GraphTensor
    first: GraphTensor
    width: Any


def lower_pooling(
    builder: NodeBuilder, op: DeformPool, input: ir.Value, rois: ir.Value, offset: ir.Value | None
) -> GraphTensor:
    """Add the standard nodes for `op` to `builder`, and return the output [R, C / group_size^2, pH, pW].

    `input` is [N, C, H, W], `rois` [R, 5] and `offset` [R, 2 x classes, parts, parts] or None.
    """
    shape: Shape = get_shape(offset) if offset and op.authors_form else (None, 2, *op.output_size)
    _, shift_channels, *parts = shape
    if None in (shift_channels, *parts):
        raise ValueError(
            f"offset: expected fixed classes and parts, got shape {[None, shift_channels, *parts]}"
        )
    classes = shift_channels // 2
    images, channels, height, width = builder.get_sizes(input, 0, 1, 2, 3)
    outputs = channels // op.group_size**2

    boxes = builder.as_float(rois).reshape(-1, 5, 1, 1, 1, 1, 1)
    shifts = builder.as_float(offset).reshape(-1, classes, 2, *parts, 1, 1) if offset else None
    if shifts and tuple(parts) != op.output_size:
        shifts = shifts.gather(op.get_cell_indices(0, parts[0]), axis=3).gather(
            op.get_cell_indices(1, parts[1]), axis=4
        )
    axis_bins = [
        _compute_axis_bins(op, axis, boxes, shifts, builder.as_float(size))
        for axis, size in enumerate((height, width))
    ]

    image = boxes.gather(0, axis=1)
    is_valid_image = (image >= 0.0) & (image < builder.as_float(images))
    maps = op.get_bin_maps(classes).reshape(1, classes, *op.output_size, 1, 1)
    map_index = is_valid_image.apply("Where", image, 0.0).cast(INT64) * (classes * op.group_size**2) + maps
    by_class = builder.as_float(input).reshape(-1, outputs // classes, op.group_size**2 * height * width)
    pixels = by_class.apply("Transpose", perm=(0, 2, 1)).reshape(-1, outputs // classes)
    table = _PixelTable(pixels, map_index * (height * width), width)

    sums, divisor = (_sum_fixed_samples if op.samples else _sum_adaptive_samples)(op, table, axis_bins)
    means = sums * (is_valid_image.cast(FLOAT) / divisor).apply("Squeeze", [5])
    result = means.apply("Transpose", perm=(0, 1, 4, 2, 3)).reshape(-1, outputs, *op.output_size)
    return result if input.dtype in (FLOAT, None) else result.cast(input.dtype)


def _compute_axis_bins(
    op: DeformPool, axis: int, boxes: GraphTensor, shifts: GraphTensor | None, size: Any
) -> _AxisBins:
    low, high = boxes.gather(2 - axis, axis=1), boxes.gather(4 - axis, axis=1)
    if op.authors_form:
        low, high = _round_half_away(low), _round_half_away(high) + 1.0
    start = low * float(op.spatial_scale) - 0.5
    extent = high * float(op.spatial_scale) - 0.5 - start
    if op.authors_form:
        extent = extent.maximum(MIN_AUTHORS_ROI_SIZE)
    if shifts:
        start = start + shifts.gather(1 - axis, axis=2) * float(op.offset_scale) * extent
    pitch = extent / float(op.output_size[axis])
    return _AxisBins(start + _create_axis_range(2 + axis, op.output_size[axis]) * pitch, pitch, size)


def _round_half_away(value: GraphTensor) -> GraphTensor:
    magnitude = value.apply("Abs")
    integral = magnitude.apply("Floor")
    rounded = integral + (magnitude - integral >= 0.5).cast(FLOAT)
    return (value < 0.0).apply("Where", rounded.apply("Neg"), rounded)


def _create_axis_range(axis: int, count: int) -> np.ndarray:
    return np.arange(count, dtype=np.float32).reshape(-1, *[1] * (5 - axis))


def _sum_fixed_samples(
    op: DeformPool, table: _PixelTable, axis_bins: list[_AxisBins]
) -> tuple[GraphTensor, Any]:
    positions = [
        bins.start
        + (_create_axis_range(4 + axis, op.samples) + np.float32(op.phase)) * (bins.pitch / float(op.samples))
        for axis, bins in enumerate(axis_bins)
    ]
    sums = _sum_samples(op, table, axis_bins, positions)
    if not op.authors_form:
        return sums, float(op.samples**2)
    y, x = (
        is_inside(position, bins.size, op.border) for position, bins in zip(positions, axis_bins, strict=True)
    )
    return sums, (y & x).cast(FLOAT).apply("ReduceSum", [4, 5]).maximum(1.0)


def _sum_adaptive_samples(
    op: DeformPool, table: _PixelTable, axis_bins: list[_AxisBins]
) -> tuple[GraphTensor, Any]:
    """Return each bin's sum and divisor. The sample count depends on the RoIs, so a Loop adds one per iteration."""
    builder = table.pixels.builder
    totals, steps, first_samples, visited_count = zip(
        *(_compute_adaptive_samples(op, bins) for bins in axis_bins), strict=True
    )
    # The extra element keeps the maximum defined when there is no RoI.
    rows, columns = (
        builder.add_op("Concat", count.reshape(-1), [1.0], axis=0).apply("ReduceMax", keepdims=0).cast(INT64)
        for count in visited_count
    )

    def sample_iteration(iteration: GraphTensor) -> GraphTensor:
        row = iteration // columns
        positions = []
        for axis, sample in enumerate((row.cast(FLOAT), (iteration - row * columns).cast(FLOAT))):
            position = axis_bins[axis].start + (first_samples[axis] + sample) * steps[axis]
            positions.append(
                (sample < visited_count[axis]).apply("Where", position, op.border.start - np.float32(1))
            )
        return _sum_samples(op, table, axis_bins, positions)

    return builder.compute_sum(rows * columns, sample_iteration), totals[0] * totals[1]


def _compute_adaptive_samples(
    op: DeformPool, bins: _AxisBins
) -> tuple[GraphTensor, GraphTensor, GraphTensor, GraphTensor]:
    """Return each bin's sample count and spacing, and the start and count of the samples to evaluate."""
    total = bins.pitch.apply("Ceil")
    divisor = (total > 1.0).apply("Where", total, 1.0)
    step = bins.pitch / divisor
    skipped = (((op.border.start - bins.start) / step.maximum(0.5)).apply("Floor") - 1.0).maximum(0.0)
    remaining = total - skipped
    visited_count = (remaining > 0.0).apply(
        "Where", remaining.minimum(bins.size * 2.0 + float(SAMPLE_COUNT_MARGIN)), 0.0
    )
    return divisor, step, skipped + op.phase, visited_count


def _sum_samples(
    op: DeformPool, table: _PixelTable, axis_bins: list[_AxisBins], positions: list[GraphTensor]
) -> GraphTensor:
    """Return each bin's sum of bilinear samples, as [RoI, class, bin row, bin column, channel]."""
    rows, columns = (
        _compute_neighbours(op, position, bins.size)
        for position, bins in zip(positions, axis_bins, strict=True)
    )
    corners = [
        table.pixels.gather(table.first + row * table.width + column, axis=0)
        * (row_weight * column_weight).apply("Unsqueeze", [6])
        for row, row_weight in rows
        for column, column_weight in columns
    ]
    return sum(corners[1:], corners[0]).apply("ReduceSum", [4, 5], keepdims=0)


def _compute_neighbours(
    op: DeformPool, position: GraphTensor, size: Any
) -> list[tuple[GraphTensor, GraphTensor]]:
    inside, position = clamp_position(position, size, op.border, 0.0)
    low = position.apply("Floor")
    fraction = position - low
    high = (low + 1.0).minimum(size - 1.0)
    return [(low.cast(INT64), inside.cast(FLOAT) - fraction), (high.cast(INT64), fraction)]
