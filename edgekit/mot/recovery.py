"""Recovering a lost person's id by appearance. Rows are new tracks, and columns are lost ones."""

from collections.abc import Iterator

import numpy as np

from edgekit.arrays import Array
from edgekit.mot.appearance import StrangerSimilarityEstimator, calibrate_similarities
from edgekit.mot.assignment import SparseCosts, collect_costs, iterate_similarities, solve_assignment
from edgekit.mot.thresholds import MotThresholds
from edgekit.mot.track import TrackState

# A track up to _MAX_AGE_SECONDS old can take the id of one that was lost _MIN_ABSENCE_SECONDS before it began.
_MAX_AGE_SECONDS = 2.0
_MIN_ABSENCE_SECONDS = 0.5
# A similarity is multiplied by (crop height / full_crop_height) to this power, if that is below 1.
_CROP_HEIGHT_EXPONENT = 0.25


def match_lost_tracks(
    detected: list[TrackState],
    tracks: list[TrackState],
    timestamp: float,
    strangers: StrangerSimilarityEstimator,
    thresholds: MotThresholds,
) -> list[tuple[TrackState, TrackState]]:
    """Return pairs of a recently started track in `detected` and the lost one in `tracks` that it continues.

    A new track is compared at each new embedding, since its first box may show only part of the person.
    """
    new_tracks = [
        track
        for track in detected
        if track.last_embedded == timestamp and timestamp - track.first_seen <= _MAX_AGE_SECONDS
    ]
    if not new_tracks:
        return []
    lost_tracks = [
        track for track in tracks if track.is_confirmed and track.gallery and track.last_seen < timestamp
    ]
    if not lost_tracks:
        return []
    chunks = _iterate_recovery_costs(new_tracks, lost_tracks, strangers, thresholds)
    matches = solve_assignment(collect_costs(chunks, len(new_tracks)))
    pairs = sorted((row, column) for column, row in matches.items())
    return [(new_tracks[row], lost_tracks[column]) for row, column in pairs]


def _iterate_recovery_costs(
    new_tracks: list[TrackState],
    lost_tracks: list[TrackState],
    strangers: StrangerSimilarityEstimator,
    thresholds: MotThresholds,
) -> Iterator[SparseCosts]:
    """Yield in chunks the pairs whose similarity outweighs the prior odds against a return."""
    new_embeddings = np.array([track.embedding for track in new_tracks])
    lost_embeddings = np.array([track.embedding for track in lost_tracks])
    new_stranger_means = strangers.compute_means(new_tracks, thresholds.stranger_prior_count)
    lost_stranger_means = strangers.compute_means(lost_tracks, thresholds.stranger_prior_count)
    new_crop_weights = _compute_crop_weights(new_tracks, thresholds.full_crop_height)
    lost_crop_weights = _compute_crop_weights(lost_tracks, thresholds.full_crop_height)
    first_seen = np.array([track.first_seen for track in new_tracks])
    last_seen = np.array([track.last_seen for track in lost_tracks])
    camera_motion_seconds = np.array([track.camera_motion_seconds for track in lost_tracks])
    for start, similarities in iterate_similarities(new_embeddings, lost_embeddings):
        block = slice(start, start + len(similarities))
        stranger_means = (new_stranger_means[block, None] + lost_stranger_means) / 2
        crop_weights = np.minimum(new_crop_weights[block, None], lost_crop_weights)
        calibrated = crop_weights * calibrate_similarities(similarities, stranger_means)
        absence_seconds = np.maximum(first_seen[block, None] - last_seen, 0)
        is_candidate = absence_seconds > _MIN_ABSENCE_SECONDS
        candidate_counts = np.maximum(is_candidate.sum(1, keepdims=True), 1)
        costs = thresholds.cost_per_similarity * (thresholds.recovery_similarity - calibrated)
        costs += thresholds.candidate_cost * np.log(candidate_counts)
        costs += thresholds.absence_cost * np.log1p(absence_seconds)
        costs += thresholds.camera_motion_cost * np.log1p(camera_motion_seconds)
        rows, columns = np.nonzero(is_candidate & (costs < 0))
        yield SparseCosts(start + rows, columns, costs[rows, columns])


def _compute_crop_weights(tracks: list[TrackState], full_crop_height: float) -> Array:
    heights = np.array([track.crop_height.value for track in tracks])
    return np.minimum(heights / full_crop_height, 1) ** _CROP_HEIGHT_EXPONENT
