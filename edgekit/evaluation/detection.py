"""Detector metrics: mAP against labels, and agreement with the boxes and scores of a reference run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgekit.arrays import Array
from edgekit.geometry import compute_iou

_MAP_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_AGREEMENT_IOU_THRESHOLD = 0.5


class ImageDetections(NamedTuple):
    """One image's [N, 4] boxes as x, y, w, h, [N] scores and [N] class ids. In labels, score 0 marks an ignored box."""

    boxes: Array
    scores: Array
    classes: Array


def compute_mean_average_precision(
    detections: Sequence[ImageDetections], labels: Sequence[ImageDetections]
) -> float:
    """Return COCO's mAP of `detections`: the mean over the classes in `labels` and IoU thresholds 0.5 to 0.95."""
    label_classes = np.concatenate([truth.classes[truth.scores > 0] for truth in labels])
    scores = np.concatenate([image.scores for image in detections])
    classes = np.concatenate([image.classes for image in detections])
    precisions = []
    for threshold in _MAP_IOU_THRESHOLDS:
        # 1 for a true positive, 0 for a match with an ignored box, and -1 for a false positive.
        match_types = np.concatenate(
            [
                np.append(truth.scores > 0, -1)[_match_boxes(image, truth, threshold)]
                for image, truth in zip(detections, labels, strict=True)
            ]
        )
        for class_id, label_count in zip(*np.unique(label_classes, return_counts=True), strict=True):
            mask = (classes == class_id) & (match_types != 0)
            true_positives = match_types[mask][np.argsort(-scores[mask], kind="stable")] > 0
            precision = np.cumsum(true_positives) / np.arange(1, len(true_positives) + 1)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            precisions.append(envelope[true_positives].sum() / label_count)
    return float(np.mean(precisions))


def compute_detection_agreement(
    detections: Sequence[ImageDetections], reference: Sequence[ImageDetections], min_score: float
) -> float:
    """Return 1 minus the squared error of `detections`, divided by the sum of the squared scores of `reference`.

    A matched pair has two errors: the difference of its scores, and its score times 1 - IoU. The error of an
    unmatched box is its score. Pairs in which neither score reaches `min_score` are excluded.
    """
    error = 0.0
    total = 0.0
    for actual, expected in zip(detections, reference, strict=True):
        matches = _match_boxes(actual, expected, _AGREEMENT_IOU_THRESHOLD)
        is_matched = matches >= 0
        matched_indices = matches[is_matched]
        actual_scores = np.zeros(len(expected.scores))
        actual_scores[matched_indices] = actual.scores[is_matched]
        box_errors = np.zeros(len(expected.scores))
        box_errors[matched_indices] = 1 - compute_iou(
            actual.boxes[is_matched], expected.boxes[matched_indices]
        )
        mask = np.maximum(actual_scores, expected.scores) >= min_score
        error += ((actual_scores - expected.scores) ** 2 + (expected.scores * box_errors) ** 2)[mask].sum()
        error += (actual.scores[~is_matched & (actual.scores >= min_score)] ** 2).sum()
        total += (expected.scores[mask] ** 2).sum()
    return 1 - error / max(total, 1e-30)


def _match_boxes(actual: ImageDetections, expected: ImageDetections, iou_threshold: float) -> Array:
    """Return the index in `expected` that each box of `actual` matches, or -1. Matching is greedy by score."""
    with np.errstate(invalid="ignore"):  # Boxes with no area.
        ious = np.nan_to_num(compute_iou(actual.boxes[:, None], expected.boxes))
    ious[actual.classes[:, None] != expected.classes] = 0
    matches = np.full(len(actual.scores), -1)
    for index in np.argsort(-actual.scores, kind="stable"):
        if ious[index].max(initial=0) >= iou_threshold:
            matches[index] = ious[index].argmax()
            ious[:, matches[index]] = 0
    return matches
