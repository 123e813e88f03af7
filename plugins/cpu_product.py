"""The matrix product of the CPU convolution: weights in their stored layout, times panels of samples."""

import numba
import numpy as np
from numpy.typing import NDArray

from edgekit.plugins.simd import HAS_AVX512, broadcast, jit_inline, load, multiply_add, store

# Six rows of LANES sums fill 12 of AVX2's 16 registers, 12 of AVX-512's 32 and 24 of NEON's 32.
LANES = 32 if HAS_AVX512 else 16
"""Pixels in a panel."""

TILE = 128
"""Pixels in a row of the sums."""


@numba.njit(error_model="numpy")
def accumulate_product(
    weight: NDArray, start: int, stop: int, columns: NDArray, pixels: int, sums: NDArray
) -> None:
    """Compute `sums` [output channel, pixel] += `weight` [group, output, depth] @ `columns` [panel, depth x
    lane].

    `columns` holds only rows `[start, stop)` of the concatenated depth axes of all groups, for `pixels` pixels.
    """
    _, outputs, depth = weight.shape
    # A small remainder, as in a 7x7 map, is faster as dot products than as a full panel.
    remainder = pixels % LANES if pixels % LANES <= LANES // 4 else 0
    for group in range(start // depth, (stop - 1) // depth + 1):
        low, high = max(start, group * depth), min(stop, (group + 1) * depth)
        depth_start = low - group * depth
        row, end = group * outputs, (group + 1) * outputs
        while row < end:
            # Blocks of six rows are fastest, unless blocks of four cover the remaining rows with less padding.
            six_rows = end - row > 8 or 4 < end - row <= 6
            for pixel in range(0, pixels - remainder, LANES):
                panel = columns[pixel // LANES, (low - start) * LANES : (high - start) * LANES]
                if six_rows:
                    _multiply_rows(True, weight, depth_start, row, end - 1, panel, sums, pixel)
                else:
                    _multiply_rows(False, weight, depth_start, row, end - 1, panel, sums, pixel)
            row += 6 if six_rows else 4
        if remainder:
            panel = columns[pixels // LANES, (low - start) * LANES : (high - start) * LANES]
            _multiply_pixels(
                weight[group], depth_start, panel, sums[group * outputs :], pixels - remainder, remainder
            )


@jit_inline
def _multiply_rows(
    six_rows: bool,
    weight: NDArray,
    depth_start: int,
    row: int,
    last: int,
    panel: NDArray,
    sums: NDArray,
    pixel: int,
) -> None:
    """Accumulate six or four output channels of `panel`, from `row`. Rows beyond `last` recompute row `last`."""
    rows = (
        row,
        min(row + 1, last),
        min(row + 2, last),
        min(row + 3, last),
        min(row + 4, last),
        min(row + 5, last),
    )
    depth = weight.shape[2]
    sum0 = load(sums, rows[0] * TILE + pixel, LANES)
    sum1 = load(sums, rows[1] * TILE + pixel, LANES)
    sum2 = load(sums, rows[2] * TILE + pixel, LANES)
    sum3 = load(sums, rows[3] * TILE + pixel, LANES)
    sum4 = load(sums, rows[4] * TILE + pixel, LANES)
    sum5 = load(sums, rows[5] * TILE + pixel, LANES)
    for step in range(len(panel) // LANES):
        values = load(panel, step * LANES, LANES)
        sum0 = multiply_add(broadcast(weight, rows[0] * depth + depth_start + step, LANES), values, sum0)
        sum1 = multiply_add(broadcast(weight, rows[1] * depth + depth_start + step, LANES), values, sum1)
        sum2 = multiply_add(broadcast(weight, rows[2] * depth + depth_start + step, LANES), values, sum2)
        sum3 = multiply_add(broadcast(weight, rows[3] * depth + depth_start + step, LANES), values, sum3)
        if six_rows:
            sum4 = multiply_add(broadcast(weight, rows[4] * depth + depth_start + step, LANES), values, sum4)
            sum5 = multiply_add(broadcast(weight, rows[5] * depth + depth_start + step, LANES), values, sum5)
    totals = (sum0, sum1, sum2, sum3, sum4, sum5)
    for index in range(6 if six_rows else 4):
        store(sums, rows[index] * TILE + pixel, totals[index])


@numba.njit(error_model="numpy", fastmath={"reassoc", "contract"})
def _multiply_pixels(
    weight: NDArray, depth_start: int, panel: NDArray, sums: NDArray, first: int, count: int
) -> None:
    """Accumulate the first `count` pixels of `panel` as dot products."""
    values = np.empty((count, len(panel) // LANES), np.float32)
    for pixel, step in np.ndindex(values.shape):
        values[pixel, step] = panel[step * LANES + pixel]
    for row in range(len(weight)):
        factors = weight[row, depth_start:]
        for pixel in range(count):
            total = np.float32(0)
            for step in range(values.shape[1]):
                total += factors[step] * values[pixel, step]
            sums[row, first + pixel] += total
