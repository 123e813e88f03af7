"""Which new person takes a lost person's id, and which detections start a track."""

import numpy as np
import pytest

from edgekit import MultiTracker, PeopleTracker

FRAME = np.zeros((300, 3000, 3), np.uint8)
FPS = 10
CAMERA_PAN = [(1, 0, 0.1), (0, 1, 0)]


class LookupReidModel:
    """Returns the embedding that `embeddings` has for a box's left edge."""

    def __init__(self, embeddings):
        self.embeddings = embeddings

    def embed(self, frame, boxes):
        return np.array([self.embeddings[x] for x, *_ in boxes])


def is_id_recovered(
    similarity, stranger_similarity=0.5, person_count=3, absence_seconds=5, height=120, camera_motion=None
):
    """Show `person_count` people, then nobody, then one elsewhere who has `similarity` to the first of them."""
    axes = np.eye(person_count + 2)
    people = np.sqrt(stranger_similarity) * axes[0] + np.sqrt(1 - stranger_similarity) * axes[2:]
    embeddings = {100 * index: embedding for index, embedding in enumerate(people)}
    boxes = [(x, 50, height / 3, height) for x in embeddings]
    embeddings[2900] = similarity * people[0] + np.sqrt(1 - similarity**2) * axes[1]
    tracker = PeopleTracker(LookupReidModel(embeddings), compensate_camera=False)
    for index in range(6 * FPS):
        tracker.update(FRAME, boxes, timestamp=index / FPS)
    for second in range(6, 6 + absence_seconds):
        tracker.update(FRAME, [], timestamp=second, camera_motion=camera_motion)
    (track,) = tracker.update(FRAME, [(2900, 50, height / 3, height)], timestamp=6 + absence_seconds)
    return track.id == 1


@pytest.mark.parametrize(
    "condition",
    [
        {"stranger_similarity": 0.7},
        {"person_count": 25},
        {"absence_seconds": 28},
        {"height": 40},
        {"camera_motion": CAMERA_PAN},
    ],
    ids=lambda condition: next(iter(condition)),
)
def test_a_less_probable_return_needs_a_higher_similarity(condition):
    def find_min_similarity(**options):
        lower, upper = 0.5, 1.0
        for _ in range(6):
            middle = (lower + upper) / 2
            lower, upper = (lower, middle) if is_id_recovered(middle, **options) else (middle, upper)
        return upper

    assert find_min_similarity() + 0.01 < find_min_similarity(**condition) < 0.95


def test_a_person_who_returns_after_five_seconds_is_recovered_unless_strangers_are_as_similar():
    assert is_id_recovered(0.82)
    assert not is_id_recovered(0.82, stranger_similarity=0.8)


def test_a_track_that_left_by_an_edge_does_not_absorb_a_person_who_enters_there():
    tracker = PeopleTracker(compensate_camera=False)
    for index in range(30):
        x = 150 - 8 * index
        tracker.update(FRAME, [(x, 50, 40, 120)] if x > 0 else [], timestamp=index / FPS)
    assert [track.id for track in tracker.update(FRAME, [(0, 50, 40, 120)], timestamp=3)] == [2]


def test_a_static_person_across_an_edge_keeps_their_id_after_a_miss():
    tracker = PeopleTracker(compensate_camera=False)
    for index in range(30):
        tracks = tracker.update(FRAME, [] if 15 < index < 29 else [(-15, 50, 40, 120)], timestamp=index / FPS)
    assert [track.id for track in tracks] == [1]


@pytest.mark.parametrize(("class_id", "frame_count", "expected_count"), [(0, 5, 1), (0, 20, 2), (24, 5, 2)])
def test_a_person_box_inside_a_tracked_person_is_confirmed_later(class_id, frame_count, expected_count):
    tracker = MultiTracker(compensate_camera=False)
    outer, inner = (100, 50, 80, 200), (120, 60, 30, 70)
    tracker.update(FRAME, [outer], timestamp=0)
    for index in range(1, frame_count + 1):
        tracks = tracker.update(FRAME, [outer, inner], [0.9, 0.8], index / FPS, classes=[0, class_id])
    assert len(tracks) == expected_count
