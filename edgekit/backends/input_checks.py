"""Validation of the frames and boxes that callers pass to a model."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from edgekit.arrays import Array, Box
from edgekit.backends.protocol import Backend
from edgekit.errors import EdgekitError
from edgekit.frame import DeviceImage, Frame, FrameLike, to_frame


def as_frame(frame: FrameLike, backend: Backend) -> Frame:
    """Validate a caller's `frame` and return it as a `Frame`. `backend` wraps an array that is on the GPU."""
    pixels = frame.pixels if isinstance(frame, Frame) else frame
    if not isinstance(pixels, np.ndarray) and hasattr(pixels, "__cuda_array_interface__"):
        return Frame(backend.wrap_device_array(pixels))
    require_frame(frame)
    return to_frame(frame)


def require_frame(frame: FrameLike) -> None:
    """Raise `EdgekitError` unless `frame` is a non-empty uint8 [height, width, 3] array or a `DeviceImage`."""
    if isinstance(frame, Frame):
        frame = frame.pixels
    if not isinstance(frame, np.ndarray):
        if isinstance(frame, DeviceImage):
            return
        description = "None (a failed read?)" if frame is None else f"a {type(frame).__name__}"
    elif frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or frame.size == 0:
        description = f"{frame.dtype} of shape {frame.shape}"
    else:
        return
    raise EdgekitError(
        f"A frame must be a uint8 array of height x width x 3, but this is {description}.",
        "Pass BGR frames as OpenCV reads them; cv2.cvtColor converts grey and BGRA ones.",
    )


def validate_visible_box(values: Sequence[float], frame: FrameLike) -> Box:
    """Return `values` (x, y, width, height in pixels) as a `Box`.

    Raise `EdgekitError` unless the box is finite, overlaps `frame`, and has sides from one pixel to twice the
    frame's.
    """
    remedy = "Give x, y, width, height in pixels, counted from the top left corner."
    try:
        box = Box(*map(float, values))
    except (TypeError, ValueError) as error:
        raise EdgekitError(f"A box is four numbers, but this is {values!r}.", remedy) from error
    height, width = frame.shape[:2]
    box_label = "The box " + ",".join(f"{value:g}" for value in box)
    if not all(map(math.isfinite, box)):
        raise EdgekitError(f"{box_label} is not finite.", remedy)
    if min(box.w, box.h) < 1:
        raise EdgekitError(f"{box_label} has no area: each side must be at least one pixel.", remedy)
    if min(box.x + box.w, width - box.x, box.y + box.h, height - box.y) < 1:
        raise EdgekitError(f"{box_label} lies outside the {width}x{height} frame.", remedy)
    if box.w > 2 * width or box.h > 2 * height:
        raise EdgekitError(f"{box_label} is over twice the size of the {width}x{height} frame.", remedy)
    return box


def as_boxes(boxes: ArrayLike) -> Array:
    """Return `boxes` as a float64 [N, 4] array, with N >= 0. Raise `EdgekitError` if a value is not finite."""
    remedy = "Give a list or array with one row of x, y, width, height for each box."
    try:
        values = np.asarray(boxes, np.float64)
    except (TypeError, ValueError) as error:
        raise EdgekitError("The boxes are not rows of numbers.", remedy) from error
    if values.size == 0:
        return values.reshape(0, 4)
    if values.ndim != 2 or values.shape[1] != 4:
        raise EdgekitError(f"Boxes must have shape [N, 4], but these have {list(values.shape)}.", remedy)
    if not np.isfinite(values).all():
        raise EdgekitError(f"Box {np.isfinite(values).all(1).argmin()} is not finite.", remedy)
    return values


def compute_pixel_bounds(boxes: Array, frame: FrameLike) -> tuple[Array, Array]:
    """Round `boxes` ([N, 4]: x, y, width, height in pixels) to integers, and clip them to `frame`.

    Return the bounds ([N, 4]: left, top, right, bottom), and an [N] mask of those that contain at least one pixel.
    """
    corners = np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)
    bounds = np.clip(corners.round(), 0, frame.shape[1::-1] * 2).astype(int)
    return bounds, (bounds[:, 2:] > bounds[:, :2]).all(1)
