"""Translation of a live source's address into the arguments of `cv2.VideoCapture`."""

import logging
import os
import re
from dataclasses import dataclass, field
from itertools import chain
from urllib.parse import quote

import cv2

from edgekit.errors import EdgekitError
from edgekit.jetson.board import find_board, find_missing_gstreamer_elements
from edgekit.media import limits
from edgekit.redaction import redact_address

log = logging.getLogger("edgekit")

_TIMEOUT_MS = 5000
# nvvidconv cannot give packed BGR, so the CPU drops the fourth channel.
_COPY_TO_HOST = "nvvidconv ! video/x-raw,format=BGRx"
_SINK = "videoconvert ! video/x-raw,format=BGR ! appsink drop=true max-buffers=1 sync=false"
_ADDRESS_FORMS = (
    "usb://0, /dev/video0, csi://0, rtsp://HOST/PATH or gst://PIPELINE; cameras take ?size=1280x720&fps=30."
)


@dataclass(frozen=True)
class Camera:
    """`name` is safe to print. `target` may contain a password."""

    name: str
    target: str = field(repr=False)
    api: int
    properties: dict[int, int] = field(default_factory=dict)

    def open(self) -> cv2.VideoCapture:
        if self.api == cv2.CAP_FFMPEG:
            os.environ.setdefault("OPENCV_FFMPEG_CAPTURE_OPTIONS", "rtsp_transport;tcp")
        return cv2.VideoCapture(self.target, self.api, list(chain(*self.properties.items())))


def is_live(address: str) -> bool:
    """Return whether `address` names a camera or a network stream."""
    return bool(re.match(r"(?i)[a-z]+://|/dev/video\d+", address))


def open_camera(address: str) -> tuple[Camera, cv2.VideoCapture]:
    """Return the settings for `address` and an open capture that has delivered a frame.

    On a Jetson, software decoding is the fallback: NVIDIA's GStreamer elements may be missing, and Thor's
    hardware decoder does not support MJPEG.
    """
    has_gstreamer = bool(re.search(r"GStreamer:\s*YES", cv2.getBuildInformation()))
    hardware = has_gstreamer and find_board() is not None
    preferred = parse_camera(address, hardware)
    fallback = parse_camera(address, hardware=False)
    if preferred.api == cv2.CAP_GSTREAMER and not has_gstreamer:
        raise EdgekitError(
            f"{preferred.name} needs GStreamer, and this OpenCV was built without it.",
            "Use JetPack's or the system's OpenCV; `edgekit doctor` says how.",
        )
    for camera in [preferred] if preferred == fallback else [preferred, fallback]:
        capture = camera.open()
        if capture.read()[0]:
            if camera is fallback:
                log.warning(
                    "Warning: hardware decoding of %s failed, so it is decoded on the CPU.", camera.name
                )
            return camera, capture
        capture.release()
    remedy = "Check the address, the login and the cable, and that no other program is using the camera."
    if hardware and (
        elements := [name for name in find_missing_gstreamer_elements() if name in fallback.target]
    ):
        remedy = f"GStreamer lacks {', '.join(elements)}: sudo apt install nvidia-l4t-gstreamer"
    raise EdgekitError(f"No frame came from {preferred.name}.", remedy)


def parse_camera(address: str, hardware: bool) -> Camera:
    """Return the capture settings for `address`. `hardware` selects a Jetson's decoder, through GStreamer."""
    name = redact_address(address)
    scheme = address.partition("://")[0].lower()
    timeouts = {cv2.CAP_PROP_OPEN_TIMEOUT_MSEC: _TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC: _TIMEOUT_MS}
    # Ubuntu's own OpenCV is older, and fails to open a source that is given a property it does not know.
    is_opencv_4_7 = tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 7)

    def create_pipeline(*stages: str) -> Camera:
        return Camera(name, " ! ".join(stages), cv2.CAP_GSTREAMER, timeouts if is_opencv_4_7 else {})

    if scheme == "gst":
        return create_pipeline(address[6:]) if "appsink" in address else create_pipeline(address[6:], _SINK)
    if scheme in ("rtsp", "rtsps"):
        if hardware:
            source = f"rtspsrc location={_quote_property(address)} latency=50 protocols=tcp"
            return create_pipeline(
                source, "application/x-rtp,media=video", "parsebin", "nvv4l2decoder", _COPY_TO_HOST, _SINK
            )
        # Each additional decoding thread adds one frame of latency.
        threads = {cv2.CAP_PROP_N_THREADS: 1} if is_opencv_4_7 else {}
        return Camera(name, address, cv2.CAP_FFMPEG, timeouts | threads)
    device_match = re.fullmatch(
        r"(?i)(?:usb://|csi://|/dev/video)(\d+)((?:[?&](?:size=\d+x\d+|fps=\d+|mjpeg))*)", address
    )
    if device_match is None:
        raise EdgekitError(f"{name} is not a supported source.", f"Live sources are {_ADDRESS_FORMS}")
    device_index = int(device_match[1])
    options = device_match[2].lower()
    size = re.search(r"size=(\d+)x(\d+)", options)
    rate = re.search(r"fps=(\d+)", options)
    width, height = map(int, size.groups()) if size else (1280, 720)
    limits.require_frame_size(width, height, name)
    fps = int(limits.require_frame_rate(float(rate[1]), name)) if rate else 30
    size_caps = f",width={width},height={height}"
    rate_caps = f",framerate={fps}/1"
    if scheme == "csi":
        return create_pipeline(
            f"nvarguscamerasrc sensor-id={device_index}",
            f"video/x-raw(memory:NVMM){size_caps}{rate_caps},format=NV12",
            _COPY_TO_HOST,
            _SINK,
        )
    if hardware and "mjpeg" in options:
        return create_pipeline(
            f"v4l2src device=/dev/video{device_index}",
            "image/jpeg" + (size_caps if size else "") + (rate_caps if rate else ""),
            "jpegparse",
            "nvv4l2decoder mjpeg=1",
            _COPY_TO_HOST,
            _SINK,
        )
    properties = {}
    if "mjpeg" in options:
        properties[cv2.CAP_PROP_FOURCC] = int.from_bytes(b"MJPG", "little")
    if size:
        properties[cv2.CAP_PROP_FRAME_WIDTH] = width
        properties[cv2.CAP_PROP_FRAME_HEIGHT] = height
    if rate:
        properties[cv2.CAP_PROP_FPS] = fps
    return Camera(name, f"/dev/video{device_index}", cv2.CAP_V4L2, properties)


def _quote_property(text: str) -> str:
    """Return `text` escaped and quoted as a single property value in a GStreamer pipeline."""
    escaped = re.sub(r'["\\\s]', lambda match: quote(match[0]), text)
    return f'"{escaped}"'
