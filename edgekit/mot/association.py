"""Matching detections to tracks. Costs are negative log-likelihoods; rows are tracks and columns are detections."""

import numpy as np

from edgekit.arrays import Array
from edgekit.mot import motion
from edgekit.mot.appearance import StrangerSimilarityEstimator, calibrate_similarities
from edgekit.mot.assignment import (
    SparseCosts,
    collect_costs,
    compute_alternative_costs,
    iterate_similarities,
    solve_assignment,
)
from edgekit.mot.detections import Detections
from edgekit.mot.thresholds import MotThresholds
from edgekit.mot.track import TrackState

# The appearance cost is clipped to this magnitude, so a pair that leads by more needs no embedding.
_MAX_APPEARANCE_COST = 4.5
# Gives confirmed tracks priority over tentative ones.
_TENTATIVE_COST = 2.0
# Detectors alternate between classes such as car and truck, so a class mismatch is penalised but allowed.
_CLASS_MISMATCH_COST = 3.0


def find_candidate_pairs(
    tracks: list[TrackState],
    predicted: Array,
    detections: Detections,
    previous_detection_time: float,
    new_track_cost: float,
) -> SparseCosts:
    """Return the motion and class cost of each pair that could match. `predicted` is [len(tracks), 5, 4]."""
    was_detected = np.array([track.last_seen == previous_detection_time for track in tracks], bool)
    max_cost = new_track_cost + _MAX_APPEARANCE_COST
    chunks = motion.iterate_gated_costs(predicted, detections.boxes, max_cost, was_detected)
    pairs = collect_costs(chunks, len(tracks))
    track_classes = np.array([track.class_id for track in tracks], int)
    pairs.costs[track_classes[pairs.rows] != detections.classes[pairs.columns]] += _CLASS_MISMATCH_COST
    return pairs


def find_ambiguous_detections(pairs: SparseCosts, detection_count: int, new_track_cost: float) -> Array:
    """Return a [detection_count] mask of the detections whose match the appearance cost could change."""
    lowest_costs = np.full(detection_count, np.inf)
    np.minimum.at(lowest_costs, pairs.columns, pairs.costs)
    cost_bounds = lowest_costs + _MAX_APPEARANCE_COST
    pair_bounds = cost_bounds[pairs.columns]
    has_other_track = np.bincount(pairs.columns[pairs.costs <= pair_bounds], minlength=detection_count) > 1
    is_lowest = pairs.costs == lowest_costs[pairs.columns]
    is_contested = is_lowest & (compute_alternative_costs(pairs.rows, pairs.costs) <= pair_bounds)
    has_other_detection = np.bincount(pairs.columns[is_contested], minlength=detection_count) > 0
    may_start_track = cost_bounds > new_track_cost
    return np.isfinite(lowest_costs) & (may_start_track | has_other_track | has_other_detection)


def match_detections(
    pairs: SparseCosts,
    tracks: list[TrackState],
    embeddings: dict[int, Array],
    strangers: StrangerSimilarityEstimator,
    thresholds: MotThresholds,
) -> dict[int, int]:
    """Return the track index of each matched detection index. `embeddings` is keyed by detection index."""
    is_tentative = np.array([not track.is_confirmed for track in tracks], bool)
    costs = pairs.costs + _compute_appearance_costs(pairs, tracks, embeddings, strangers, thresholds)
    costs += _TENTATIVE_COST * is_tentative[pairs.rows]
    relative_pairs = SparseCosts(pairs.rows, pairs.columns, costs - thresholds.new_track_cost)
    return solve_assignment(relative_pairs[costs < thresholds.new_track_cost])


def match_fast_objects(
    tracks: list[TrackState], states: Array, detections: Detections, new_track_cost: float
) -> dict[int, int]:
    """Return the track index of each matched detection index, for tracks from the detector's previous frame.

    `states`, [len(tracks), 5, 4], are from `motion.predict_fast_states`. Only equal classes are matched.
    """
    max_cost = new_track_cost - _TENTATIVE_COST
    chunks = motion.iterate_gated_costs(states, detections.boxes, max_cost, np.ones(len(tracks), bool))
    pairs = collect_costs(chunks, len(tracks))
    track_classes = np.array([track.class_id for track in tracks], int)
    relative_pairs = SparseCosts(pairs.rows, pairs.columns, pairs.costs - max_cost)
    return solve_assignment(relative_pairs[track_classes[pairs.rows] == detections.classes[pairs.columns]])


def _compute_appearance_costs(
    pairs: SparseCosts,
    tracks: list[TrackState],
    embeddings: dict[int, Array],
    strangers: StrangerSimilarityEstimator,
    thresholds: MotThresholds,
) -> Array:
    """Return each pair's appearance cost, which is 0 if its track or its detection has no embedding."""
    costs = np.zeros(len(pairs.costs))
    if not embeddings:
        return costs
    track_embeddings = {
        row: track.embedding for row, track in enumerate(tracks) if track.embedding is not None
    }
    rows = _find_key_indices(track_embeddings, pairs.rows)
    columns = _find_key_indices(embeddings, pairs.columns)
    stranger_means = strangers.compute_means(tracks, thresholds.stranger_prior_count)[pairs.rows]
    blocks = iterate_similarities(np.array([*track_embeddings.values()]), np.array([*embeddings.values()]))
    for start, similarities in blocks:
        in_block = (rows >= start) & (rows < start + len(similarities)) & (columns >= 0)
        pair_similarities = similarities[rows[in_block] - start, columns[in_block]]
        calibrated = calibrate_similarities(pair_similarities, stranger_means[in_block])
        costs[in_block] = thresholds.cost_per_similarity * (thresholds.neutral_similarity - calibrated)
    return costs.clip(-_MAX_APPEARANCE_COST, _MAX_APPEARANCE_COST)


def _find_key_indices(embeddings: dict[int, Array], keys: Array) -> Array:
    """Return the index of each of `keys` in the order of `embeddings`, or -1 where it is absent."""
    indices = np.full(max([keys.max(initial=0), *embeddings]) + 1, -1)
    indices[list(embeddings)] = range(len(embeddings))
    return indices[keys]
