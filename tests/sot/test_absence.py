"""The included tracker reports an absent target as lost, and recovers only that target."""

import numpy as np
import pytest

import edgekit
from tests.bundle.released import extract_format_1_edgetrack
from tests.sot.synthetic_scene import DARK_RED, GREEN, RED, SIZE, WIDTH, is_tracked_at, render_scene

OFF_FRAME_X = 999


def track_positions(tracker, x_positions, *distractors):
    return [tracker.update(render_scene((x, 90, RED), *distractors)) for x in x_positions]


@pytest.mark.parametrize("colour", [GREEN, DARK_RED])
def test_after_an_exit_only_the_target_is_recovered(edgetrack, colour):
    distractor = 300, 150, colour
    edgetrack.init(render_scene((400, 90, RED), distractor), (400, 90, *SIZE))
    track_positions(edgetrack, range(404, WIDTH + 8, 4), distractor)
    assert all(result.lost for result in track_positions(edgetrack, [OFF_FRAME_X] * 50, distractor))
    assert is_tracked_at(track_positions(edgetrack, range(WIDTH, 399, -4), distractor)[-1], 400, 90)


def test_another_person_at_the_same_position_is_rejected(edgetrack):
    edgetrack.init(render_scene((200, 90, RED)), (200, 90, *SIZE))
    track_positions(edgetrack, [200] * 5)
    assert all(edgetrack.update(render_scene((200, 90, GREEN))).lost for _ in range(10))
    assert is_tracked_at(track_positions(edgetrack, [200] * 5)[-1], 200, 90)


@pytest.mark.parametrize("grey_level", [0, 128, 255])
def test_a_lost_box_is_stationary_on_blank_frames(edgetrack, grey_level):
    scene = render_scene((200, 90, RED), (380, 120, DARK_RED))
    edgetrack.init(scene, (200, 90, *SIZE))
    edgetrack.update(scene)
    blank_results = [edgetrack.update(np.full_like(scene, grey_level)) for _ in range(30)]
    assert all(result.lost for result in blank_results)
    assert blank_results[-1].box == pytest.approx((200, 90, *SIZE), abs=15)
    assert is_tracked_at([edgetrack.update(scene) for _ in range(6)][-1], 200, 90)


def test_the_expected_position_moves_with_the_camera(edgetrack):
    edgetrack.init(render_scene((300, 90, RED)), (300, 90, *SIZE))
    track_positions(edgetrack, [300] * 10)
    results = [edgetrack.update(render_scene(pan=pan)) for pan in range(0, 201, 10)]
    assert results[-1].lost and results[-1].box.x == pytest.approx(100, abs=10)


def test_an_exit_is_detected_without_a_verifier(tmp_path):
    distractor = 300, 150, GREEN
    with edgekit.load(extract_format_1_edgetrack(tmp_path), "onnxruntime") as tracker:
        tracker.init(render_scene((420, 90, RED), distractor), (420, 90, *SIZE))
        track_positions(tracker, range(426, WIDTH + 12, 6), distractor)
        assert all(result.lost for result in track_positions(tracker, [OFF_FRAME_X] * 20, distractor))


def test_a_small_distant_target_is_recovered_within_ten_frames(edgetrack):
    def render_large_frame(*positions):
        frame = np.tile(render_scene(), (4, 4, 1))
        for x, y in positions:
            frame[y - 90 : y + 180, x - 200 : x + 280] = render_scene((200, 90, RED))
        return frame

    edgetrack.init(render_large_frame((200, 90)), (200, 90, *SIZE))
    edgetrack.update(render_large_frame((200, 90)))
    assert all(edgetrack.update(render_large_frame()).lost for _ in range(5))
    assert is_tracked_at(
        [edgetrack.update(render_large_frame((1640, 900))) for _ in range(10)][-1], 1640, 900
    )
