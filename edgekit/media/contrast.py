"""Conversion of 16-bit and floating-point frames to 8 bits. A thermal camera uses a small part of its range."""

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage

# Stuck pixels lie outside these percentiles.
_PERCENTILES = (0.1, 50, 99.9)
_SAMPLE_COUNT = 20_000
# The weight of each new frame in the window's exponential moving average. A larger one causes flicker.
_SMOOTHING_FACTOR = 0.02
# A window of fewer counts would show an empty sky's sensor noise at full contrast.
_MIN_WINDOW_COUNTS = 64
# A window under 255 counts is widened by this factor, so that a small target outside the percentiles is not clipped.
_HEADROOM = 1.5


class ContrastWindow:
    """The range of values that maps to 0..255. It is a moving average over the frames of one sequence."""

    def __init__(self) -> None:
        self._window: Array | None = None

    def convert_to_bgr(self, image: Array) -> BgrImage:
        """Return the grey or BGR `image` as BGR uint8. An 8-bit image keeps its values."""
        if image.dtype != np.uint8:
            values = np.nan_to_num(image.astype(np.float32), copy=False, posinf=0, neginf=0)
            low, high = self._update_window(values, is_integer=image.dtype.kind in "iu")
            values -= low
            values *= 255 / (high - low)
            image = np.rint(np.clip(values, 0, 255, out=values), out=values).astype(np.uint8)
        return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image

    def _update_window(self, values: Array, is_integer: bool) -> Array:
        stride = max(1, round((values.size / _SAMPLE_COUNT) ** 0.5))
        low, median, high = np.percentile(values[::stride, ::stride], _PERCENTILES).astype(float)
        min_span = np.clip(_HEADROOM * (high - low), _MIN_WINDOW_COUNTS, 255) if is_integer else 1e-6
        margin = max(min_span - (high - low), 0) / 2
        frame_window = np.array([low - margin, high + margin])
        # Reset after a step change, such as a recalibration, which would otherwise saturate many frames.
        if self._window is None or not self._window[0] <= median <= self._window[1]:
            self._window = frame_window
        self._window += _SMOOTHING_FACTOR * (frame_window - self._window)
        return self._window
