"""Annotated H.264 video, which every browser plays. OpenCV's wheels cannot encode it."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import cv2

from edgekit.arrays import Array, BgrImage, Box
from edgekit.files import create_replacement, get_temporary_path, replace_file
from edgekit.media.source import DEFAULT_FPS

if TYPE_CHECKING:
    import av

_COLORS = ((80, 220, 60), (255, 170, 40), (0, 215, 255), (230, 90, 230), (230, 230, 60), (40, 140, 255))
_LOST_COLOR = (60, 60, 255)
_BT601 = 6
# The frame interval of every common rate, NTSC's included, is an integer multiple of this.
_TIME_BASE = Fraction(1, 120_000)
# zerolatency disables look-ahead, so the encoder buffers one frame instead of dozens.
_X264_OPTIONS = {"preset": "superfast", "tune": "zerolatency", "crf": "23"}
_FRAGMENTED_MP4_OPTIONS = {
    "movflags": "empty_moov+default_base_moof",
    "frag_duration": "500000",
    "flush_packets": "1",
}


@dataclass(frozen=True)
class BoxAnnotation:
    """A box to draw, with its `label`. The track id `identity` selects the color."""

    track_id: int
    box: Box
    label: str
    lost: bool = False


def draw_annotations(frame: BgrImage, annotations: Iterable[BoxAnnotation]) -> None:
    """Draw each annotation's box and label on the BGR `frame`, in place."""
    font_scale = max(min(frame.shape[:2]) / 1000, 0.4)
    thickness = max(round(2 * font_scale), 1)
    font = cv2.FONT_HERSHEY_SIMPLEX
    for annotation in annotations:
        color = _LOST_COLOR if annotation.lost else _COLORS[annotation.track_id % len(_COLORS)]
        x, y, w, h = map(round, annotation.box)
        cv2.rectangle(frame, (x, y), (x + w, y + h), color, thickness + 1)
        (width, height), _ = cv2.getTextSize(annotation.label, font, font_scale, thickness)
        left = max(min(x - 1, frame.shape[1] - width - 4), 0)
        bottom = max(y, height + 6)
        cv2.rectangle(frame, (left, bottom - height - 6), (left + width + 4, bottom), color, -1)
        cv2.putText(
            frame,
            annotation.label,
            (left + 2, bottom - 4),
            font,
            font_scale,
            (0, 0, 0),
            thickness,
            cv2.LINE_AA,
        )


class VideoWriter:
    """Writes H.264 to `path` at `fps`. Until `close` it is fragmented MP4, which plays after a kill or a full disk."""

    def __init__(self, path: Path, fps: float | None, pixel_aspect: Fraction = Fraction(1)) -> None:
        import av

        self._path = path
        self._file = path.open("wb", buffering=0)
        self._buffer = _MuxerBuffer()
        self._container = av.open(self._buffer, "w", format="mp4", container_options=_FRAGMENTED_MP4_OPTIONS)
        self._rate = Fraction(fps or DEFAULT_FPS).limit_denominator(1001)
        self._stream = self._container.add_stream("libx264", self._rate, options=_X264_OPTIONS)
        self._codec = self._stream.codec_context
        self._codec.pix_fmt = "yuv420p"
        self._codec.colorspace = _BT601
        self._codec.time_base = self._stream.time_base = _TIME_BASE
        self._codec.sample_aspect_ratio = pixel_aspect
        self._frame_count = 0
        self._start_seconds = 0.0
        self._last_pts = -1
        self._write_failed = False

    def write(self, frame: BgrImage, seconds: float | None = None) -> None:
        """Encode the BGR `frame` at the time `seconds`. If that is None, frames are evenly spaced."""
        import av

        height, width = frame.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 needs even sides.
            frame = cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        if seconds is None:
            seconds = float(self._frame_count / self._rate)
        if not self._frame_count:
            self._start_seconds = seconds
            self._codec.height, self._codec.width = frame.shape[:2]
        yuv: Array = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
        video_frame = av.VideoFrame.from_ndarray(yuv, format="yuv420p")
        self._last_pts = max(self._last_pts + 1, round((seconds - self._start_seconds) / _TIME_BASE))
        video_frame.pts = self._last_pts
        self._mux_packets(self._stream.encode(video_frame))
        self._frame_count += 1

    def close(self) -> None:
        with self._file:
            if self._frame_count:
                self._mux_packets(self._stream.encode())
            self._container.close()
            self._flush_buffer()
        if self._frame_count and not self._write_failed and self._path.is_file():
            _defragment_video(self._path)

    def _mux_packets(self, packets: list["av.Packet"]) -> None:
        for packet in packets:
            # The muxer corrects this from the next packet's time, where there is one.
            packet.duration = max(round(1 / (self._rate * _TIME_BASE)), 1)
            self._container.mux(packet)
        self._flush_buffer()

    def _flush_buffer(self) -> None:
        """Append whole fragments or nothing, since players fail on a truncated fragment."""
        content = self._buffer.drain()
        if self._write_failed:
            return
        bytes_written = 0
        try:
            while bytes_written < len(content):
                bytes_written += self._file.write(content[bytes_written:])
        except OSError:
            self._write_failed = True
            if self._path.is_file():
                self._file.truncate(self._file.tell() - bytes_written)
            raise


class _MuxerBuffer:
    """The muxer's output since the last `drain`. It has no `seek`, so the muxer only appends."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, content: bytes) -> None:
        self._chunks.append(content)

    def drain(self) -> bytes:
        content = b"".join(self._chunks)
        self._chunks.clear()
        return content


def _defragment_video(path: Path) -> None:
    """Remux `path` with one index at the start, for seeking. Without disk space for that, it stays fragmented."""
    import av

    temporary_path = get_temporary_path(path)
    try:
        create_replacement(temporary_path, path)
        with (
            av.open(str(path.absolute())) as source,
            av.open(
                str(temporary_path.absolute()), "w", "mp4", container_options={"movflags": "+faststart"}
            ) as target,
        ):
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    target.mux(packet)
        replace_file(temporary_path, path)
    except OSError:
        pass
    finally:
        temporary_path.unlink(missing_ok=True)
