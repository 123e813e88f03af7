"""Sample positions and bilinear weights of the operators, compiled into both the CPU and CUDA kernels.

Positions are in pixels of the input. All arithmetic is float32: a bare literal such as `1 - f` would promote it
to float64, which is very slow on a Jetson.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, int32
from numba.extending import register_jitable
from numpy.typing import NDArray

from edgekit.plugins.kernel_params import ConvParams, PoolParams
from edgekit.plugins.operators import MIN_AUTHORS_ROI_SIZE, SAMPLE_COUNT_MARGIN, Border

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
MIN_INTEGRAL_FLOAT = np.float32(2**23)
"""Every float32 of at least this magnitude is an integer."""

Float32 = Any
"""A float32 scalar."""

device_function = register_jitable(forceinline=True)

Corners = tuple[tuple[int, int, int, int], tuple[Float32, Float32, Float32, Float32]]


class AxisSamples(NamedTuple):
    """The samples of a bin along one axis: sample `i` is at `start + (first + i) * step`.

    The bin has `total` samples. Only `visited_count` of them, from `first`, can be inside the image.
    """

    start: Float32
    step: Float32
    first: Float32
    visited_count: int
    total: Float32


@device_function
def get_border(params: ConvParams | PoolParams) -> Border:
    """Return the border rule of `params`, which stores it flat because `prange` cannot take nested tuples."""
    return Border(params.start, params.end, params.closed, params.clamps)


@device_function
def floor(value: Float32) -> Float32:
    """Return the floor of `value` as float32. CUDA lacks `np.floor`, and the CPU's `math.floor` can overflow."""
    integral = float32(int32(value)) if abs(value) < MIN_INTEGRAL_FLOAT else value
    return integral - ONE if integral > value else integral


@device_function
def is_inside(position: Float32, size: int, border: Border) -> bool:
    """Return True if `position` is valid under `border` on an axis of `size` pixels."""
    end = float32(size) + border.end
    return (position >= border.start) & ((position < end) | (border.closed & (position == end)))


@device_function
def compute_neighbours(position: Float32, size: int, border: Border) -> tuple[int, int, Float32, Float32]:
    """Return the indices and weights of the two pixels around `position`, under `border`.

    Both indices are in `[0, size)` for any `position`, including NaN.
    """
    inside = is_inside(position, size, border)
    last = float32(size - 1)
    clamped = position if inside else ZERO
    clamped = min(max(clamped, ZERO), last) if border.clamps else clamped
    low = floor(clamped)
    low_weight = ONE - (clamped - low) if inside & (low >= ZERO) else ZERO
    high_weight = clamped - low if inside & (low < last) else ZERO
    return int32(max(low, ZERO)), int32(min(low + ONE, last)), low_weight, high_weight


@device_function
def compute_corners(
    y: Float32, x: Float32, height: int, width: int, border: Border, gain: Float32
) -> Corners:
    """Return the bilinear sample at (`y`, `x`) as four flat indices and their weights, multiplied by `gain`.

    The indices are into a `height` x `width` image, and `border` applies to both axes.
    """
    top, bottom, top_weight, bottom_weight = compute_neighbours(y, height, border)
    left, right, left_weight, right_weight = compute_neighbours(x, width, border)
    upper, lower = top_weight * gain, bottom_weight * gain
    return (
        (top * width + left, top * width + right, bottom * width + left, bottom * width + right),
        (upper * left_weight, upper * right_weight, lower * left_weight, lower * right_weight),
    )


@device_function
def get_tap_origin(params: ConvParams, tap: int) -> tuple[int, int]:
    """Return the (y, x) position of kernel element `tap` for output pixel (0, 0), before any offset."""
    row = tap // params.kernel_width
    return row * params.dilation_y - params.pad_y, (
        tap - row * params.kernel_width
    ) * params.dilation_x - params.pad_x


@device_function
def compute_tap_corners(
    params: ConvParams,
    origin: tuple[int, int],
    row: int,
    column: int,
    dy: Float32,
    dx: Float32,
    gain: Float32,
) -> Corners:
    """Return the corners of the tap at `origin` for output pixel (`row`, `column`).

    The sample is displaced by (`dy`, `dx`) pixels, and its weights are multiplied by `gain`.
    """
    y = float32(int32(origin[0] + row * params.stride_y)) + dy
    x = float32(int32(origin[1] + column * params.stride_x)) + dx
    return compute_corners(y, x, params.height, params.width, get_border(params), gain)


