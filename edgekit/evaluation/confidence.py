"""Confidence intervals for scores that are means over sequences."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

CONFIDENCE_LEVEL = 0.95


def compute_confidence_interval(
    values: Sequence[float], bounds: tuple[float, float] = (0.0, 1.0)
) -> tuple[float, float] | None:
    """Return Student's t interval for the mean of `values`, clipped to `bounds`, or None for fewer than two values.

    Pass one value for each sequence, since the frames of a sequence are not independent. To compare two trackers,
    pass their differences on each sequence, with `bounds=(-1, 1)`.
    """
    count = len(values)
    if count < 2:
        return None
    mean = float(np.mean(values))
    half_width = float(stdtrit(count - 1, (1 + CONFIDENCE_LEVEL) / 2) * np.std(values, ddof=1)) / math.sqrt(
        count
    )
    return max(mean - half_width, bounds[0]), min(mean + half_width, bounds[1])
