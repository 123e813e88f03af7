from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.geometry import (
    compute_coverage,
    compute_intersection_area,
    compute_iou,
    iterate_overlapping_pairs,
)

boxes = st.tuples(st.integers(0, 40), st.integers(0, 40), st.integers(1, 24), st.integers(1, 24)).map(
    np.array
)


def create_mask(box):
    x, y, w, h = box
    pixels = np.zeros((64, 64), bool)
    pixels[y : y + h, x : x + w] = True
    return pixels


@given(boxes, boxes)
def test_iou_matches_pixel_counts(first, second):
    intersection = (create_mask(first) & create_mask(second)).sum()
    assert compute_intersection_area(first, second) == intersection
    assert compute_iou(first, second) == pytest.approx(
        intersection / (create_mask(first) | create_mask(second)).sum()
    )


@given(boxes, boxes, st.floats(0.01, 100), st.floats(-1e4, 1e4))
def test_iou_is_invariant_to_order_scale_and_translation(first, second, scale, shift):
    offset = np.array([shift, -shift, 0, 0])
    assert compute_iou(second * scale + offset, first * scale + offset) == pytest.approx(
        compute_iou(first, second), abs=1e-6
    )


@given(st.lists(boxes, min_size=1, max_size=5), st.lists(boxes, min_size=1, max_size=5))
def test_iou_broadcasts_to_a_matrix(rows, columns):
    matrix = compute_iou(np.array(rows)[:, None], np.array(columns))
    assert matrix.tolist() == [[compute_iou(row, column) for column in columns] for row in rows]


@given(
    st.integers(0, 1000),
    st.sampled_from([0, 5, 40]),
    st.sampled_from([0, 5, 40]),
    st.sampled_from([1, 100, 10_000]),
)
def test_the_sweep_matches_brute_force_for_any_chunk_size(seed, row_count, column_count, chunk_pairs):
    all_boxes = np.random.default_rng(seed).integers(1, (90, 90, 30, 30), (row_count + column_count, 4))
    first, second = all_boxes[:row_count], all_boxes[row_count:]
    touching = compute_intersection_area(first[:, None] + (-0.5, -0.5, 1, 1), second) > 0
    with mock.patch("edgekit.geometry._CHUNK_PAIRS", chunk_pairs):
        chunks = list(iterate_overlapping_pairs(first, second))
        actual_coverage = compute_coverage(first, second)
    assert sorted(pair for chunk in chunks for pair in zip(*chunk, strict=True)) == [
        *map(tuple, np.argwhere(touching))
    ]
    expected_coverage = compute_intersection_area(first[:, None], second).max(1, initial=0) / (
        first[:, 2] * first[:, 3]
    )
    np.testing.assert_allclose(actual_coverage, expected_coverage)
