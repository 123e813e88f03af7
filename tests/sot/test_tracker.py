"""The tracker's interface, with an INT8 SiamFC bundle."""

import numpy as np
import pytest

import edgekit
from edgekit import EdgekitError
from edgekit.evaluation.one_pass import track_target
from edgekit.geometry import compute_iou


@pytest.fixture
def tracker(siamfc_int8_bundle):
    with edgekit.load(siamfc_int8_bundle, "onnxruntime") as loaded:
        yield loaded


def test_the_tracker_follows_the_target(tracker, clip):
    frames, ground_truth = clip
    results = list(track_target(tracker, frames, ground_truth[0]))
    assert compute_iou(np.array([result.box for result in results]), ground_truth).min() > 0.7
    assert all(0.5 < result.score <= 1 and not result.lost for result in results)


def test_batched_targets_match_individual_tracking(tracker, clip):
    frames, ground_truth = clip
    boxes = [ground_truth[0], (100, 100, 60, 90)]
    individual_results = []
    for box in boxes:
        tracker.init(frames[0], box)
        individual_results.append([tracker.update(frame) for frame in frames[1:4]][-1])
    tracker.init(frames[0], boxes[0])
    assert tracker.add(frames[0], boxes[1]) == 1
    assert [tracker.update_all(frame) for frame in frames[1:4]][-1] == dict(enumerate(individual_results))
    with pytest.raises(EdgekitError, match="update_all"):
        tracker.update(frames[4])


@pytest.mark.parametrize(("min_level", "max_level"), [(0, 0), (128, 128), (8, 13)])
def test_a_blank_frame_is_lost_and_moves_nothing(tracker, clip, min_level, max_level):
    frame = clip[0][0]
    tracker.init(frame, (280, 200, 80, 80))
    blank_frame = np.random.default_rng(0).integers(min_level, max_level + 1, frame.shape, np.uint8)
    for _ in range(3):
        result = tracker.update(blank_frame)
        assert result.lost and result.box == (280, 200, 80, 80)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ((700, 10, 20, 20), "outside the 640x480 frame"),
        ((-30, 10, 20, 20), "outside"),
        ((10, 10, 0, 20), "no area"),
        ((10, 10, 20, -5), "no area"),
        ((10, 10, np.nan, 20), "not finite"),
        ((10, 10, 1e9, 20), "twice the size"),
        ((10, 10, 20), "four numbers"),
    ],
)
def test_invalid_boxes_are_rejected(tracker, clip, box, message):
    with pytest.raises(EdgekitError, match=message):
        tracker.init(clip[0][0], box)


def test_invalid_frames_and_out_of_order_calls_are_rejected(tracker, clip):
    frame = clip[0][0]
    with pytest.raises(EdgekitError, match="no targets"):
        tracker.update(frame)
    tracker.init(frame, clip[1][0])
    for invalid_frame, message in [
        (None, "None"),
        (frame / 255, "float64"),
        (frame[..., 0], "shape"),
    ]:
        with pytest.raises(EdgekitError, match=message):
            tracker.update(invalid_frame)
    result_after_errors = tracker.update(np.asfortranarray(frame))
    tracker.init(frame, clip[1][0])
    assert tracker.update(frame) == result_after_errors
    tracker.close()
    with pytest.raises(EdgekitError, match="closed"):
        tracker.update(frame)
