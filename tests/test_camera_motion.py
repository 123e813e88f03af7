import cv2
import numpy as np
import pytest

from edgekit.camera_motion import CameraMotionEstimator, transform_boxes

BOXES = np.array([(40.0, 30, 50, 90), (500, 250, 60, 60)])


def create_texture(seed, width=640, height=360):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 12, width // 12, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def add_noise(frame, seed):
    return np.clip(frame + np.random.default_rng(seed).normal(0, 4, frame.shape), 0, 255).astype(np.uint8)


def warp_frame(frame, transform):
    return cv2.warpAffine(frame, transform, frame.shape[1::-1], borderMode=cv2.BORDER_REFLECT)


def estimate_transform(first, second, ignored_boxes=()):
    estimator = CameraMotionEstimator()
    assert estimator.update(first, ignored_boxes) is None
    return estimator.update(second)


@pytest.mark.parametrize(
    ("shift", "roll", "zoom", "exposure"),
    [(25, 0, 1, 1), (0, 3, 1, 1), (0, 0, 1.05, 1), (-12, -2, 0.97, 0.7)],
)
def test_pan_roll_and_zoom_are_estimated(shift, roll, zoom, exposure):
    expected = cv2.getRotationMatrix2D((320, 180), roll, zoom) + np.array([(0, 0, shift), (0, 0, shift / 2)])
    actual = estimate_transform(
        add_noise(create_texture(0), 1), add_noise(warp_frame(create_texture(0), expected) * exposure, 2)
    )
    np.testing.assert_allclose(transform_boxes(BOXES, actual), transform_boxes(BOXES, expected), atol=0.5)


def test_transform_boxes_matches_a_warped_image():
    frame = np.zeros((360, 640), np.uint8)
    frame[30:120, 40:90] = 255
    transform = np.array([(1.5, 0, 20), (0, 1.5, -10)])
    expected = cv2.boundingRect(cv2.warpAffine(frame, transform, (640, 360)))
    np.testing.assert_allclose(transform_boxes(BOXES[0], transform), expected, atol=1.1)


def test_a_static_camera_gives_the_identity_despite_a_large_moving_object():
    first, second = create_texture(0), create_texture(0)
    first[:, 100:440] = second[:, 110:450] = create_texture(1)[:, :340]
    assert estimate_transform(add_noise(first, 1), add_noise(second, 2)).tolist() == np.eye(2, 3).tolist()


def test_a_subpixel_drift_accumulates():
    estimator = CameraMotionEstimator()
    transforms = [
        estimator.update(warp_frame(create_texture(0), np.array([(1, 0, index / 8), (0, 1, 0)])))
        for index in range(41)
    ]
    assert sum(transform[0, 2] for transform in transforms[1:]) == pytest.approx(5, abs=1)


def test_ignored_boxes_are_excluded_at_any_size():
    pan = np.array([(1.0, 0, -8), (0, 1, 0)])
    first, second = create_texture(0), warp_frame(create_texture(0), pan)
    first[:, 100:540] = second[:, 110:550] = create_texture(1)[:, :440]
    assert estimate_transform(first, second)[0, 2] == pytest.approx(10, abs=1)
    assert estimate_transform(first, second, [(100, 0, 440, 360)])[0, 2] == pytest.approx(-8, abs=1)


def test_an_undetermined_transform_is_none():
    uniform_frame = np.full((360, 640, 3), 128, np.uint8)
    first, second = uniform_frame.copy(), uniform_frame.copy()
    first[100:250, 100:250] = second[100:250, 110:260] = create_texture(1)[:150, :150]
    assert estimate_transform(add_noise(uniform_frame, 1), add_noise(uniform_frame, 2)) is None
    assert estimate_transform(first, second) is None
    assert estimate_transform(create_texture(0), uniform_frame) is None
    assert all(estimate_transform(create_texture(0), create_texture(seed)) is None for seed in range(1, 9))
    assert estimate_transform(create_texture(0), create_texture(0)[:300]) is None


@pytest.mark.parametrize("shape", [(1, 1), (3, 4000), (25, 25)])
def test_frames_too_small_for_corners_give_none(shape):
    frame = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert estimate_transform(frame, frame) is None
