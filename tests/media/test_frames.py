import struct
import zlib
from contextlib import closing, suppress
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit import EdgekitError
from edgekit.media import limits
from edgekit.media.frames import open_source
from edgekit.media.streams import open_stream
from edgekit.media.video import VideoWriter
from tests.support import write_images, write_video


def encode_video(path, frames, codec="mpeg4", timestamps=None, audio_seconds=0):
    with av.open(
        str(path), "w", options={"movflags": "+faststart"} if path.suffix == ".mp4" else {}
    ) as container:
        stream = container.add_stream(codec, 30, width=640, height=480, pix_fmt="yuv420p")
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for timestamp, frame in zip(timestamps or range(len(frames)), frames, strict=True):
            video_frame = av.VideoFrame.from_ndarray(frame, format="bgr24")
            video_frame.pts, video_frame.time_base = timestamp, Fraction(1, 30)
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono"
            )
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.mkv"])
def test_a_truncated_video_yields_its_frames_and_a_warning(tmp_path, caplog, clip, name):
    path = encode_video(tmp_path / name, clip[0])
    assert len(list(open_source(path))) == len(clip[0])
    assert caplog.text == ""
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert 0 < len(list(open_source(path))) < len(clip[0])
    assert "may be truncated" in caplog.text


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("long_audio.mkv", {"audio_seconds": 3}),
        ("uneven.mkv", {"timestamps": [0, 1, 2, 10, 11, 30]}),
        ("dropped.avi", {"timestamps": [0, 1, 2, 10, 11, 30]}),
    ],
)
def test_an_intact_video_with_a_wrong_header_count_gives_no_warning(tmp_path, caplog, clip, name, options):
    source = open_source(encode_video(tmp_path / name, clip[0][:6], **options))
    assert len(list(source)) == 6 < source.length
    assert caplog.text == ""


def test_a_variable_rate_video_keeps_its_timestamps(tmp_path, clip):
    timestamps = [0, 1, 2, 10, 11, 30]
    stream = open_stream(encode_video(tmp_path / "uneven.mkv", clip[0][:6], timestamps=timestamps))
    assert [captured.seconds * 30 for captured in stream.frames()] == pytest.approx(timestamps, abs=0.05)


def test_missing_empty_and_non_video_files(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video")
    for name, message in [
        ("none.mp4", "does not exist"),
        ("empty.mp4", "is empty"),
        ("text.mp4", "not a video"),
    ]:
        with pytest.raises(EdgekitError, match=message):
            open_source(tmp_path / name)
    with pytest.raises(EdgekitError, match="no images"):
        open_source(tmp_path)


def test_images_come_in_numeric_order_and_damage_is_named(tmp_path):
    directory = write_images(tmp_path / "frames", [np.full((8, 8, 3), n, np.uint8) for n in range(12)])
    (directory / "._1.png").write_bytes(b"left by macOS")
    (directory / "12.png").rename(directory / "12.PNG")
    assert [frame[0, 0, 0] for frame in open_source(directory)] == list(range(12))
    noise = np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)
    (directory / "13.jpg").write_bytes(cv2.imencode(".jpg", noise)[1].tobytes() + b"a camera's trailer")
    assert len(list(open_source(directory))) == 13
    (directory / "13.jpg").write_bytes(cv2.imencode(".jpg", noise)[1].tobytes()[:2000])
    with pytest.raises(EdgekitError, match="13.jpg is damaged"):
        list(open_source(directory))


def test_written_video_is_browser_compatible_with_odd_dimensions(tmp_path):
    path = write_video(tmp_path / "odd.mp4", [np.full((101, 75, 3), (200, 60, 30), np.uint8)] * 3)
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, container.streams.video[0].frames) == ("h264", "yuv420p", 3)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    np.testing.assert_allclose(next(iter(open_source(path)))[50, 30], (200, 60, 30), atol=4)


def test_written_video_keeps_variable_timestamps_and_the_pixel_aspect(tmp_path):
    times = np.cumsum([5] + [0.033] * 20 + [0.2] * 9 + [0.004] * 5)
    with closing(VideoWriter(tmp_path / "a.mp4", 30, Fraction(16, 11))) as writer:
        for seconds in times:
            writer.write(np.zeros((48, 64, 3), np.uint8), seconds)
    stream = open_stream(tmp_path / "a.mp4")
    assert [captured.seconds for captured in stream.frames()] == pytest.approx(times - 5, abs=1e-4)
    assert stream.pixel_aspect == Fraction(16, 11)


@pytest.mark.parametrize("fps", [limits.MIN_FPS, 30000 / 1001, limits.MAX_FPS])
def test_every_allowed_rate_can_be_written(tmp_path, fps):
    with closing(VideoWriter(tmp_path / "a.mp4", fps)) as writer:
        for _ in range(6):
            writer.write(np.zeros((48, 64, 3), np.uint8))
    times = [captured.seconds for captured in open_stream(tmp_path / "a.mp4").frames()]
    assert times == pytest.approx(np.arange(6) / fps, abs=1e-5)


GREY = np.tile(np.arange(256, dtype=np.uint8), (200, 1))


@pytest.mark.parametrize(
    ("suffix", "stored"),
    [
        ("png", 7800 + GREY.astype(np.uint16)),
        ("pgm", 16 * GREY.astype(np.uint16)),
        ("png", 257 * np.dstack([GREY] * 3).astype(np.uint16)),
        ("tiff", 21.5 + GREY.astype(np.float32) / 50),
    ],
)
def test_high_bit_depth_frames_keep_their_contrast_despite_a_stuck_pixel(tmp_path, suffix, stored):
    stored[0, 0] = 65535
    cv2.imwrite(str(tmp_path / f"1.{suffix}"), stored)
    (frame,) = open_source(tmp_path)
    assert frame.dtype == np.uint8
    np.testing.assert_allclose(frame[1:], np.dstack([GREY] * 3)[1:], atol=3)


def test_contrast_is_steady_when_a_hot_object_enters_and_resets_after_a_step(tmp_path):
    scene = 7800 + GREY.astype(np.uint16)
    hot = scene.copy()
    hot[:20, :20] += 300
    first, second, third = open_source(write_images(tmp_path / "frames", [scene, hot, scene + 2000]))
    assert np.abs(first[20:].astype(int) - second[20:]).max() <= 7
    assert np.array_equal(first, third)


@pytest.mark.parametrize("size", [(60000, 60000), (12000, 12000), (40000, 10)])
def test_an_image_that_declares_an_oversized_frame_is_rejected(tmp_path, size):
    content = bytearray(cv2.imencode(".png", GREY)[1])
    content[16:24] = struct.pack(">II", *size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "1.png").write_bytes(content)
    with pytest.raises(EdgekitError, match=r"1.png is too large.*80 megapixels"):
        list(open_source(tmp_path))


@given(st.floats())
def test_a_rate_is_rejected_or_gives_a_finite_period(fps):
    with suppress(EdgekitError):
        assert 1e-5 <= 1 / limits.require_frame_rate(fps, "--fps") <= 1000
