"""Arithmetic on arrays of x, y, w, h boxes."""

from collections.abc import Iterator

import numpy as np

from edgekit.arrays import Array

# Up to this many pairs, testing all of them is faster than a sweep.
_BRUTE_FORCE_PAIRS = 900
# The number of pairs that the sweep tests at once. It bounds the memory when all boxes overlap.
_CHUNK_PAIRS = 100_000


def compute_intersection_area(first: Array, second: Array) -> Array:
    """Return the area of the intersection of boxes [..., 4], with broadcasting."""
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., :2] + first[..., 2:], second[..., :2] + second[..., 2:])
    sides = np.maximum(bottom_right - top_left, 0)
    return sides[..., 0] * sides[..., 1]


def compute_iou(first: Array, second: Array) -> Array:
    """Return the intersection over union of boxes [..., 4], with broadcasting."""
    intersection = compute_intersection_area(first, second)
    return intersection / (first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3] - intersection)


def iterate_overlapping_pairs(first: Array, second: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the indices into `first`, [N, 4], and `second`, [M, 4], of the boxes that overlap or touch.

    There is at least one chunk. Indices into `first` ascend, and all pairs of one such box are in one chunk.
    """
    if len(first) * len(second) <= _BRUTE_FORCE_PAIRS:
        top_left = first[:, None, :2]
        bottom_right = top_left + first[:, None, 2:]
        overlaps = (top_left <= second[:, :2] + second[:, 2:]) & (bottom_right >= second[:, :2])
        rows, columns = np.nonzero(overlaps.all(2))
        yield rows, columns
        return
    # A sweep along x: each box of `first` is tested against a range of `second`, sorted by left edge.
    order = np.argsort(second[:, 0])
    left, top, width, height = second[order].T
    right, bottom = left + width, top + height
    range_starts = np.searchsorted(left, first[:, 0] - width.max(initial=0))
    range_lengths = np.searchsorted(left, first[:, 0] + first[:, 2], "right") - range_starts
    chunk_rows = max(_CHUNK_PAIRS // max(range_lengths.max(), 1), 1)
    for first_row in range(0, len(first), chunk_rows):
        chunk = slice(first_row, first_row + chunk_rows)
        boxes, counts = first[chunk], range_lengths[chunk]
        rows = np.repeat(np.arange(len(boxes)), counts)
        indices = np.arange(len(rows)) + np.repeat(range_starts[chunk] - (np.cumsum(counts) - counts), counts)
        overlaps_y = top[indices] <= np.repeat(boxes[:, 1] + boxes[:, 3], counts)
        overlaps_y &= bottom[indices] >= np.repeat(boxes[:, 1], counts)
        rows, indices = rows[overlaps_y], indices[overlaps_y]
        overlaps_x = right[indices] >= boxes[rows, 0]
        yield first_row + rows[overlaps_x], order[indices[overlaps_x]]


def compute_coverage(boxes: Array, others: Array) -> Array:
    """Return for each of `boxes`, [N, 4], the largest fraction of it that one of `others`, [M, 4], covers."""
    areas = np.zeros(len(boxes))
    for rows, columns in iterate_overlapping_pairs(boxes, others):
        np.maximum.at(areas, rows, compute_intersection_area(boxes[rows], others[columns]))
    return areas / (boxes[:, 2] * boxes[:, 3])
