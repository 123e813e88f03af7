from unittest.mock import Mock

import cv2
import pytest

from edgekit import EdgekitError
from edgekit.jetson.board import Board
from edgekit.media import cameras
from edgekit.media.cameras import open_camera, parse_camera


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://admin:hunter2@camera/live",
        "rtsp://admin:a@b/?hunter2@camera/live",
        "rtsp://camera/live?user=admin&password=hunter2",
        "rtsp://camera/user=admin&password=hunter2&channel=1.sdp",
        "gst://rtspsrc user-pw=hunter2 location=rtsp://camera ! decodebin",
    ],
)
def test_passwords_are_not_shown(address):
    assert "hunter2" not in repr(parse_camera(address, hardware=True))


@pytest.fixture
def failing_gstreamer(monkeypatch):
    """A Jetson on which every GStreamer capture fails and every other capture succeeds."""
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "GStreamer: YES")
    monkeypatch.setattr(cameras, "find_board", lambda: Board("Thor", (39, 2, 2)))
    monkeypatch.setattr(cameras, "find_missing_gstreamer_elements", lambda: ["nvarguscamerasrc"])
    monkeypatch.setattr(
        cv2,
        "VideoCapture",
        lambda target, api, properties: Mock(read=lambda: (api != cv2.CAP_GSTREAMER, None)),
    )


@pytest.mark.parametrize(
    ("address", "api"), [("usb://0?mjpeg", cv2.CAP_V4L2), ("rtsp://camera/a", cv2.CAP_FFMPEG)]
)
def test_software_decoding_is_the_fallback(failing_gstreamer, caplog, address, api):
    assert open_camera(address)[0].api == api
    assert "decoded on the CPU" in caplog.text


def test_a_missing_gstreamer_element_is_named(failing_gstreamer):
    with pytest.raises(EdgekitError, match="lacks nvarguscamerasrc: sudo apt install nvidia-l4t-gstreamer"):
        open_camera("csi://0")


def test_an_mjpeg_camera_keeps_its_default_mode():
    assert "! image/jpeg !" in parse_camera("usb://0?mjpeg", hardware=True).target
    assert (
        "! image/jpeg,width=640,height=480 !"
        in parse_camera("usb://0?mjpeg&size=640x480", hardware=True).target
    )


def test_an_address_stays_one_value_in_a_pipeline():
    pipeline = parse_camera('rtsp://camera/a" ! filesink location=x\\', hardware=True).target
    assert pipeline.startswith('rtspsrc location="rtsp://camera/a%22%20!%20filesink%20location=x%5C" latency')
    assert "nvv4l2decoder" in pipeline


def test_addresses_are_parsed():
    assert (
        "sensor-id=1 ! video/x-raw(memory:NVMM),width=1920,height=1080,framerate=60/1"
        in parse_camera("csi://1?size=1920x1080&fps=60", True).target
    )
    assert "nvv4l2decoder mjpeg=1" in parse_camera("usb://0?mjpeg", True).target
    usb = parse_camera("/dev/video2", False)
    assert (usb.target, usb.api, usb.properties) == ("/dev/video2", cv2.CAP_V4L2, {})
    assert parse_camera("gst://videotestsrc", False).target.endswith(
        "appsink drop=true max-buffers=1 sync=false"
    )
    for invalid_address in ("csi://0 ! filesink", "usb://zero", "ftp://host/file"):
        with pytest.raises(EdgekitError, match="Live sources are"):
            parse_camera(invalid_address, True)


def test_opencv_before_4_7_gets_only_the_properties_that_it_supports(monkeypatch):
    monkeypatch.setattr(cv2, "__version__", "4.5.4")
    monkeypatch.delattr(cv2, "CAP_PROP_N_THREADS", raising=False)
    for address in ("csi://0", "gst://videotestsrc", "rtsp://camera/live", "usb://0?mjpeg"):
        assert parse_camera(address, hardware=True).properties == {}
    assert set(parse_camera("rtsp://camera/live", hardware=False).properties) == {
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC,
    }
