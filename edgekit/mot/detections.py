"""One frame's detections: validation and filtering."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edgekit.arrays import Array
from edgekit.backends.input_checks import as_boxes, compute_pixel_bounds
from edgekit.errors import EdgekitError
from edgekit.frame import FrameLike
from edgekit.geometry import compute_intersection_area, compute_iou, iterate_overlapping_pairs

MAX_DETECTIONS = 10_000
_MAX_OCCLUSION = 0.25
# Per-class NMS can report one vehicle as both a car and a truck. A rider and a bicycle have a lower IoU than this.
_DUPLICATE_IOU = 0.8


@dataclass(frozen=True)
class Detections:
    """`boxes` is [N, 4] as x, y, w, h in pixels. `scores`, from 0 to 1, and `classes` are [N]."""

    boxes: Array
    scores: Array
    classes: Array

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Array) -> "Detections":
        return Detections(self.boxes[index], self.scores[index], self.classes[index])


def validate_detections(
    boxes: ArrayLike, scores: ArrayLike | None, classes: ArrayLike | None, default_class: int
) -> Detections:
    """Return a caller's arrays as `Detections`. `scores` defaults to 1, and `classes` to `default_class`."""
    boxes = as_boxes(boxes)
    count = len(boxes)
    if count > MAX_DETECTIONS:
        raise EdgekitError(
            f"There are {count} detections in one frame, and the limit is {MAX_DETECTIONS}.",
            "Apply a score threshold and non-maximum suppression first.",
        )
    scores = _convert_column(scores, 1, count)
    if len(scores) != count or not ((scores >= 0) & (scores <= 1)).all():
        raise EdgekitError(
            f"There are {count} boxes and {len(scores)} scores, or a score is not between 0 and 1.",
            "Pass one score from 0 to 1 for each box, or scores=None.",
        )
    classes = _convert_column(classes, default_class, count)
    if len(classes) != count or not ((classes >= 0) & (classes < 2**31) & (classes == classes.round())).all():
        raise EdgekitError(
            f"There are {count} boxes and {len(classes)} classes, or a class is not a non-negative integer.",
            "Pass one class number for each box, or classes=None.",
        )
    return Detections(boxes, scores, classes.astype(int))


def filter_detections(detections: Detections, frame: FrameLike, min_score: float) -> Detections:
    """Drop boxes outside `frame`, scores below `min_score`, and lower-scoring duplicates in another class."""
    _, is_visible = compute_pixel_bounds(detections.boxes, frame)
    selected = detections[is_visible & (detections.scores >= min_score)]
    boxes, classes = selected.boxes, selected.classes
    if (classes == classes[:1]).all():
        return selected
    ranks = np.argsort(np.lexsort((classes, -selected.scores)))
    keep_mask = np.ones(len(selected), bool)
    for rows, columns in iterate_overlapping_pairs(boxes, boxes):
        is_duplicate = (classes[rows] != classes[columns]) & (ranks[rows] > ranks[columns])
        is_duplicate &= compute_iou(boxes[rows], boxes[columns]) > _DUPLICATE_IOU
        keep_mask[rows[is_duplicate]] = False
    return selected[keep_mask]


def find_unoccluded_boxes(boxes: Array) -> Array:
    """Return an [N] mask of the boxes that no box in front covers by `_MAX_OCCLUSION` or more.

    Of two boxes, the one whose bottom edge is lower in the frame is in front.
    """
    is_unoccluded = np.ones(len(boxes), bool)
    for rows, columns in iterate_overlapping_pairs(boxes, boxes):
        first, second = boxes[rows], boxes[columns]
        is_covered = compute_intersection_area(first, second) >= _MAX_OCCLUSION * first[:, 2] * first[:, 3]
        is_behind = second[:, 1] + second[:, 3] > first[:, 1] + first[:, 3]
        is_unoccluded[rows[is_covered & is_behind]] = False
    return is_unoccluded


def _convert_column(values: ArrayLike | None, default: float, count: int) -> Array:
    """Return `values` as a float vector. Non-numeric input becomes NaN, which fails every range check."""
    if values is None:
        return np.full(count, float(default))
    try:
        return np.asarray(values, float).reshape(-1)
    except (TypeError, ValueError):
        return np.full(count, np.nan)
