"""The camera's pan, roll and zoom between frames, from sparse optical flow on a thumbnail."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from edgekit.arrays import Array
from edgekit.crops import Size, create_whole_frame_crop
from edgekit.errors import EdgekitError
from edgekit.frame import FrameLike, to_frame

# The lengths below are in pixels of a thumbnail of about this area, for any frame size.
_THUMBNAIL_AREA = 288 * 162
# Each grid cell contributes one corner, so that a highly textured object cannot dominate the fit.
_CELL_SIZE = 20
# Sensor noise on a uniform surface stays below this minimum eigenvalue.
_MIN_CORNER_RESPONSE = 1e-4
_FLOW_WINDOW_SIZE = 11
_PYRAMID_LEVELS = 3
_INLIER_DISTANCE = 0.75
_MIN_INLIERS = 8
_MIN_INLIER_FRACTION = 0.25
# Inliers that span less than this fraction of the diagonal may all lie on one object.
_MIN_INLIER_SPAN = 0.35
# The camera is static if _MIN_STATIC_FRACTION of the corners move less than _STATIC_DISTANCE. That holds even if
# more corners move together, as on a passing bus.
_STATIC_DISTANCE = 0.12
_MIN_STATIC_FRACTION = 0.33
# The reference frame is kept while this fraction of the corners is static, so that a slow drift accumulates.
_KEEP_REFERENCE_FRACTION = 0.6
_MAX_ZOOM = 1.3
# Every nth corner is tracked first, without a pyramid, which is enough to detect a static camera.
_SAMPLE_STRIDE = 4
# Below this scale, resizing three channels is faster than converting the whole frame to grey.
_RESIZE_FIRST_SCALE = 0.18


class CameraMotionEstimator:
    """Estimates one camera's motion. Call `update` with each of its frames, in order."""

    def __init__(self) -> None:
        self._frame_shape: tuple[int, ...] = ()
        self._reference: Array = np.zeros((0, 0), np.uint8)
        self._corners: Array = np.zeros((0, 2), np.float32)

    def update(self, frame: FrameLike, ignored_boxes: ArrayLike = ()) -> Array | None:
        """Return the 2x3 similarity transform from the previous frame's pixels to those of `frame`.

        It is exactly the identity for a static camera. It is None on the first frame, on a frame with no
        texture, after a scene cut and after a change of size. `ignored_boxes`, [N, 4] as x, y, w, h, covers the
        objects in `frame` that may move independently.
        """
        return self.update_from_thumbnail(
            create_thumbnail(frame, _THUMBNAIL_AREA), frame.shape, ignored_boxes
        )

    def update_from_thumbnail(
        self, thumbnail: Array, frame_shape: tuple[int, ...], ignored_boxes: ArrayLike = ()
    ) -> Array | None:
        """Like `update`, for a caller that already has a grey `thumbnail` of a frame of `frame_shape`."""
        scale = np.divide(thumbnail.shape[::-1], frame_shape[1::-1])
        transform = None
        if frame_shape == self._frame_shape and len(self._corners) >= _MIN_INLIERS:
            sample = self._corners[::_SAMPLE_STRIDE].copy()
            moved, is_tracked = compute_optical_flow(self._reference, thumbnail, sample, pyramid_levels=0)
            if _compute_static_fraction(sample, moved, is_tracked) >= _KEEP_REFERENCE_FRACTION:
                return np.eye(2, 3)
            moved, is_tracked = compute_optical_flow(self._reference, thumbnail, self._corners)
            if _compute_static_fraction(self._corners, moved, is_tracked) >= _MIN_STATIC_FRACTION:
                transform = np.eye(2, 3)
            else:
                transform = _fit_transform(self._corners, moved, is_tracked, scale, thumbnail.shape)
        self._frame_shape = frame_shape
        self._reference = thumbnail
        self._corners = _find_corners(thumbnail, np.reshape(ignored_boxes, (-1, 4)) * np.tile(scale, 2))
        return transform


def validate_transform(values: ArrayLike) -> Array:
    """Return a caller's 2x3 or 3x3 affine transform as 2x3."""
    remedy = "Pass the 2x3 affine matrix from the previous frame's pixels to this frame's."
    try:
        matrix = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise EdgekitError("camera_motion is not a numeric matrix.", remedy) from error
    if matrix.shape == (3, 3) and np.allclose(matrix[2], (0, 0, 1)):
        matrix = matrix[:2]
    if matrix.shape != (2, 3) or not np.isfinite(matrix).all() or not 0.1 < compute_zoom(matrix) < 10:
        raise EdgekitError(
            f"camera_motion={values!r} is not a finite affine transform with a zoom from 0.1 to 10.", remedy
        )
    return matrix


def compute_zoom(transform: Array) -> float:
    """Return the square root of the factor by which the 2x3 `transform` scales areas."""
    return math.sqrt(abs(transform[0, 0] * transform[1, 1] - transform[0, 1] * transform[1, 0]))


def transform_boxes(boxes: Array, transform: Array) -> Array:
    """Apply the 2x3 `transform` to `boxes`, [..., 4] as x, y, w, h. They stay axis-aligned, with the same aspect."""
    centres = (boxes[..., :2] + boxes[..., 2:] / 2) @ transform[:, :2].T + transform[:, 2]
    sizes = boxes[..., 2:] * compute_zoom(transform)
    return np.concatenate([centres - sizes / 2, sizes], -1)


