"""Agreement between a network's outputs and its float outputs, for a network whose task is unknown."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgekit.arrays import Array
from edgekit.validation import detections

# Channels whose peaks are smaller than the next larger peak by this factor form a separate group.
_MAGNITUDE_GAP = 8
# Above this fraction of exact zeros, the largest channels are treated as ReLU features.
_MIN_RELU_ZERO_FRACTION = 0.2


def compute_output_agreement(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """Return 1 - MSE / variance for the worst channel group. Each argument has one output's array for each call."""
    if any(a.shape != b.shape for a, b in zip(actual, expected, strict=True)):
        return 0.0
    if detections.is_box_list(expected):
        return _compute_box_list_agreement(actual, expected)
    if len({array.shape for array in expected}) > 1:
        return _compute_r_squared(_flatten_arrays(actual), _flatten_arrays(expected))
    groups = _split_channel_groups(np.stack(actual), np.stack(expected))
    return min(_compute_r_squared(*group) for group in groups)


def _compute_box_list_agreement(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    distances = np.concatenate(
        [detections.compute_match_distances(a, b) for a, b in zip(actual, expected, strict=True)]
    )
    actual_scores = _flatten_arrays([detections.sort_scores(array) for array in actual])
    expected_scores = _flatten_arrays([detections.sort_scores(array) for array in expected])
    box_agreement = 1 - float(np.mean(np.minimum(distances, 1) ** 2))
    return min(_compute_r_squared(actual_scores, expected_scores), box_agreement)


def _split_channel_groups(actual: Array, expected: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the whole arrays, then each group of channels of similar magnitude, such as scores or pixel boxes.

    The first two axes are the call and the batch. The channel axis is the third or the last.
    """
    yield actual, expected
    for axis in {2, expected.ndim - 1} if expected.ndim > 2 and expected.size else ():
        other_axes = tuple(index for index in range(expected.ndim) if index != axis)
        peaks = np.abs(expected).max(other_axes)
        order = np.argsort(peaks)
        boundaries = np.flatnonzero(peaks[order][1:] > _MAGNITUDE_GAP * peaks[order][:-1]) + 1
        if not len(boundaries):
            continue
        # After a ReLU, a small channel is a rarely active feature, not a quantity with another unit.
        if (expected.take(order[boundaries[-1] :], axis) == 0).mean() > _MIN_RELU_ZERO_FRACTION:
            continue
        for channels in np.split(order, boundaries):
            group = expected.take(channels, axis)
            # A constant group has no variance to divide by.
            if group.min() < group.max():
                yield actual.take(channels, axis), group


def _flatten_arrays(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays])


def _compute_r_squared(actual: Array, expected: Array) -> float:
    expected = expected.astype(np.float64)
    return 1 - float(((actual - expected) ** 2).mean() / max(expected.var(), 1e-30))
