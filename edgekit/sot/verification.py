"""Appearance models that distinguish the target from similar objects."""

import math

import numpy as np

from edgekit.arrays import Array, Box
from edgekit.backends.input_checks import compute_pixel_bounds
from edgekit.crops import Resize
from edgekit.frame import FrameLike
from edgekit.reid.embedder import Embedder, compute_visible_rects
from edgekit.sot.thresholds import RecoveryThresholds

# The weight of the stored re-ID embedding, relative to that of a new one.
_REID_HISTORY_WEIGHT = 3


class AppearanceModel:
    """The target's first embedding and mean embedding, from the tracker network's own verifier."""

    def __init__(self, embedding: Array, min_update_rate: float) -> None:
        self._first = self._mean = embedding
        self._min_update_rate = min_update_rate
        self._sample_count = 1

    def compute_similarity(self, embedding: Array) -> float:
        """Return the higher cosine similarity of the unit-length `embedding` to the two, clamped to [0, 1]."""
        mean_similarity = float(embedding.dot(self._mean)) / math.sqrt(self._mean.dot(self._mean))
        return min(max(mean_similarity, float(embedding.dot(self._first)), 0.0), 1.0)

    def update(self, embedding: Array, rate: float | None = None) -> None:
        """Blend `embedding` into the mean with weight `rate`. The default is that of a running mean."""
        self._sample_count += 1
        if rate is None:
            rate = max(1 / self._sample_count, self._min_update_rate)
        self._mean = self._mean + rate * (embedding - self._mean)


class ReidVerifier:
    """The target's embedding from a re-ID model. It stores the first crop, since the model may be set later."""

    def __init__(self, frame: FrameLike, box: Box, thresholds: RecoveryThresholds) -> None:
        self._thresholds = thresholds
        self._model: Embedder | None = None
        self._embedding: Array | None = None
        self._trusted_frame_count = 0
        self._first_crop = None
        if _is_visible(frame, box):
            (rect,) = compute_visible_rects(frame, [box])
            self._first_crop = Resize(frame, rect, rect[2:]).extract()

    def set_model(self, model: Embedder | None) -> None:
        self._model = model
        self._embedding = None
        if model is not None and self._first_crop is not None:
            self._embedding = model.embed_crops([self._first_crop])[0]

    def verify_box(self, frame: FrameLike, box: Box) -> bool:
        """Return whether `box` shows the same person. Without a model, every box does."""
        return self._embedding is None or self._embed_if_matching(frame, box) is not None

    def update(self, frame: FrameLike, box: Box) -> None:
        """Count a trusted frame, and blend in the embedding of `box` once per `reid_update_interval`."""
        self._trusted_frame_count += 1
        if self._trusted_frame_count % self._thresholds.reid_update_interval or self._embedding is None:
            return
        if (embedding := self._embed_if_matching(frame, box)) is not None:
            weighted_sum = _REID_HISTORY_WEIGHT * self._embedding + embedding
            self._embedding = weighted_sum / np.linalg.norm(weighted_sum)

    def _embed_if_matching(self, frame: FrameLike, box: Box) -> Array | None:
        """Return the embedding of `box`, or None if its similarity is below `reid_similarity`."""
        if self._model is None or not _is_visible(frame, box):
            return None
        embedding = self._model.embed(frame, [box])[0]
        return embedding if embedding @ self._embedding >= self._thresholds.reid_similarity else None


def _is_visible(frame: FrameLike, box: Box) -> bool:
    _, visible = compute_pixel_bounds(np.array([box]), frame)
    return bool(visible[0])
