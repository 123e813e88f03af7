"""Single-target tracking metrics."""

import numpy as np

from edgekit.arrays import Array
from edgekit.geometry import compute_iou

_IOU_THRESHOLDS = np.linspace(0, 1, 21)
_PRECISION_PIXELS = 20
_TRUE_POSITIVE_IOU = 0.5


def compute_one_pass_scores(track: Array, truth: Array) -> dict[str, float]:
    """Return OTB's success AUC and precision at 20 pixels, over the frames where the target is present.

    `track` and `truth` are [frames, 4] as x, y, w, h in pixels. `truth` is NaN where the target is absent.
    """
    present = ~np.isnan(truth[:, 0])
    track = track[present]
    truth = truth[present]
    distance = np.linalg.norm(track[:, :2] + track[:, 2:] / 2 - truth[:, :2] - truth[:, 2:] / 2, axis=1)
    return {
        "success_auc": float((np.minimum(compute_iou(track, truth), 1)[:, None] > _IOU_THRESHOLDS).mean()),
        "precision": float((distance <= _PRECISION_PIXELS).mean()),
    }


def compute_presence_rates(track: Array, lost: Array, truth: Array) -> dict[str, float | None]:
    """Return OxUvA's true-positive and true-negative rates. The second is None if the target is never absent.

    `track` and `truth` are [frames, 4] as x, y, w, h in pixels, and `lost` is a [frames] mask.
    """
    absent = np.isnan(truth[:, 0])
    true_positives = ~lost[~absent] & (compute_iou(track[~absent], truth[~absent]) >= _TRUE_POSITIVE_IOU)
    return {
        "true_positive_rate": float(true_positives.mean()),
        "true_negative_rate": float(lost[absent].mean()) if absent.any() else None,
    }
