"""The frames' timestamps, and the frames on which the detector ran."""

import math
from collections import deque

from edgekit.errors import EdgekitError
from edgekit.units import TimestampValidator

_INTERVAL_HISTORY_LENGTH = 6
# For how long empty frames count as skipped by the detector, before and after its interval is known.
_INITIAL_SKIP_SECONDS = 1.0
_MAX_SKIP_SECONDS = 10.0


class DetectionTimeline:
    """All times are in seconds, and are minus infinity until the first such frame.

    Attributes:
        current_time: The timestamp of the latest frame.
        previous_time: The timestamp of the frame before it.
        last_detection_time: The timestamp of the latest frame on which the detector ran, even with no boxes.
        previous_detection_time: The timestamp of the detector's frame before that.
    """

    def __init__(self, time_lapse: bool) -> None:
        self.current_time = self.previous_time = -math.inf
        self.last_detection_time = self.previous_detection_time = -math.inf
        self._time_lapse = time_lapse
        self._validator = TimestampValidator()
        self._last_boxes_time = -math.inf
        self._frames_since_boxes = 0
        self._frame_intervals: deque[int] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)

    @property
    def is_sparse(self) -> bool:
        """Whether the detector may be skipping frames."""
        return min(self._frame_intervals, default=math.inf) > 1

    def begin_frame(self, timestamp: float | None) -> None:
        if timestamp is None:
            raise EdgekitError(
                "update needs the frame's timestamp, in seconds.",
                "Pass timestamp=index / fps for a file, or timestamp=time.monotonic() for a live camera.",
            )
        seconds = self._validator.validate(timestamp, self._time_lapse)
        self.previous_time = self.current_time
        self.current_time = seconds

    def record_detections(self, count: int | None) -> None:
        """Record the current frame's number of boxes, or None if the detector skipped it.

        A detection file cannot mark a frame as skipped. So a frame with no boxes also counts as skipped if
        fewer frames have passed since the last boxes than in any recent interval between boxes.
        """
        self._frames_since_boxes += 1
        seconds_since_boxes = self.current_time - self._last_boxes_time
        if count:
            if seconds_since_boxes < math.inf:
                self._frame_intervals.append(self._frames_since_boxes)
            self._frames_since_boxes = 0
            self._last_boxes_time = self.current_time
            is_skipped = False
        elif count is None:
            is_skipped = True
        elif self._frame_intervals:
            is_early = self._frames_since_boxes < min(self._frame_intervals)
            is_skipped = is_early and seconds_since_boxes <= _MAX_SKIP_SECONDS
        else:
            is_skipped = seconds_since_boxes <= _INITIAL_SKIP_SECONDS
        if not is_skipped:
            self.previous_detection_time = self.last_detection_time
            self.last_detection_time = self.current_time
