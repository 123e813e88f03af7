"""`PeopleTracker` on coloured rectangles, with a fake re-ID model that embeds their colour."""

import numpy as np
import pytest

from edgekit import EdgekitError, PeopleTracker
from edgekit.arrays import Box
from edgekit.mot import motion
from edgekit.people.tracker import Track, match_people

COLOURS = {"a": (255, 0, 0), "b": (0, 255, 0), "c": (0, 0, 255)}


class ColourReidModel:
    def embed(self, frame, boxes):
        colours = np.array([frame[int(y + h / 2), int(x + w / 2)] for x, y, w, h in boxes]) + 1.0
        return colours / np.linalg.norm(colours, axis=1, keepdims=True)


def track_scene(get_positions, timestamps, tracker=None):
    """`get_positions(timestamp)` maps names to left edges. Return the ids of each name, and the tracker."""
    tracker = tracker or PeopleTracker(ColourReidModel())
    ids = {}
    for timestamp in timestamps:
        frame, positions = np.zeros((200, 900, 3), np.uint8), get_positions(timestamp)
        for name, x in positions.items():
            frame[50:150, int(x) : int(x) + 40] = COLOURS[name]
        for track in tracker.update(
            frame, [(x, 50, 40, 100) for x in positions.values()], timestamp=timestamp
        ):
            if track.last_seen == timestamp:
                ids.setdefault(
                    min(positions, key=lambda name: abs(positions[name] - track.box.x)), set()
                ).add(track.id)
    return ids, tracker


@pytest.mark.parametrize("fps", [5, 30, 120])
def test_reid_keeps_the_ids_of_two_people_who_reverse_while_undetected(fps):
    def get_positions(timestamp):
        offset = 60 * abs(timestamp - 3)
        return {"a": 400 - offset, "b": 400 + offset} if offset > 25 else {}

    timestamps = np.arange(0, 6, 1 / fps)
    assert track_scene(get_positions, timestamps)[0] == {"a": {1}, "b": {2}}
    assert track_scene(get_positions, timestamps, PeopleTracker(None))[0] != {"a": {1}, "b": {2}}


def test_a_returning_person_keeps_their_id_and_a_new_person_gets_another():
    def get_positions(timestamp):
        if timestamp < 2:
            return {"a": 50}
        return {"c": 50, "a": 800} if timestamp >= 10 else {}

    ids, tracker = track_scene(get_positions, np.arange(0, 12, 0.1))
    assert ids == {"a": {1}, "c": {2}}
    returned = next(track for track in tracker.finish() if track.id == 1)
    assert returned.first_seen == 0 and returned.embedding.argmax() == 0


def test_dropped_frames_keep_the_ids():
    timestamps = np.sort(np.random.default_rng(0).choice(np.arange(0, 8, 1 / 30), 25, replace=False))
    assert track_scene(lambda timestamp: {"a": 10 + 80 * timestamp, "b": 100 + 80 * timestamp}, timestamps)[
        0
    ] == {"a": {1}, "b": {2}}


def test_well_separated_people_are_rarely_embedded():
    _, tracker = track_scene(
        lambda timestamp: {"a": 10 + 30 * timestamp, "b": 500 + 30 * timestamp}, np.arange(0, 10, 1 / 30)
    )
    assert tracker.embedding_count < 0.06 * tracker.detection_count


def test_started_and_ended_follow_the_limits_on_lost_tracks():
    tracker = PeopleTracker(None, memory_seconds=50, most_remembered=5)
    frame = np.zeros((200, 900, 3), np.uint8)
    started, ended = [], []
    for index in range(20):
        tracker.update(frame, [(10, 50, 40, 100)], timestamp=4.0 * index)
        started += [track.id for track in tracker.started]
        ended += [track.id for track in tracker.ended]
    assert started == list(range(1, 21)) and ended == list(range(1, 14))
    assert tracker.update(frame, [], timestamp=1000) == []
    assert [track.id for track in tracker.ended] == list(range(14, 21))


def test_two_short_predictions_equal_one_long_one():
    def predict_state(seconds, state):
        return motion.predict_states(state, np.array([seconds]), np.array([True]))

    first = motion.create_states(np.array([[0.0, 0, 40, 100]]), np.array([True]))
    state = motion.correct_states(predict_state(1, first), np.array([[30.0, 0, 40, 100]]))
    np.testing.assert_allclose(predict_state(0.5, predict_state(0.3, state)), predict_state(0.8, state))


def test_invalid_input_is_ignored_or_rejected():
    tracker, frame = PeopleTracker(None), np.zeros((200, 900, 3), np.uint8)
    assert tracker.update(frame, [(-90, 0, 40, 100), (5, 5, 0, 0)], timestamp=1) == []
    with pytest.raises(EdgekitError, match="earlier than the previous"):
        tracker.update(frame, [], timestamp=0)
    with pytest.raises(EdgekitError, match="1 boxes and 2 scores"):
        tracker.update(frame, [(5, 5, 9, 9)], [1, 1], timestamp=2)


def test_match_people_pairs_similar_tracks_one_to_one():
    def create_track(track_id, angle):
        embedding = None if angle is None else np.array([np.cos(angle), np.sin(angle)])
        return Track(track_id, Box(0, 0, 9, 9), 1.0, 0.0, 0.0, embedding)

    first = [create_track(1, None), create_track(2, 0.3), create_track(3, 0.0), create_track(4, 2.0)]
    second = [create_track(5, 1.2), create_track(6, 0.1)]
    ((left, right, similarity),) = match_people(first, second)
    assert (left.id, right.id, similarity) == (3, 6, pytest.approx(np.cos(0.1)))
    assert [(left.id, right.id) for left, right, _ in match_people(first, second, 0.65)] == [(3, 6), (4, 5)]
    assert match_people(first, []) == []
