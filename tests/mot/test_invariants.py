"""Invariants of the multi-object tracker for any detections and timestamps."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from edgekit import PeopleTracker
from edgekit.mot import assignment, motion

FRAME = np.zeros((120, 160, 3), np.uint8)
# A coarse grid, so that boxes often overlap across frames.
detections = st.tuples(
    st.sampled_from([-15, 0, 8, 60, 66, 150]),
    st.sampled_from([0, 5, 60]),
    st.sampled_from([0, 20, 24]),
    st.sampled_from([2, 50, 56]),
    st.sampled_from([0.1, 0.5, 0.9, 1.0]),
)
sequences = st.lists(
    st.tuples(st.sampled_from([1 / 32, 1 / 32, 1 / 32, 0.25, 4]), st.lists(detections, max_size=5)),
    max_size=20,
)


class WidthReidModel:
    def embed(self, frame, boxes):
        return np.eye(2)[(np.asarray(boxes)[:, 2] > 20).astype(int)]


def run_updates(tracker, frames, start=0.0):
    timestamp = start
    for interval, rows in frames:
        timestamp += interval
        rows = np.reshape(rows, (-1, 5))
        yield timestamp, rows, tracker.update(FRAME, rows[:, :4], rows[:, 4], timestamp)


@given(sequences, st.sampled_from([None, WidthReidModel()]))
def test_each_id_starts_once_ends_once_and_is_reported_only_in_between(frames, reid):
    tracker = PeopleTracker(reid, memory_seconds=6, most_remembered=3)
    active_ids, id_count = set(), 0
    for timestamp, rows, tracks in run_updates(tracker, frames):
        for track in tracker.ended:
            active_ids.remove(track.id)
        for track in tracker.started:
            id_count += 1
            assert track.id == id_count
            active_ids.add(track.id)
        ids = [track.id for track in tracks]
        assert ids == sorted(set(ids)) and set(ids) <= active_ids
        assert sum(track.last_seen == timestamp for track in tracks) <= len(rows)
        for track in tracks:
            assert np.isfinite(track.box).all() and min(track.box.w, track.box.h) > 0
            assert track.first_seen <= track.last_seen <= timestamp
    assert sorted(track.id for track in tracker.finish()) == sorted(active_ids)


@given(sequences)
def test_tracks_do_not_depend_on_the_time_origin(frames):
    def track_boxes(start):
        return [
            [track.box for track in tracks] for *_, tracks in run_updates(PeopleTracker(None), frames, start)
        ]

    assert track_boxes(0) == track_boxes(2**30)


@given(st.integers(0, 1000), st.sampled_from([1, 6, 90]), st.sampled_from([1, assignment.MAX_PAIRS]))
def test_the_assignment_is_optimal_with_either_solver(seed, size, max_dense_pairs):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(-10, 0, (size, size)) * (rng.random((size, size)) < 2 / size)
    rows, columns = np.nonzero(matrix)
    with mock.patch.object(assignment, "MAX_PAIRS", max_dense_pairs):
        matches = assignment.solve_assignment(
            assignment.SparseCosts(rows, columns, matrix[rows, columns].astype(float))
        )
    costs = matrix[list(matches.values()), list(matches)]
    assert len(set(matches.values())) == len(matches) and (costs < 0).all()
    assert costs.sum() == matrix[linear_sum_assignment(matrix)].sum()


@given(st.integers(0, 1000), st.floats(0, 3))
def test_gating_drops_only_pairs_above_max_cost(seed, seconds):
    first, second = np.random.default_rng(seed).uniform((0, 0, 10, 20), (300, 300, 20, 40), (2, 30, 4))
    is_person = np.arange(30) % 2 == 0
    states = motion.predict_states(motion.create_states(first, is_person), np.full(30, seconds), is_person)

    def compute_entries(max_cost):
        (pairs,) = motion.iterate_gated_costs(states, second, max_cost, is_person[::-1])
        return set(zip(pairs.rows, pairs.columns, pairs.costs, strict=True))

    all_entries = compute_entries(200)
    assert len(all_entries) == 900
    assert compute_entries(14) == {(row, column, cost) for row, column, cost in all_entries if cost < 14}
