"""Cosine similarity, calibrated against people who are detected in the same frame and so must be different.

How similar such strangers are depends on the camera, the lighting and the person: small, blurred or dark crops
resemble each other. A calibrated similarity is 0 at the strangers' mean, and 1 for identical embeddings.
"""

import numpy as np

from edgekit.arrays import Array
from edgekit.mot.track import RunningMean, TrackState

# The stranger similarity until two people are seen together, and its weight in samples.
_INITIAL_STRANGER_SIMILARITY = 0.6
_INITIAL_SAMPLE_COUNT = 10
# Older samples decay beyond this count, so that the mean follows a change of lighting.
_MAX_SAMPLE_COUNT = 500
# Keeps the calibration finite if all embeddings are equal.
_MAX_STRANGER_SIMILARITY = 0.99


class StrangerSimilarityEstimator:
    """Estimates one video's mean similarity between different people, overall and for each track."""

    def __init__(self) -> None:
        self._video_mean = RunningMean(_MAX_SAMPLE_COUNT, _INITIAL_STRANGER_SIMILARITY, _INITIAL_SAMPLE_COUNT)

    def update(self, detected: list[TrackState], timestamp: float) -> None:
        """Add a sample for each of one frame's `detected` tracks whose embedding changed at `timestamp`."""
        updated = [track for track in detected if track.last_embedded == timestamp]
        if not updated:
            return
        embeddings = [track.embedding for track in detected if track.embedding is not None]
        if len(embeddings) < 2:
            return
        # Each unit-length embedding contributes 1 to its own dot product with the sum.
        totals = np.array([track.embedding for track in updated]) @ np.sum(embeddings, 0) - 1
        for track, similarity in zip(updated, (totals / (len(embeddings) - 1)).tolist(), strict=True):
            track.stranger_similarity.add_sample(similarity)
            self._video_mean.add_sample(similarity)

    def compute_means(self, tracks: list[TrackState], prior_count: float) -> Array:
        """Return each track's mean stranger similarity, [N], with `prior_count` samples at the video's mean."""
        own_means = np.array([track.stranger_similarity.value for track in tracks])
        counts = np.array([track.stranger_similarity.count for track in tracks])
        means = (counts * own_means + prior_count * self._video_mean.value) / (counts + prior_count)
        return np.minimum(means, _MAX_STRANGER_SIMILARITY)


def calibrate_similarities(similarities: Array, stranger_similarities: Array) -> Array:
    """Map cosine `similarities` linearly, so that `stranger_similarities` becomes 0 and 1 stays 1."""
    return (similarities - stranger_similarities) / (1 - stranger_similarities)
