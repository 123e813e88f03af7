"""Changes of the whole frame while a target is lost: camera motion, object motion and scene cuts."""

from typing import NamedTuple

import cv2
import numpy as np

from edgekit.arrays import Array
from edgekit.backends.input_checks import compute_pixel_bounds
from edgekit.camera_motion import CameraMotionEstimator, compute_thumbnail_sizes
from edgekit.crops import Resize, create_whole_frame_crop
from edgekit.frame import FrameLike
from edgekit.sot.families.target import Target
from edgekit.sot.thresholds import RecoveryThresholds

# A search needs the camera's motion only to within a fraction of the target's size.
_THUMBNAIL_AREA = 208 * 117
# The test for a blank area averages its samples in 4x4 blocks, which suppresses sensor noise.
_BLANK_SAMPLE_SIZE = 64, 64
_BLANK_AVERAGED_SIZE = 16, 16


class SceneChange(NamedTuple):
    """The change from the previous frame to this one.

    Attributes:
        transform: The camera's motion as a 2x3 matrix in frame pixels, or None if it is unknown.
        is_cut: Whether the frames show different scenes. It is False if `transform` is known.
        thumbnail: This frame, downscaled, as BGR.
        difference: The absolute difference of the grey thumbnails, after compensating for `transform`.
    """

    transform: Array | None = None
    is_cut: bool = False
    thumbnail: Array | None = None
    difference: Array | None = None


class SceneChangeDetector:
    """An update costs about as much as a search, so the tracker runs it only while a target is lost."""

    def __init__(self, thresholds: RecoveryThresholds) -> None:
        self._thresholds = thresholds
        self._camera_motion = CameraMotionEstimator()
        self._previous_grey: Array | None = None

    def update(self, frame: FrameLike) -> SceneChange:
        """Return the change from the frame of the previous call to `frame`."""
        size, intermediate_size = compute_thumbnail_sizes(frame, _THUMBNAIL_AREA)
        thumbnail = cv2.resize(create_whole_frame_crop(frame, intermediate_size).extract(), size)
        grey = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY)
        previous_grey = self._previous_grey
        self._previous_grey = grey
        transform = self._camera_motion.update_from_thumbnail(grey, frame.shape)
        if previous_grey is None or previous_grey.shape != grey.shape:
            return SceneChange(thumbnail=thumbnail)
        if transform is None:
            return SceneChange(None, self._is_cut(previous_grey, grey), thumbnail)
        thumbnail_transform = transform * (1, 1, grey.shape[1] / frame.shape[1])
        # Pixels that have just entered the frame keep their current values, so their difference is 0.
        predicted = grey.copy()
        cv2.warpAffine(previous_grey, thumbnail_transform, size, predicted, borderMode=cv2.BORDER_TRANSPARENT)
        return SceneChange(transform, False, thumbnail, cv2.absdiff(grey, predicted))

    def _is_cut(self, previous_grey: Array, grey: Array) -> bool:
        previous, current = (
            image[::3, ::3] - np.float32(cv2.mean(image)[0]) for image in (previous_grey, grey)
        )
        contrast = (np.abs(current).mean() + np.abs(previous).mean()) / 2
        threshold = self._thresholds.cut_contrast_ratio * contrast + self._thresholds.cut_noise_level
        return bool(np.abs(current - previous).mean() > threshold)


def is_search_area_blank(frame: FrameLike, target: Target, max_contrast: float) -> bool:
    """Return whether each channel spans at most `max_contrast` levels within one context side of `target`."""
    x, y = target.centre
    side = target.context
    bounds, is_visible = compute_pixel_bounds(np.array([(x - side, y - side, 2 * side, 2 * side)]), frame)
    if not is_visible[0]:
        return True
    left, top, right, bottom = bounds[0].tolist()
    samples = Resize(frame, (left, top, right - left, bottom - top), _BLANK_SAMPLE_SIZE).extract()
    averaged = cv2.resize(samples, _BLANK_AVERAGED_SIZE, interpolation=cv2.INTER_AREA)
    return bool(np.ptp(averaged, axis=(0, 1)).max() <= max_contrast)
