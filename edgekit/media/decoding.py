"""Video file decoding: BGR frames in display orientation, with their timestamps and the frames lost to damage."""

import logging
import re
from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from edgekit.arrays import BgrImage
from edgekit.errors import EdgekitError
from edgekit.media import limits
from edgekit.media.contrast import ContrastWindow
from edgekit.media.source import DEFAULT_FPS, Source, TimedFrame

log = logging.getLogger("edgekit")

# These demuxers skip damaged bytes without returning an error. Their headers between packets are under the limit.
_RESYNCING_FORMATS = ("matroska,webm", "flv")
_MAX_HEADER_BYTES = 256
_AVI_CHUNK_HEADER_BYTES = 8
_AVI_CHUNK_CODE = re.compile(rb"[\w ]{4}")
# These demuxers find frames inside any file, and would interleave the cameras of a recording or an archive.
_SCANNING_FORMATS = ("h264", "hevc", "mjpeg", "jpeg_pipe", "m4v", "mpegvideo")
_START_CODES = (b"\0\0\1", b"\0\0\0\1", b"\xff\xd8")
_THUMBNAIL = av.stream.Disposition.attached_pic
_CV2_FLIP_CODES = {(True, False): 1, (False, True): 0, (True, True): -1}


def open_video(path: Path) -> Source:
    """Return the source for the video file or pipe at `path`. A pipe can be read only once."""
    reader = _VideoReader(path)
    first_pass = reader.read_frames()
    first_frame = next(first_pass)
    pipe_passes = [chain([first_frame], first_pass)]
    if reader.video_stream_count > 1:
        log.warning(
            "Warning: %s has %d video streams, and only one is read.", path, reader.video_stream_count
        )
    if is_file := path.is_file():
        first_pass.close()

    def read_timed_frames() -> Iterator[TimedFrame]:
        if not (is_file or pipe_passes):
            raise EdgekitError(f"{path} is a pipe, and has already been read.", "Save the video to a file.")
        yield from _VideoReader(path).read_frames() if is_file else pipe_passes.pop()

    return Source(
        lambda: _require_no_lost_frames(read_timed_frames(), path),
        reader.header_frame_count or round(reader.header_duration * (reader.fps or 0)) or None,
        reader.fps,
        read_timed_frames,
        pixel_aspect=reader.pixel_aspect,
        video_pixel_count=first_frame.frame[..., 0].size,
    )


def _require_no_lost_frames(frames: Iterator[TimedFrame], path: Path) -> Iterator[BgrImage]:
    """Yield the images of `frames`, for callers that match labels to frames by position."""
    for frame, seconds, lost_count in frames:
        if lost_count:
            raise EdgekitError(
                f"{path} is damaged: frames are missing before {seconds:.2f} s.",
                "Copy it again, or fill the gap: ffmpeg -i VIDEO -fps_mode cfr repaired.mp4",
            )
        yield frame


def _has_avi_chunk_at(path: Path, offset: int) -> bool:
    """Return whether a chunk's four-character code is at byte `offset`, as it is after every intact chunk."""
    with path.open("rb") as file:
        file.seek(offset)
        return _AVI_CHUNK_CODE.fullmatch(file.read(4)) is not None