def create_thumbnail(frame: FrameLike, area: int) -> Array:
    """Return `frame` in grey, with at most about `area` pixels.

    Area averaging over a large frame is slow, so it is subsampled to twice the size and then halved.
    """
    size, intermediate_size = compute_thumbnail_sizes(frame, area)
    frame = to_frame(frame)
    if size[0] < _RESIZE_FIRST_SCALE * frame.shape[1] or frame.is_on_device:
        grey = cv2.cvtColor(create_whole_frame_crop(frame, intermediate_size).extract(), cv2.COLOR_BGR2GRAY)
    else:
        grey = cv2.resize(cv2.cvtColor(frame.to_bgr(), cv2.COLOR_BGR2GRAY), intermediate_size)
    return cv2.resize(grey, size)


def compute_thumbnail_sizes(frame: FrameLike, area: int) -> tuple[Size, Size]:
    """Return the size of a thumbnail of about `area` pixels, and twice that size, limited to the frame's."""
    height, width = frame.shape[:2]
    scale = min(math.sqrt(area / (height * width)), 1)
    size = math.ceil(width * scale), math.ceil(height * scale)
    return size, (min(2 * size[0], width), min(2 * size[1], height))


def compute_optical_flow(
    previous_image: Array, image: Array, points: Array, pyramid_levels: int = _PYRAMID_LEVELS
) -> tuple[Array, Array]:
    """Return the positions in `image` of `points`, [N, 2] float32, and an [N] mask of those that were tracked."""
    # Lucas-Kanade assumes constant brightness, which automatic exposure violates.
    gain = (cv2.mean(previous_image)[0] + 1) / (cv2.mean(image)[0] + 1)
    moved, status, _ = cv2.calcOpticalFlowPyrLK(
        previous_image,
        cv2.convertScaleAbs(image, alpha=gain),
        points,
        np.empty_like(points),
        winSize=(_FLOW_WINDOW_SIZE, _FLOW_WINDOW_SIZE),
        maxLevel=pyramid_levels,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03),
    )
    return moved, status.reshape(-1) == 1


def _find_corners(image: Array, ignored_boxes: Array) -> Array:
    """Return [N, 2]: the strongest corner of each cell, excluding `ignored_boxes` and the image's border."""
    margin = _FLOW_WINDOW_SIZE // 2
    response = cv2.cornerMinEigenVal(image, 5)
    top_left = ignored_boxes[:, :2]
    bounds = np.hstack([top_left - margin, top_left + ignored_boxes[:, 2:] + margin])
    for left, top, right, bottom in np.clip(bounds, 0, max(image.shape)).astype(int).tolist():
        response[top:bottom, left:right] = 0
    row_count, column_count = (max(side - 2 * margin, 0) // _CELL_SIZE for side in image.shape)
    top = (image.shape[0] - row_count * _CELL_SIZE) // 2
    left = (image.shape[1] - column_count * _CELL_SIZE) // 2
    grid = response[top : top + row_count * _CELL_SIZE, left : left + column_count * _CELL_SIZE]
    blocks = grid.reshape(row_count, _CELL_SIZE, column_count, _CELL_SIZE).swapaxes(1, 2)
    cells = blocks.reshape(row_count, column_count, _CELL_SIZE**2)
    rows, columns = np.nonzero(cells.max(2) > _MIN_CORNER_RESPONSE)
    y, x = np.divmod(cells.argmax(2)[rows, columns], _CELL_SIZE)
    return np.stack([left + columns * _CELL_SIZE + x, top + rows * _CELL_SIZE + y], 1).astype(np.float32)


def _compute_static_fraction(points: Array, moved: Array, is_tracked: Array) -> float:
    return float((is_tracked & (np.hypot(*(moved - points).T) < _STATIC_DISTANCE)).mean())


def _fit_transform(
    corners: Array, moved: Array, is_tracked: Array, scale: Array, thumbnail_shape: tuple[int, ...]
) -> Array | None:
    """Return the RANSAC similarity transform in frame pixels, or None if its inliers are too few or too close."""
    min_inliers = max(_MIN_INLIERS, _MIN_INLIER_FRACTION * len(corners))
    if is_tracked.sum() < min_inliers:
        return None
    # In OpenCV an integer coordinate is a pixel's centre. In boxes it is the pixel's top left corner.
    source, destination = ((points[is_tracked] + 0.5) / scale for points in (corners, moved))
    transform, inliers = cv2.estimateAffinePartial2D(
        source, destination, ransacReprojThreshold=_INLIER_DISTANCE / scale[0], maxIters=200
    )
    if transform is None or inliers.sum() < min_inliers:
        return None
    span = np.ptp(corners[is_tracked][inliers.reshape(-1) == 1], axis=0)
    has_valid_span = math.hypot(*span) >= _MIN_INLIER_SPAN * math.hypot(*thumbnail_shape)
    has_valid_zoom = 1 / _MAX_ZOOM < compute_zoom(transform) < _MAX_ZOOM
    return transform if has_valid_span and has_valid_zoom else None
