"""A moving camera, several classes, sparse detections, a change of frame size, and invalid input."""

import cv2
import numpy as np
import pytest

from edgekit import EdgekitError, MultiTracker
from edgekit.geometry import compute_iou

BLANK_FRAME = np.zeros((120, 320, 3), np.uint8)
PERSON, BICYCLE, CAR, TRUCK = 0, 1, 2, 7


def create_texture(seed, width, height):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def track_row_under_camera_shake(tracker, pass_transform):
    """Return the id orders of five people who are 24 pixels apart, while the camera shifts by about that much."""
    scene, ids, previous_left = create_texture(0, 400, 180), set(), 40
    for index, left in enumerate([40, 40, 40, 20, 41, 62, 40, 19]):
        boxes = [(140 + 24 * person_index - left, 70, 16, 40) for person_index in range(5)]
        frame = BLANK_FRAME if pass_transform else scene[:, left : left + 320]
        motion = [(1, 0, previous_left - left), (0, 1, 0)] if pass_transform else None
        tracks = tracker.update(frame, boxes, timestamp=index / 30, camera_motion=motion)
        ids.add(tuple(track.id for track in sorted(tracks, key=lambda track: track.box.x)))
        previous_left = left
    return ids


def test_camera_motion_is_estimated_or_passed_by_the_caller():
    assert track_row_under_camera_shake(MultiTracker(), pass_transform=False) == {(1, 2, 3, 4, 5)}
    assert track_row_under_camera_shake(MultiTracker(), pass_transform=True) == {(1, 2, 3, 4, 5)}
    assert track_row_under_camera_shake(MultiTracker(compensate_camera=False), pass_transform=False) != {
        (1, 2, 3, 4, 5)
    }


def test_a_missed_track_rolls_and_zooms_with_the_camera():
    tracker = MultiTracker()
    for index in range(9):
        tracker.update(BLANK_FRAME, [(190, 50, 20, 20)], timestamp=index / 30)
    quarter_turn = cv2.getRotationMatrix2D((160, 60), 90, 0.5)
    (track,) = tracker.update(
        BLANK_FRAME, [], timestamp=9 / 30, camera_motion=np.vstack([quarter_turn, (0, 0, 1)])
    )
    assert track.box == pytest.approx((155, 35, 10, 10))


def test_id_and_class_are_stable_when_car_and_truck_alternate_or_duplicate():
    tracker, reported = MultiTracker(), set()
    for index, classes in enumerate([[CAR], [CAR], [TRUCK], [CAR, TRUCK], [CAR], [TRUCK]] * 3):
        boxes = [(10 + 8 * index + shift, 40, 60, 30) for shift in range(len(classes))]
        tracks = tracker.update(BLANK_FRAME, boxes, [0.9, 0.6][: len(boxes)], index / 30, classes=classes)
        reported.add(tuple((track.id, track.class_id) for track in tracks))
    assert reported == {((1, CAR),)}


def test_only_people_are_embedded_and_a_bicycle_is_not_a_duplicate_of_its_rider():
    class PersonOnlyReidModel:
        def embed(self, frame, boxes):
            assert (boxes[:, 3] == 70).all()
            return np.ones((len(boxes), 1))

    tracker = MultiTracker(PersonOnlyReidModel())
    for index in range(5):
        boxes = [(50, 20, 40, 70), (48, 40, 44, 60)]
        rider, bicycle = tracker.update(BLANK_FRAME, boxes, None, index / 30, classes=[PERSON, BICYCLE])
    assert (rider.class_id, bicycle.class_id) == (PERSON, BICYCLE)
    assert rider.embedding is not None and bicycle.embedding is None


@pytest.mark.parametrize("skipped_boxes", [None, []])
@pytest.mark.parametrize("interval", [2, 8, 25])
def test_sparse_detections_give_a_box_in_every_frame_while_the_object_is_present(interval, skipped_boxes):
    tracker, counts = MultiTracker(), []
    for index in range(1, 8 * interval):
        boxes = [(100 + index / 4, 10, 40, 100)] if index <= 5 * interval else []
        boxes, scores = (boxes, [0.85] * len(boxes)) if index % interval == 0 else (skipped_boxes, None)
        tracks = tracker.update(BLANK_FRAME, boxes, scores, index / 30)
        if tracks and index >= 2 * interval:
            assert (tracks[0].id, tracks[0].box.x) == (1, pytest.approx(100 + index / 4, abs=2))
        counts.append(len(tracks))
    assert set(counts[3 * interval - 1 : 6 * interval - 1]) == {1}
    assert not any(counts[6 * interval + 6 :])


