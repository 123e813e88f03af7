"""Timestamps, velocity, reseeding, a change of frame size, and lost_below."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgekit
from edgekit import EdgekitError
from edgekit.sot.frame_rate import FrameRateEstimator
from tests.sot.synthetic_scene import GREEN, RED, SIZE, is_tracked_at, render_scene
from tests.support import (
    format_box,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
    write_images,
    write_video,
)


def track_linear_motion(tracker, frame_indices, fps=None, speed=14):
    tracker.init(render_scene((20, 90, RED)), (20, 90, *SIZE), fps and 0.0)
    return [
        tracker.update(render_scene((20 + speed * step, 90, RED)), fps and step / fps)
        for step in frame_indices
    ]


def test_velocity_is_per_second_with_timestamps_and_per_frame_without(edgetrack):
    untimed = track_linear_motion(edgetrack, range(1, 15))
    timed = track_linear_motion(edgetrack, range(1, 15), fps=25)
    assert untimed[-1].velocity == pytest.approx((14, 0), abs=1)
    assert timed[-1].velocity == pytest.approx(np.multiply(untimed[-1].velocity, 25))
    assert [result.box for result in timed] == [result.box for result in untimed]


def test_the_search_is_extrapolated_over_dropped_frames(edgetrack):
    frame_indices = [*range(1, 10), 18]
    after_gap = track_linear_motion(edgetrack, frame_indices, fps=25)[-1]
    assert is_tracked_at(after_gap, 20 + 14 * 18, 90)
    assert after_gap.velocity == pytest.approx((14 * 25, 0), abs=25)
    assert not is_tracked_at(track_linear_motion(edgetrack, frame_indices)[-1], 20 + 14 * 18, 90)


def test_a_target_that_stopped_during_dropped_frames_is_tracked(edgetrack):
    track_linear_motion(edgetrack, range(1, 10), fps=25)
    assert is_tracked_at(edgetrack.update(render_scene((20 + 14 * 9, 90, RED)), 18 / 25), 20 + 14 * 9, 90)


@pytest.mark.parametrize(
    ("timestamp", "message"),
    [(0.5, "earlier"), (np.nan, "not a finite number"), ("2", "not a finite number")],
)
def test_an_invalid_timestamp_is_rejected_and_changes_no_state(edgetrack, timestamp, message):
    frame = render_scene((20, 90, RED))
    edgetrack.init(frame, (20, 90, *SIZE), timestamp=1)
    with pytest.raises(EdgekitError, match=message):
        edgetrack.update(frame, timestamp)
    assert is_tracked_at(edgetrack.update(frame, timestamp=1), 20, 90)


@given(st.lists(st.none() | st.integers(0, 10**6), max_size=30))
def test_non_decreasing_timestamps_give_finite_timings(intervals_microseconds):
    estimator = FrameRateEstimator()
    timestamp = 1.7e9
    for step in intervals_microseconds:
        timestamp += (step or 0) / 1e6
        timing = estimator.update(None if step is None else timestamp)
        assert np.isfinite(timing).all() and min(timing) >= 0


def test_reseed_keeps_the_id_and_the_first_template(edgetrack):
    other_id = edgetrack.add(render_scene((20, 90, RED)), (200, 20, 40, 40))
    target_id = edgetrack.add(render_scene((20, 90, RED)), (20, 90, *SIZE))
    changed_frame = render_scene((380, 150, GREEN))
    assert edgetrack.update_all(changed_frame)[target_id].lost
    result = edgetrack.reseed(id=target_id, frame=changed_frame, box=(380, 150, *SIZE))
    assert result == edgetrack.results[target_id] and result.box == (380, 150, *SIZE) and not result.lost
    for frame in (changed_frame, changed_frame, render_scene((380, 150, RED))):
        results = edgetrack.update_all(frame)
        assert list(results) == [other_id, target_id] and is_tracked_at(results[target_id], 380, 150)
    with pytest.raises(EdgekitError, match="no target 7"):
        edgetrack.reseed(7, changed_frame, (380, 150, *SIZE))


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("model", ["edgetrack", "siamfc"])
def test_the_frame_size_may_change(siamfc_int8_bundle, model, lost):
    frame = render_scene((200, 90, RED))
    with edgekit.load(siamfc_int8_bundle if model == "siamfc" else model, "onnxruntime") as tracker:
        tracker.init(frame, (200, 90, *SIZE))
        assert tracker.update(np.zeros_like(frame) if lost else frame).lost == lost
        larger_frame = cv2.resize(frame, None, fx=2, fy=2)
        assert is_tracked_at([tracker.update(larger_frame) for _ in range(4)][-1], 200, 90, zoom=2)


def test_lost_below_applies_from_the_next_frame(edgetrack):
    frame = render_scene((200, 90, RED))
    edgetrack.init(frame, (200, 90, *SIZE))
    edgetrack.lost_below = 0.99
    assert edgetrack.update(frame).lost
    edgetrack.lost_below = -1
    assert not edgetrack.update(np.zeros_like(frame)).lost


def test_track_computes_velocities_from_video_timestamps(tmp_path):
    video = write_video(tmp_path / "clip.mp4", [render_scene((20 + 5 * step, 90, RED)) for step in range(15)])
    last = run_cli_json("track", video, "--box", format_box((20, 90, *SIZE)))["results"][-1]["tracks"][0]
    assert (last["vx"], last["vy"]) == pytest.approx((5 * 30, 0), abs=20)


def test_track_warns_of_disabled_loss_detection_and_unstarted_targets(tmp_path):
    frames = write_images(tmp_path / "frames", [render_scene((20, 90, RED)), render_scene()])
    result = run_cli("track", frames, "--box", "20,90,36,86", "--box", "9,9,9,9@5", "--lost-below", -1)
    assert "ever reported as lost" in result.stderr and result.stdout.endswith(",0\n")
    assert "frame 5" in result.stderr
    assert "Nothing was tracked" in run_cli_expecting_error("track", frames, "--box", "9,9,9,9@5")
