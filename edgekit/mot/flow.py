"""Object motion on the frames that the detector skips, from the median optical flow inside each box."""

import numpy as np

from edgekit.arrays import Array
from edgekit.camera_motion import compute_optical_flow, create_thumbnail
from edgekit.frame import FrameLike

_THUMBNAIL_AREA = 640 * 360
# The sample points, as fractions of a box's size. Its borders are mostly background.
_SAMPLE_GRID = np.array([(x, y) for x in (0.35, 0.5, 0.65) for y in (0.15, 0.3, 0.45, 0.6)])
_MIN_VALID_POINTS = 4
# In thumbnail pixels. A point that moves less than this relative to the background may be background.
_MIN_SHIFT = 0.2


class BoxFlowEstimator:
    def __init__(self) -> None:
        self._thumbnail: Array | None = None

    def update(self, frame: FrameLike, boxes: Array, camera_transform: Array) -> Array:
        """Return [N, 2]: each box's motion relative to the background, in pixels, or NaN where it is unknown.

        Args:
            frame: The current frame.
            boxes: [N, 4] as x, y, w, h in the frame of the previous call.
            camera_transform: The 2x3 transform from that frame's pixels to this one's.
        """
        previous = self._thumbnail
        self._thumbnail = create_thumbnail(frame, _THUMBNAIL_AREA)
        shifts = np.full((len(boxes), 2), np.nan)
        if previous is None or previous.shape != self._thumbnail.shape or not len(boxes):
            return shifts
        scale = np.divide(previous.shape[::-1], frame.shape[1::-1])
        points = boxes[:, None, :2] + _SAMPLE_GRID * boxes[:, None, 2:]
        thumbnail_points = (points * scale).reshape(-1, 2).astype(np.float32)
        moved_points, is_tracked = compute_optical_flow(previous, self._thumbnail, thumbnail_points)
        background_points = points @ camera_transform[:, :2].T + camera_transform[:, 2]
        flow = moved_points.reshape(points.shape) / scale - background_points
        is_valid = is_tracked.reshape(len(boxes), -1) & (np.linalg.norm(flow * scale, axis=2) >= _MIN_SHIFT)
        valid_counts = is_valid.sum(1)
        has_estimate = valid_counts >= _MIN_VALID_POINTS
        # NaN sorts last, so index valid_count // 2 is the median of a box's valid points.
        sorted_flow = np.sort(np.where(is_valid[..., None], flow, np.nan), 1)
        shifts[has_estimate] = sorted_flow[has_estimate, valid_counts[has_estimate] // 2]
        return shifts
