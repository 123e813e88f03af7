"""Deformable RoI pooling on the CPU, with channels last so that each corner is one vector loop."""

import numba
import numpy as np
from numpy.typing import NDArray

from edgekit.plugins.caching import add_source_digest
from edgekit.plugins.kernel_params import PoolParams, create_pool_params
from edgekit.plugins.operators import DeformPool
from edgekit.plugins.sampling import compute_bin_corners, compute_bin_gain, compute_bin_samples


def compute_deform_pool(
    op: DeformPool, out: NDArray, input: NDArray, rois: NDArray, offset: NDArray | None
) -> None:
    """Write the result of `op` to `out` [R, C / group_size^2, pH, pW].

    `input` is [N, C, H, W], `rois` [R, 5] and `offset` [R, 2 x classes, parts, parts] or None. All arrays must be
    contiguous float32, with validated shapes.
    """
    invalid_indices = np.setdiff1d(rois[:, 0], np.arange(len(input)))
    if invalid_indices.size:
        raise ValueError(
            f"rois: expected an image from 0 to {len(input) - 1} in column 0, got {invalid_indices[0]}"
        )
    params = create_pool_params(op, input.shape, None if offset is None else offset.shape)
    maps = input.reshape(len(input), params.classes, -1, op.group_size**2, params.height * params.width)
    table = maps.transpose(0, 1, 3, 4, 2).copy()
    by_class = out.reshape(len(out), params.classes, -1, *op.output_size)
    _pool_rois(params, table, rois, input if offset is None else offset, by_class)


@numba.njit(parallel=True, cache=True, error_model="numpy")
@add_source_digest
def _pool_rois(params: PoolParams, table: NDArray, rois: NDArray, offset: NDArray, out: NDArray) -> None:
    for roi in numba.prange(len(rois)):
        _pool_roi(params, table, rois, offset, np.int64(roi), out[roi])


@numba.njit(error_model="numpy", fastmath={"contract"})
def _pool_roi(
    params: PoolParams, table: NDArray, rois: NDArray, offset: NDArray, roi: int, out: NDArray
) -> None:
    sums = np.empty(table.shape[4], np.float32)
    for class_index, row, column in np.ndindex(params.classes, params.bins_y, params.bins_x):
        image, part, rows, columns = compute_bin_samples(params, rois, offset, roi, class_index, row, column)
        sums[:] = 0
        if image >= 0:
            pixels = table[image, class_index, part]
            gain = compute_bin_gain(params, rows, columns)
            for y in range(rows.visited_count):
                for x in range(columns.visited_count):
                    indices, weights = compute_bin_corners(params, rows, columns, y, x, gain)
                    for channel in range(len(sums)):
                        upper = (
                            pixels[indices[0], channel] * weights[0]
                            + pixels[indices[1], channel] * weights[1]
                        )
                        lower = (
                            pixels[indices[2], channel] * weights[2]
                            + pixels[indices[3], channel] * weights[3]
                        )
                        sums[channel] += upper + lower
        for channel in range(len(sums)):
            out[class_index, channel, row, column] = sums[channel]
