"""Search positions for a lost target, from colour and motion. A grid scan alone is too slow for a small target."""

from collections import deque

import cv2
import numpy as np

from edgekit.arrays import Array, Box
from edgekit.crops import Point, Resize, Size
from edgekit.frame import FrameLike
from edgekit.sot.scene_change import SceneChange
from edgekit.sot.thresholds import RecoveryThresholds

_HISTOGRAM_CHANNELS = [0, 1, 2]
_HISTOGRAM_BINS = [8, 8, 8]
_HISTOGRAM_RANGES = [0, 256] * 3
# Only this central fraction of each side of a box is used, since its borders include background.
_CORE_FRACTION = 0.7
_CORE_CROP_SIZE = 24, 24


class ProposalGenerator:
    """Proposes positions that move, or that have the colours of `box` in the target's first `frame`."""

    def __init__(self, frame: FrameLike, box: Box, thresholds: RecoveryThresholds) -> None:
        x, y = box.centre
        w, h = (max(round(_CORE_FRACTION * side), 1) for side in box[2:])
        core = Resize(frame, (round(x - w / 2), round(y - h / 2), w, h), _CORE_CROP_SIZE).extract()
        self._target_histogram = _compute_histogram(core)
        self._motion_level = np.float32(thresholds.proposal_motion_level)
        self._recent_positions: deque[tuple[int, int]] = deque(maxlen=thresholds.proposal_history_length)

    def propose_position(self, scene_change: SceneChange, size: Point, frame_size: Size) -> Point | None:
        """Return the best centre for a target of `size`, in frame pixels, excluding the recent proposals.

        Return None if `scene_change` has no thumbnail.
        """
        if scene_change.thumbnail is None:
            return None
        scale = np.divide(scene_change.thumbnail.shape[1::-1], frame_size)
        w, h = np.maximum(_CORE_FRACTION * scale * size, 2).round().astype(int).tolist()
        likelihood = self._compute_likelihood(scene_change.thumbnail)
        scores: Array = cv2.blur(likelihood, (w, h), borderType=cv2.BORDER_CONSTANT)
        if scene_change.difference is not None:
            scores *= cv2.blur(scene_change.difference, (w, h)) + self._motion_level
        for x, y in self._recent_positions:
            scores[max(y - h, 0) : y + h + 1, max(x - w, 0) : x + w + 1] = 0
        _, _, _, (x, y) = cv2.minMaxLoc(scores)
        self._recent_positions.append((x, y))
        return (x + 0.5) / float(scale[0]), (y + 0.5) / float(scale[1])

    def _compute_likelihood(self, image: Array) -> Array:
        """Back-project onto `image` the ratio of each colour's frequency in the target to its total frequency."""
        image_histogram = _compute_histogram(image[::2, ::2])
        ratio = self._target_histogram / (self._target_histogram + image_histogram + 1e-3)
        # Without wrap_channels=False, OpenCV reads the third axis as channels.
        table = cv2.Mat(ratio, wrap_channels=False)
        likelihood = cv2.calcBackProject([image], _HISTOGRAM_CHANNELS, table, _HISTOGRAM_RANGES, 255)
        return likelihood.astype(np.float32)


def _compute_histogram(image: Array) -> Array:
    counts = cv2.calcHist([image], _HISTOGRAM_CHANNELS, None, _HISTOGRAM_BINS, _HISTOGRAM_RANGES)
    return counts / counts.sum()
