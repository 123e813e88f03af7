"""Crop requests, extracted with OpenCV."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.crops import (
    CropBatch,
    Padded,
    Planar,
    Resize,
    create_letterbox_crop,
    create_square_crop,
    create_stretched_crop,
    create_whole_frame_crop,
)

FILL = 9, 99, 199
NOISE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))
rects = st.tuples(st.integers(-150, 150), st.integers(-150, 150), st.integers(1, 200), st.integers(1, 200))


def crop_from_padded_frame(frame, rect, size):
    left, top, width, height = rect
    margin = max(width, height) + 150
    padded = cv2.copyMakeBorder(frame, *[margin] * 4, cv2.BORDER_CONSTANT, value=FILL)
    return cv2.resize(padded[top + margin :, left + margin :][:height, :width], size)


@given(rects, sizes)
def test_a_resize_equals_padding_the_whole_frame(rect, size):
    np.testing.assert_array_equal(
        Resize(NOISE, rect, size, FILL).extract(), crop_from_padded_frame(NOISE, rect, size)
    )


@pytest.mark.parametrize("centre", [(320, 240), (0, 0), (640, 480), (10.5, 470.5), (-90, 100)])
def test_a_huge_square_is_sampled_without_its_padding(clip, centre):
    request = create_square_crop(clip[0][0], centre, 1500, 255, FILL)
    pixel_errors = np.abs(
        request.extract().astype(int) - crop_from_padded_frame(clip[0][0], request.rect, request.size)
    )
    # warpAffine's weights have 5 bits before OpenCV 5.
    assert pixel_errors.max() <= 255 / 32


@given(st.floats(80, 120), st.floats(80, 120), st.floats(0.2, 5), st.floats(0.2, 5))
def test_a_stretched_crop_is_centred_to_a_fraction_of_a_pixel(x, y, step_x, step_y):
    coordinates = np.dstack([*np.meshgrid(np.arange(200) + 0.5, np.arange(200) + 0.5), np.zeros((200, 200))])
    crop = create_stretched_crop(coordinates.astype(np.float32), (x, y), (step_x, step_y), 21, FILL).extract()
    assert crop[10, 10, :2] == pytest.approx((x, y), abs=0.04)
    assert crop[20, 20, :2] - crop[10, 10, :2] == pytest.approx((10 * step_x, 10 * step_y), abs=0.04)


@given(sizes, sizes)
def test_a_letterbox_keeps_the_aspect_ratio_and_fills_one_side(frame_size, size):
    black = np.zeros((frame_size[1], frame_size[0], 3), np.uint8)
    image = create_letterbox_crop(black, size).extract()
    rows, columns = (image[:, 0, 0] == 0).sum(), (image[0, :, 0] == 0).sum()
    scale = min(size[0] / frame_size[0], size[1] / frame_size[1])
    assert (columns, rows) == pytest.approx(np.multiply(frame_size, scale), abs=1.001)
    assert (image == 114).sum() == image.size - 3 * rows * columns


@given(st.lists(rects, min_size=1, max_size=4), st.integers(0, 3))
def test_batched_crops_equal_individually_extracted_crops(source_rects, padding):
    region = Resize(NOISE, (-5, 10, 100, 100), (60, 60), FILL)
    requests = [Resize(source, rect, (16, 12), FILL) for rect in source_rects for source in (NOISE, region)]
    batch = CropBatch(requests, (len(source_rects) + padding, 2, 12, 16, 3)).extract()
    np.testing.assert_array_equal(
        batch[: len(source_rects)].reshape(-1, 12, 16, 3), [r.extract() for r in requests]
    )
    assert not batch[len(source_rects) :].any()


def test_a_canvas_without_a_fill_repeats_the_edge():
    canvas = Padded(create_whole_frame_crop(NOISE, (120, 90)), (3, 2), (130, 95)).extract()
    np.testing.assert_array_equal(canvas, np.pad(NOISE, ((2, 3), (3, 7), (0, 0)), "edge"))


@pytest.mark.parametrize(("dtype", "scale", "rgb"), [("float32", 1, False), ("float16", 1 / 255, True)])
def test_planar_crops_equal_opencv_blobs(dtype, scale, rgb):
    planar = Planar(create_whole_frame_crop(NOISE, (120, 90)), dtype, scale, rgb).extract()
    np.testing.assert_array_equal(planar, cv2.dnn.blobFromImage(NOISE, scale, swapRB=rgb)[0].astype(dtype))
