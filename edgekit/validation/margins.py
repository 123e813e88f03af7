"""Arg-max margins: the gap between a decision's top two scores, divided by the noise in that gap."""

import numpy as np

from edgekit.arrays import Array

# The difference between two FP32 implementations, as a fraction of the largest score.
_FP32_NOISE_FRACTION = 3e-5
# The median absolute error is two thirds of a standard deviation, so this is over five standard deviations.
_MEDIAN_ERROR_FACTOR = 8
_PROBE_ERROR_FACTOR = 3
_MAX_MARGIN = 1000.0


def compute_margins(exact: Array, simulated: Array) -> Array:
    """Return one decision's margin on each probe. Noise can close a margin of 1, and 0 means a tie or a flip.

    Args:
        exact: The FP32 scores, as [probe, choice, option]. A threshold makes one choice for each element.
        simulated: The same scores at the variant's precision.
    """
    if exact.shape[-1] == 1:
        return np.full(len(exact), _MAX_MARGIN)
    top_two = np.argsort(-exact, -1, kind="stable")[..., :2]
    gap = _compute_gap(exact, top_two)
    error = np.abs(_compute_gap(simulated, top_two) - gap)
    noise = np.maximum(_PROBE_ERROR_FACTOR * error, _MEDIAN_ERROR_FACTOR * np.median(error))
    noise = np.maximum(noise, _FP32_NOISE_FRACTION * np.abs(exact).max(-1) + 1e-30)
    margins = np.where(simulated.argmax(-1) == top_two[..., 0], gap / noise, 0.0)
    return np.nan_to_num(margins.min(1)).clip(0, _MAX_MARGIN)


def _compute_gap(scores: Array, top_two: Array) -> Array:
    pair = np.take_along_axis(scores, top_two, -1)
    return pair[..., 0] - pair[..., 1]
