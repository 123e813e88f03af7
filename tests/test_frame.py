"""`Frame`, and the lifetime of its upload."""

from unittest import mock

import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.crops import compute_mean_colour, create_letterbox_crop, create_stretched_crop
from edgekit.frame import DeviceImage, Frame, to_frame, unchanged

PIXELS = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)


def test_a_frame_gives_the_same_crops_as_its_bare_array():
    def extract_crops(frame):
        warp = create_stretched_crop(frame, (5, 5), (1.5, 2), 32, compute_mean_colour(frame))
        return [warp.extract(), create_letterbox_crop(frame, (32, 32)).extract()]

    np.testing.assert_equal(extract_crops(Frame(PIXELS)), extract_crops(PIXELS))


def test_an_unknown_pixel_format_is_rejected():
    with pytest.raises(EdgekitError, match="pixel_format='cmyk'"):
        Frame(PIXELS, "cmyk")


def test_a_device_image_is_downloaded_once():
    image = mock.Mock(DeviceImage, **{"download.return_value": PIXELS})
    frame = Frame(image)
    assert frame.to_bgr() is frame.to_bgr() is PIXELS
    image.download.assert_called_once()


def test_an_error_in_an_unchanged_block_releases_the_upload():
    upload = mock.Mock()
    with pytest.raises(KeyError), unchanged(PIXELS):
        to_frame(PIXELS).upload_slot.put(upload)
        upload.release.assert_not_called()
        raise KeyError
    upload.release.assert_called_once()
    assert to_frame(PIXELS).upload_slot is None


def test_an_upload_that_completes_after_its_block_is_released():
    upload = mock.Mock()
    with unchanged(PIXELS):
        slot = to_frame(PIXELS).upload_slot
    slot.put(upload)
    upload.release.assert_called_once()
    assert slot.take() is None
