"""Unit validation for the timestamps, score thresholds and boxes that callers pass to trackers and detectors."""

import math
from numbers import Real

import numpy as np

from edgekit.arrays import Array
from edgekit.errors import EdgekitError

# Unix time in seconds stays below this for 3,000 years. In milliseconds it exceeded it in 1973.
_MAX_TIMESTAMP = 1e11
# At 120 frames per second, timestamps in milliseconds are 8.3 apart.
_MIN_MILLISECOND_INTERVAL = 8.0
# Detectors overshoot the frame's edges, so normalised coordinates can exceed 1.
_MAX_NORMALISED_COORDINATE = 1.5


class TimestampValidator:
    """Validates one source's timestamps: they are finite, non-decreasing and in seconds."""

    def __init__(self) -> None:
        self._previous = -math.inf
        self._has_short_interval = False
        self._has_long_interval = False

    def validate(self, timestamp: float, time_lapse: bool, frame_count: int = 1) -> float:
        """Return `timestamp` as a float. A rejected timestamp leaves the validator unchanged.

        Args:
            timestamp: The frame's time, in seconds.
            time_lapse: Whether frames may be 8 s or more apart from the start.
            frame_count: The number of frames since the previous timestamp.
        """
        seconds = _convert_timestamp(timestamp)
        if seconds < self._previous:
            raise EdgekitError(
                f"timestamp={seconds} is earlier than the previous timestamp, {self._previous}.",
                "Pass non-decreasing timestamps, in seconds.",
            )
        interval = (seconds - self._previous) / frame_count
        if 0 < interval < _MIN_MILLISECOND_INTERVAL:
            self._has_short_interval = True
        elif 0 < interval < math.inf and not (time_lapse or self._has_short_interval):
            # One long interval may be a slow start-up, so only the second is an error.
            if self._has_long_interval:
                raise EdgekitError(
                    f"The timestamps are {interval:g} apart, which looks like milliseconds.",
                    "Pass timestamps in seconds. If the frames are that many seconds apart, set time_lapse=True.",
                )
            self._has_long_interval = True
        self._previous = seconds
        return seconds


def _convert_timestamp(timestamp: float) -> float:
    try:
        is_finite = math.isfinite(timestamp)
    except (TypeError, OverflowError):
        is_finite = False
    if not is_finite:
        raise EdgekitError(f"timestamp={timestamp!r} is not a finite number.", "Pass a number of seconds.")
    if timestamp > _MAX_TIMESTAMP:
        raise EdgekitError(
            f"timestamp={timestamp} looks like milliseconds, or a smaller unit.",
            "Pass timestamps in seconds.",
        )
    return float(timestamp)


def validate_score_threshold(name: str, value: float, minimum: float = 0.0) -> float:
    """Return `value` as a float if it is in `[minimum, 1]`. `name` is the parameter's name, for the error."""
    if not (isinstance(value, float | Real) and minimum <= value <= 1):
        raise EdgekitError(
            f"{name}={value!r} is not a valid score threshold.",
            f"Pass a number from {minimum:g} to 1. Divide a percentage by 100.",
        )
    return float(value)


def are_boxes_normalised(boxes: Array) -> bool:
    """Return whether `boxes`, [N, 4] as x, y, w, h, appear to be fractions of the frame size instead of pixels."""
    if not len(boxes):
        return False
    return bool(np.abs(boxes).max() <= _MAX_NORMALISED_COORDINATE and boxes[:, 2:].min(1).max() > 0)


def require_pixel_boxes(boxes: Array, frame_width: int, frame_height: int) -> None:
    """Raise an `EdgekitError` if `boxes`, [N, 4] as x, y, w, h, appear to be normalised."""
    if are_boxes_normalised(boxes):
        raise EdgekitError(
            f"The box coordinates look normalised: {boxes[0].round(3).tolist()} covers about one pixel or less.",
            f"Pass x, y, w, h in pixels: multiply x and w by {frame_width}, and y and h by {frame_height}.",
        )
