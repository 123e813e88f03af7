"""The crop kernel's shipped PTX, compared with OpenCV: on a GPU if there is one, and otherwise on the fake driver."""

import shutil
from contextlib import closing

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edgekit.backends.trt.cropper import Cropper
from edgekit.backends.trt.gpu import Gpu
from edgekit.crops import CropBatch, Resize, Warp, create_whole_frame_crop
from tests.backends.crop_cases import FILL, assert_matches_opencv, create_batch, create_requests

allow_function_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def cropper(has_gpu, request):
    if not has_gpu:
        if not shutil.which("cc"):
            pytest.skip("needs a GPU, or a C compiler to run PTX with")
        request.getfixturevalue("fake_driver").runs_ptx = True
    with closing(Cropper(Gpu())) as loaded:
        yield loaded


@pytest.mark.parametrize("route", ["copied", "mapped"])
@pytest.mark.parametrize("size", [(640, 480), (3840, 2160)])
def test_every_request_kind_matches_opencv(cropper, clip, size, route):
    frame = np.tile(clip[0][0], (5, 6, 1))[: size[1], : size[0]].copy()
    for name, requests in create_requests(frame, 96).items():
        assert_matches_opencv(cropper.extract(create_batch(requests), route), requests, name)


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, (3840, 2160)])
def test_every_request_kind_matches_opencv_on_photographs(cropper, data, size):
    for path in sorted((data / "stills").rglob("*.jpg"))[::400]:
        frame = cv2.imread(str(path))
        frame = cv2.resize(frame, size, interpolation=cv2.INTER_CUBIC) if size else frame
        for name, requests in create_requests(frame, 255).items():
            assert_matches_opencv(
                cropper.extract(create_batch(requests), "copied"), requests, f"{path.name}: {name}"
            )


NOISE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
rects = st.tuples(st.integers(-60, 130), st.integers(-60, 100), st.integers(1, 200), st.integers(1, 200))


@allow_function_fixtures
@given(st.lists(rects, min_size=1, max_size=5), st.tuples(st.integers(1, 40), st.integers(1, 40)))
def test_random_resizes_match_opencv_for_any_strides(cropper, source_rects, size):
    frames = NOISE, NOISE, NOISE[::-1, ::2], np.asfortranarray(NOISE), NOISE
    requests = [Resize(frame, rect, size, FILL) for frame, rect in zip(frames, source_rects, strict=False)]
    crops = create_batch(requests)
    assert np.abs(cropper.extract(crops, "copied").astype(int) - crops.extract()).max() <= 1


@allow_function_fixtures
@given(
    st.integers(-2000, 4000),
    st.integers(-2000, 3000),
    st.integers(1, 400),
    st.integers(1, 400),
    st.integers(1, 3),
)
def test_random_warps_match_opencv(cropper, x, y, step_x, step_y, samples):
    """Positions are multiples of 1/32 pixel, where every OpenCV version samples exactly."""
    crops = create_batch([Warp(NOISE, (x / 32, y / 32), (step_x / 32, step_y / 32), (20, 15), FILL, samples)])
    assert np.abs(cropper.extract(crops, "mapped").astype(int) - crops.extract()).max() <= 1


def test_padding_slots_are_zeroed_after_a_larger_batch(cropper):
    request = create_whole_frame_crop(NOISE, (16, 16))
    assert cropper.extract(create_batch([request] * 2), "copied")[1].any()
    assert not cropper.extract(CropBatch([request], (2, 16, 16, 3)), "copied")[1].any()


def test_unsupported_requests_fall_back_to_opencv(cropper):
    inner = create_whole_frame_crop(NOISE, (30, 30))
    for request in (
        create_whole_frame_crop(NOISE, (16, 16), "pillow"),
        create_whole_frame_crop(NOISE.astype(np.float32), (16, 16)),
        Warp(NOISE, (100, 50), (-2, 1), (16, 16)),
        Resize(inner, (-5, 0, 30, 30), (16, 16), FILL),
    ):
        np.testing.assert_array_equal(
            cropper.extract(create_batch([request]), "copied")[0], request.extract()
        )
