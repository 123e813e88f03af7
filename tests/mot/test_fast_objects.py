"""Objects that move by their own length or more in each frame."""

import numpy as np
import pytest

from edgekit import MultiTracker

FRAME = np.zeros((720, 1280, 3), np.uint8)
SPORTS_BALL = 32


def track_balls(positions_by_frame, size, fps=30, score=0.85):
    """Return each frame's ids, from top to bottom. The first frame is empty, so no track is confirmed by it."""
    tracker = MultiTracker(compensate_camera=False)
    tracker.update(FRAME, [], timestamp=0)
    ids = []
    for index, positions in enumerate(positions_by_frame, 1):
        boxes = [(x, y, size, size) for x, y in positions]
        tracks = tracker.update(
            FRAME, boxes, [score] * len(boxes), index / fps, classes=[SPORTS_BALL] * len(boxes)
        )
        ids.append([track.id for track in sorted(tracks, key=lambda track: track.box.y)])
    return ids


@pytest.mark.parametrize("score", [0.85, 1.0])
@pytest.mark.parametrize("fps", [10, 30, 120])
@pytest.mark.parametrize(("size", "step"), [(12, 12), (12, 40), (4, 20), (30, 45)])
def test_a_fast_object_has_one_id(size, step, fps, score):
    jitter = np.random.default_rng(0).normal(0, 0.7, (20, 2))
    positions = jitter + [(20 + step * index, 100 + step * index / 3) for index in range(20)]
    assert track_balls(positions[:, None], size, fps, score)[3:] == [[1]] * 17


def test_a_thrown_ball_has_one_id():
    positions = [[(20 + 15 * index, 600 - 30 * index + 0.75 * index**2)] for index in range(40)]
    assert track_balls(positions, 12)[3:] == [[1]] * 37


def test_two_fast_objects_that_pass_each_other_keep_their_ids():
    positions = [[(100 + 20 * index, 100), (500 - 20 * index, 130)] for index in range(20)]
    assert track_balls(positions, 12)[3:] == [[1, 2]] * 17


def test_two_nearby_false_positives_are_not_confirmed_as_a_fast_object():
    assert not any(track_balls([[(100, 100)], [(130, 100)], [], []], 12, score=0.9))
