"""Comparing a detector's outputs, whose rows may be reordered and whose scores are far smaller than its boxes."""

from collections.abc import Sequence

import numpy as np

from edgekit.arrays import Array

_SCORE_COLUMN = 4
_MAX_LIST_LENGTH = 1000
_MAX_MATCHED_ROWS = 30


def is_box_list(outputs: Sequence[Array]) -> bool:
    """Return whether `outputs` are top-k lists: [batch, rows, (box, score, class, ...)] by descending score."""
    shape = outputs[0].shape
    if len(shape) != 3 or not 2 <= shape[1] <= _MAX_LIST_LENGTH or shape[2] < 6:
        return False
    score_differences = np.concatenate(
        [np.diff(output[..., _SCORE_COLUMN].astype(float)).ravel() for output in outputs]
    )
    return bool((score_differences <= 0).all() and score_differences.any())


def sort_scores(boxes: Array) -> Array:
    return -np.sort(-boxes[..., _SCORE_COLUMN])


def compute_match_distances(actual: Array, expected: Array) -> Array:
    """Return, for each top-scoring row of `expected`, the relative distance to the nearest row of `actual`.

    Rows that score near the end of the list are skipped, since rounding may push them off it.
    """
    distances = []
    for actual_rows, expected_rows in zip(actual, expected, strict=True):
        scores = expected_rows[:, _SCORE_COLUMN]
        is_stable = scores > max((scores[0] + scores[-1]) / 2, scores[-1] + 0.01 * abs(scores[0]))
        top_rows = expected_rows[is_stable][:_MAX_MATCHED_ROWS]
        differences = np.abs(top_rows[:, None] - actual_rows) / _compute_column_scales(expected_rows)
        distances.append(differences.max(2).min(1))
    return np.concatenate(distances)


def _compute_column_scales(rows: Array) -> Array:
    scales = np.maximum(np.abs(rows).max(0), 1e-30)
    classes = rows[:, _SCORE_COLUMN + 1]
    if (classes == classes.round()).all():
        scales[_SCORE_COLUMN + 1] = 1  # Any other class id is a full mismatch.
    return scales


def find_score_mask(outputs: Sequence[Array]) -> Array | None:
    """Return a mask of the channels in [0, 1] of a [batch, rows, channels] output or its transpose, or None."""
    shape = outputs[0].shape
    if len(shape) != 3 or min(shape[1:]) < 5 or any(output.shape != shape for output in outputs):
        return None
    anchor_axis = 1 if shape[1] > shape[2] else 2
    values = np.concatenate(outputs)
    mask = np.asarray(((values >= 0) & (values <= 1)).all((0, anchor_axis), keepdims=True))
    return mask if (values * mask).any() and not mask.all() else None
