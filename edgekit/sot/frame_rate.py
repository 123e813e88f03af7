"""The frame rate and the time between frames, estimated from timestamps."""

from collections import deque
from typing import NamedTuple

from edgekit.units import TimestampValidator

_INTERVAL_HISTORY_LENGTH = 9


class FrameTiming(NamedTuple):
    """`elapsed_frames` is the time since the previous frame, divided by the median frame interval.

    `fps` is the reciprocal of that interval. Without timestamps both are 1. `fps` is 0 until there are two
    distinct timestamps, so that velocities are reported as 0.
    """

    elapsed_frames: float
    fps: float


class FrameRateEstimator:
    """Uses the median of the recent frame intervals, which neither a gap nor a burst of frames changes."""

    def __init__(self) -> None:
        self._validator = TimestampValidator()
        self._previous_timestamp: float | None = None
        self._untimed_frame_count = 0
        self._intervals: deque[float] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)
        self._fps = 1.0

    def update(self, timestamp: float | None, time_lapse: bool = False) -> FrameTiming:
        """Return the timing of the next frame.

        Args:
            timestamp: The frame's time in seconds, or None for one median interval after the previous frame.
            time_lapse: Whether frames may be 8 s or more apart from the start.
        """
        if timestamp is None:
            self._untimed_frame_count += 1
            return FrameTiming(1.0, self._fps)
        frame_count = self._untimed_frame_count + 1
        timestamp = self._validator.validate(timestamp, time_lapse, frame_count)
        previous = self._previous_timestamp
        interval = 0.0 if previous is None else (timestamp - previous) / frame_count
        self._previous_timestamp = timestamp
        self._untimed_frame_count = 0
        if interval:
            self._intervals.append(interval)
        if not self._intervals:
            self._fps = 0.0
            return FrameTiming(1.0, 0.0)
        self._fps = 1 / sorted(self._intervals)[(len(self._intervals) - 1) // 2]
        return FrameTiming(interval * self._fps, self._fps)