@device_function
def round_half_away(value: Float32) -> Float32:
    """Round `value` to the nearest integer, with ties away from zero."""
    integral = floor(abs(value))
    return float32(math.copysign(integral + ONE if abs(value) - integral >= HALF else integral, value))


@device_function
def compute_axis_samples(
    params: PoolParams, low: Float32, high: Float32, shift: Float32, index: int, bins: int, size: int
) -> AxisSamples:
    """Return the samples of bin `index` of `bins`, on an axis of `size` pixels.

    `low` and `high` are the RoI's coordinates before `spatial_scale`, and `shift` is the bin's offset.
    """
    if params.authors_form:
        low, high = round_half_away(low), round_half_away(high) + ONE
    start = low * params.spatial_scale - HALF
    extent = high * params.spatial_scale - HALF - start
    if params.authors_form and extent < MIN_AUTHORS_ROI_SIZE:
        extent = float32(MIN_AUTHORS_ROI_SIZE)
    pitch = extent / float32(bins)
    start = start + shift * params.offset_scale * extent + float32(index) * pitch
    if params.samples > 0:
        total = float32(params.samples)
        return AxisSamples(start, pitch / total, params.phase, int32(params.samples), total)

    total = -floor(-pitch)
    step = pitch / max(total, ONE)
    skipped = max(floor((params.start - start) / max(step, HALF)) - ONE, ZERO)
    remaining = total - skipped
    visited_count = min(remaining, float32(2 * size + SAMPLE_COUNT_MARGIN)) if remaining > ZERO else ZERO
    return AxisSamples(start, step, skipped + params.phase, int32(visited_count), total)


@device_function
def compute_bin_samples(
    params: PoolParams, rois: NDArray, offset: NDArray, roi: int, class_index: int, row: int, column: int
) -> tuple[int, int, AxisSamples, AxisSamples]:
    """Return (image index, position-sensitive map index, y samples, x samples) of one bin.

    The bin is (`row`, `column`) of RoI `roi` and class `class_index`. `rois` is [R, 5] and `offset` is [R, 2 x
    classes, parts, parts]. The image index is -1 if it is outside the batch.
    """
    dx = dy = ZERO
    if params.shifted:
        part_y, part_x = row * offset.shape[2] // params.bins_y, column * offset.shape[3] // params.bins_x
        dx = float32(offset[roi, 2 * class_index, part_y, part_x])
        dy = float32(offset[roi, 2 * class_index + 1, part_y, part_x])
    image = int32(rois[roi, 0]) if ZERO <= rois[roi, 0] < float32(params.images) else -1
    groups = params.group_size
    return (
        image,
        row * groups // params.bins_y * groups + column * groups // params.bins_x,
        compute_axis_samples(params, rois[roi, 2], rois[roi, 4], dy, row, params.bins_y, params.height),
        compute_axis_samples(params, rois[roi, 1], rois[roi, 3], dx, column, params.bins_x, params.width),
    )


@device_function
def get_sample_position(samples: AxisSamples, sample: int) -> Float32:
    """Return the position of sample number `sample` of `samples`."""
    return samples.start + (samples.first + float32(sample)) * samples.step


@device_function
def compute_divisor(params: PoolParams, samples: AxisSamples, size: int) -> Float32:
    """Return one axis's factor of the mean's divisor. The authors' form excludes samples outside the image."""
    total = samples.total
    if params.authors_form:
        total = float32(ZERO)
        for sample in range(params.samples):
            if is_inside(get_sample_position(samples, sample), size, get_border(params)):
                total += ONE
    return total if total > ONE else float32(ONE)


@device_function
def compute_bin_corners(
    params: PoolParams, rows: AxisSamples, columns: AxisSamples, row: int, column: int, gain: Float32
) -> Corners:
    """Return the corners of sample (`row`, `column`) of a bin, with weights multiplied by `gain`."""
    return compute_corners(
        get_sample_position(rows, row),
        get_sample_position(columns, column),
        params.height,
        params.width,
        get_border(params),
        gain,
    )


@device_function
def compute_bin_gain(params: PoolParams, rows: AxisSamples, columns: AxisSamples) -> Float32:
    """Return the reciprocal of the sample count of the bin whose samples are `rows` x `columns`."""
    return ONE / (
        compute_divisor(params, rows, params.height) * compute_divisor(params, columns, params.width)
    )