class _VideoReader:
    """One pass over a video. Frame rates may vary, so a timestamp gap counts as lost frames only next to damage."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._container, self._stream = container, stream = _open_video_stream(path)
        self._is_raw = bool(container.format.flags & av.format.Flags.no_timestamps.value)
        # FFmpeg reports an average_rate of 25 for every raw stream.
        rate = stream.codec_context.framerate if self._is_raw else stream.average_rate
        fps = float(rate or stream.guessed_rate or 0)
        self.fps = fps if limits.MIN_FPS <= fps <= limits.MAX_FPS else None
        self.pixel_aspect = Fraction(str(stream.sample_aspect_ratio or 1))
        self.video_stream_count = sum(not other.disposition & _THUMBNAIL for other in container.streams.video)
        self.header_frame_count = stream.frames
        self.header_duration = 0.0 if self._is_raw else (container.duration or 0) / av.time_base
        # AVI, and an MP4 copied from a raw stream, store no true pts: B-frames put it out of order.
        self._uses_dts = container.format.name == "avi"
        if self._uses_dts and stream.time_base:  # FFmpeg shortens a truncated AVI's duration to fit the file.
            self.header_duration = float(stream.frames * stream.time_base)
        self._period = 1 / (self.fps or DEFAULT_FPS)
        self._frame_count = 0
        self._seconds = -self._period
        self._previous_pts_dts: tuple[int, int] | None = None
        # The remaining times are in seconds on the container's clock.
        self._origin = self._latest_packet_time = 0.0
        self._first_key_time: float | None = None  # Set if the first packet is a key frame.
        self._damage_time: float | None = None  # Cleared by the first intact key frame after it.

    def read_frames(self) -> Generator[TimedFrame, None, None]:
        converter = None
        with closing(self._container):
            for frame in self._decode_frames():
                if converter is None:
                    converter = _FrameConverter(frame, self._path)
                    self.pixel_aspect **= -1 if converter.is_transposed else 1
                yield TimedFrame(converter.convert_frame(frame), *self._advance_clock(frame))
        if converter is None:
            raise _create_undecodable_error(self._path)

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        flush_packet = av.Packet()
        flush_packet.stream = self._stream
        for packet in chain(self._read_packets(), [flush_packet]):
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                frames = None
            if frames is None or packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                self._record_damage()
            yield from (frame for frame in frames or () if not self._is_late(frame))

    def _read_packets(self) -> Iterator[av.Packet]:
        """Yield the video stream's packets, then warn if the file is shorter than its header says."""
        format_ = self._container.format
        needs_start_code = (
            format_.name in _SCANNING_FORMATS and self._path.suffix[1:] not in format_.extensions
        )
        packet_count, start_time, end_time, end_offset = 0, 0.0, 0.0, 0
        packets: Iterator[av.Packet] = (packet for packet in self._container.demux() if packet.size)
        try:
            for packet in self._correct_avi_timestamps(packets) if format_.name == "avi" else packets:
                if needs_start_code and not packet_count and not bytes(packet).startswith(_START_CODES):
                    raise EdgekitError(
                        f"{self._path} has {format_.name} data in an unsupported container, such as MCAP or a ROS bag.",
                        "Extract one camera to a video file. Give a raw stream its codec's extension, such as .h264.",
                    )
                if format_.name in _RESYNCING_FORMATS and packet.pos is not None:
                    if 0 < end_offset < packet.pos - _MAX_HEADER_BYTES and self._frame_count:
                        self._damage_time = self._latest_packet_time
                    # Laced packets share one position. Side data, such as an alpha plane, follows the packet.
                    side_data_size = sum(side_data.data_size for side_data in packet.iter_sidedata())
                    end_offset = max(end_offset, packet.pos) + packet.size + side_data_size
                time_base = float(packet.time_base or 0)
                time = time_base * ((packet.dts or 0) if packet.pts is None else packet.pts)
                start_time = min(start_time, time)  # The duration includes an audio encoder's delay.
                end_time = max(end_time, time + time_base * (packet.duration or 0))
                if packet.stream is self._stream:
                    # A damaged key frame loses its flag, but a file with a frame count starts with one.
                    if not (packet_count or packet.is_discard) and (
                        packet.is_keyframe or self.header_frame_count
                    ):
                        self._first_key_time = time
                    packet_count += 1
                    self._latest_packet_time = max(self._latest_packet_time, time)
                    yield packet
        except av.FFmpegError:
            self._record_damage()
        duration = end_time - start_time
        if packet_count != self.header_frame_count and duration < self.header_duration - 2 * self._period:
            message = "Warning: %s may be truncated: it has %.2f s of data, and its header says %.2f s."
            log.warning(message, self._path, duration, self.header_duration)

    def _correct_avi_timestamps(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Yield `packets`. FFmpeg times them by counting, so after skipped bytes the time comes from the index."""
        entries = self._stream.index_entries
        entry_count = len(entries)  # FFmpeg appends entries of its own count as it reads.
        dts_offset = end_offset = 0
        has_gap = False
        for packet in packets:
            chunk_offset = (packet.pos or 0) - _AVI_CHUNK_HEADER_BYTES
            # Chunks are aligned to 2 bytes. A larger gap is damage or padding.
            if 0 < end_offset < chunk_offset - 1:
                has_gap = True
                if self._path.is_file() and not _has_avi_chunk_at(self._path, end_offset + end_offset % 2):
                    self._record_damage()
            end_offset = (packet.pos or 0) + packet.size
            if packet.stream is self._stream and packet.dts is not None:
                index = (
                    bisect_left(entries, chunk_offset, hi=entry_count, key=lambda entry: entry.pos)
                    if has_gap
                    else entry_count
                )
                if index < entry_count and entries[index].pos == chunk_offset:
                    has_gap = False
                    if entries[index].timestamp > packet.dts + dts_offset:
                        dts_offset = entries[index].timestamp - packet.dts
                        self._record_damage()
                elif has_gap and self._damage_time is not None and not packet.is_corrupt:
                    raise EdgekitError(
                        f"{self._path} is damaged, and has no index to give the numbers of the later frames.",
                        "Copy it again, or renumber the remaining frames: ffmpeg -i VIDEO repaired.mp4",
                    )
                packet.dts += dts_offset
                packet.pts = None if packet.pts is None else packet.pts + dts_offset
            yield packet

    def _advance_clock(self, frame: av.VideoFrame) -> tuple[float, int]:
        """Return the increasing time of `frame` from the first frame, and the number of frames lost before it."""
        previous_seconds = self._seconds
        time = self._read_timestamp(frame)
        if time is None:
            time = self._origin + previous_seconds + self._period
        elif not self._frame_count and self._damage_time is not None:
            self._origin = min(time, self._first_key_time or 0.0)
        elif not self._frame_count or time - self._origin <= previous_seconds:
            # The first frame, or a clock reset in concatenated files.
            self._origin = time - previous_seconds - self._period
        self._seconds = round(time - self._origin, 9)
        self._frame_count += 1
        if self._damage_time is None:
            return self._seconds, 0
        if frame.key_frame and time > self._damage_time and not frame.is_corrupt:
            self._damage_time = None
        if lost_count := max(round((self._seconds - previous_seconds) / self._period) - 1, 0):
            message = "Warning: %s is damaged: %d frames were lost between %.2f and %.2f s."
            log.warning(message, self._path, lost_count, max(previous_seconds, 0), self._seconds)
        return self._seconds, lost_count

    def _is_late(self, frame: av.VideoFrame) -> bool:
        """Return whether `frame` precedes one that was already output, as can happen after damage."""
        if self._damage_time is None or self._uses_dts or frame.key_frame or frame.pts is None:
            return False
        return self._previous_pts_dts is not None and frame.pts < self._previous_pts_dts[0]

    def _read_timestamp(self, frame: av.VideoFrame) -> float | None:
        if self._is_raw or not self._stream.time_base:
            return None
        if frame.pts is not None and frame.dts is not None:
            previous_pts, previous_dts = self._previous_pts_dts or (frame.pts, frame.dts)
            self._uses_dts |= frame.pts < previous_pts and frame.dts > previous_dts
            self._previous_pts_dts = frame.pts, frame.dts
        timestamp = frame.dts if self._uses_dts else frame.pts
        return None if timestamp is None else float(timestamp * self._stream.time_base)

    def _record_damage(self) -> None:
        # A capture that starts between key frames is intact, though its first packets cannot be decoded.
        if self._frame_count or self._first_key_time is not None:
            if self._damage_time is None:
                log.warning("Warning: %s is damaged after %.2f s.", self._path, max(self._seconds, 0))
            self._damage_time = self._latest_packet_time


class _FrameConverter:
    """Converts frames to BGR, with the size and display matrix of `first_frame`."""

    def __init__(self, first_frame: av.VideoFrame, path: Path) -> None:
        self._size = first_frame.width, first_frame.height
        limits.require_frame_size(*self._size, path)
        self._reformatter = VideoReformatter()
        self._contrast = ContrastWindow()
        # The matrix displays the stored pixel (x, y) at (a * x + c * y, b * x + d * y).
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self.is_transposed = abs(b) > abs(a)
        self._flip_code = _CV2_FLIP_CODES.get((c < 0, b < 0) if self.is_transposed else (a < 0, d < 0))

    def convert_frame(self, frame: av.VideoFrame) -> BgrImage:
        is_deep_gray = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
        converted = self._reformatter.reformat(frame, *self._size, "gray16le" if is_deep_gray else "bgr24")
        # An unconverted frame may be the decoder's reference frame, so the caller gets a copy.
        array = np.array(converted.to_ndarray()) if converted is frame else converted.to_ndarray()
        image = self._contrast.convert_to_bgr(np.ascontiguousarray(array))
        if self.is_transposed:
            image = cv2.transpose(image)
        return image if self._flip_code is None else cv2.flip(image, self._flip_code, image)


def _open_video_stream(path: Path) -> tuple[InputContainer, av.VideoStream]:
    """Return the container at `path`, and the video stream that FFmpeg ranks first."""
    options = {"max_pixels": str(limits.MAX_PIXELS)}  # Keeps probing from decoding an oversized frame.
    try:
        container = av.open(
            str(path.absolute()), options=options
        )  # An absolute path is never parsed as a URL.
    except PermissionError as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from error
    except av.FFmpegError as error:
        raise _create_undecodable_error(path) from error
    try:
        stream = container.streams.best("video")
        if (
            not isinstance(stream, av.VideoStream)
            or not stream.codec_context
            or stream.disposition & _THUMBNAIL
        ):
            raise _create_undecodable_error(path)
        limits.require_frame_size(stream.codec_context.width, stream.codec_context.height, path)
    except EdgekitError:
        container.close()
        raise
    stream.codec_context.options = {**options}
    stream.codec_context.thread_type = "AUTO"
    return container, stream


def _create_undecodable_error(path: Path) -> EdgekitError:
    return EdgekitError(
        f"No frame of {path} can be decoded: it is truncated, damaged or not a video.",
        "Copy it again, or convert it to H.264 with ffmpeg.",
    )