@pytest.mark.parametrize("skipped_boxes", [None, []])
@pytest.mark.parametrize(("class_id", "interval"), [(CAR, 5), (CAR, 20), (PERSON, 45)])
def test_a_static_object_keeps_its_id_across_long_detection_intervals(class_id, interval, skipped_boxes):
    tracker, ids = MultiTracker(), []
    for index in range(1, 5 * interval):
        if index % interval:
            ids += [track.id for track in tracker.update(BLANK_FRAME, skipped_boxes, timestamp=index / 10)]
        else:
            tracker.update(BLANK_FRAME, [(100, 10, 40, 50)], [0.7], index / 10, classes=[class_id])
    assert set(ids) == {1} and len(ids) >= interval - 1


def test_optical_flow_follows_a_turn_between_detections():
    tracker, background, car = (
        MultiTracker(person_class=None),
        create_texture(0, 320, 120),
        create_texture(1, 48, 30),
    )
    for index in range(20):
        x = 100 + round(40 * np.sin(index / 10))
        frame = background.copy()
        frame[40:70, x : x + 48] = car
        (track,) = tracker.update(frame, None if index else [(x, 40, 48, 30)], timestamp=index / 30)
        assert compute_iou(np.array(track.box), np.array((x, 40, 48, 30))) > 0.8


def test_periodic_false_positives_do_not_count_as_sparse_detections():
    tracker = MultiTracker()
    for index in range(2, 200):
        boxes = [(100, 10, 40, 100)] if index % 20 < 2 else []
        assert tracker.update(BLANK_FRAME, boxes, [0.4] * len(boxes), index / 30) == []


def test_the_timestamp_is_required():
    with pytest.raises(EdgekitError, match="needs the frame's timestamp"):
        MultiTracker().update(BLANK_FRAME, [(9, 9, 9, 9)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"boxes": [(0.2, 0.3, 0.1, 0.4)]}, "look normalised"),
        ({"boxes": np.full((10_001, 4), 9)}, "limit is 10000"),
        ({"classes": ["car"]}, "not a non-negative integer"),
        ({"classes": [1, 2]}, "1 boxes and 2 classes"),
        ({"camera_motion": np.zeros((2, 3))}, "affine"),
        ({"camera_motion": (3, 4)}, "affine"),
    ],
)
def test_invalid_input_is_rejected(arguments, message):
    with pytest.raises(EdgekitError, match=message):
        MultiTracker().update(BLANK_FRAME, **{"boxes": [(9, 9, 9, 9)], "timestamp": 0, **arguments})


@pytest.mark.parametrize("pass_transform", [False, True])
@pytest.mark.parametrize("interval", [1, 4])
@pytest.mark.parametrize("new_scale", [(0.5, 0.5), (3, 3), (2, 0.75)])
def test_a_change_of_frame_size_keeps_ids_and_velocities(new_scale, interval, pass_transform):
    tracker = MultiTracker()
    for index in range(24):
        scale = new_scale if index >= 14 else (1, 1)
        frame = cv2.resize(BLANK_FRAME, None, fx=scale[0], fy=scale[1])
        expected = np.array([(60 + index, 40, 20, 50), (250 - index, 60, 20, 50)]) * np.tile(scale, 2)
        transform = np.eye(2, 3) * (*scale, 1) if pass_transform and index == 14 else None
        boxes = None if index % interval else expected
        tracks = tracker.update(frame, boxes, timestamp=index / 30, camera_motion=transform)
        assert [track.id for track in tracks] == [1, 2]
        if index >= 12:
            assert compute_iou(np.array([track.box for track in tracks]), expected).min() > 0.85


def test_a_lost_track_is_recovered_after_a_change_of_frame_size():
    tracker = MultiTracker()
    for index in range(10):
        tracker.update(BLANK_FRAME, [(200, 40, 20, 50)], timestamp=index / 30)
    small_frame = BLANK_FRAME[::2, ::2]
    assert tracker.update(small_frame, [], timestamp=1) == []
    assert [track.id for track in tracker.update(small_frame, [(100, 20, 10, 25)], timestamp=1.1)] == [1]
