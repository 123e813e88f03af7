"""Video decoding: damaged, truncated, raw, rotated, piped and thermal files."""

import os
import sys
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from edgekit import EdgekitError
from edgekit.media.frames import open_source
from edgekit.media.streams import open_stream

FRAME_COUNT = 90
TEXTURE = np.random.default_rng(0).integers(0, 255, (48 + 2 * FRAME_COUNT, 64, 3), np.uint8)


def get_test_frame(index):
    return TEXTURE[index : index + 48]


def encode_video(
    path, rate=30, codec="libx264", timestamps=range(FRAME_COUNT), configure_stream=lambda stream: None
):
    with av.open(str(path), "w") as container:
        options = {"g": "10", "crf": "10"} if codec == "libx264" else {"g": "10"}
        pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = container.add_stream(codec, rate, options, width=64, height=48, pix_fmt=pixel_format)
        configure_stream(stream)
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(get_test_frame(index), format="bgr24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_stream(path):
    stream = open_stream(path)
    return list(stream.frames()), stream


@pytest.mark.parametrize(
    "name", ["a.mp4", "a.mov", "a.mkv", "a.ts", "a.avi", "a.flv", "raw.h264", "raw.hevc", "a.mpg", "a.wmv"]
)
def test_an_intact_file_yields_every_frame_at_its_time_and_no_warning(tmp_path, caplog, name):
    codec = {"raw.hevc": "libx265", "a.mpg": "mpeg2video", "a.wmv": "wmv2"}.get(name, "libx264")
    frames, stream = read_stream(encode_video(tmp_path / name, 50, codec))
    assert [captured.seconds for captured in frames] == pytest.approx(np.arange(FRAME_COUNT) / 50, abs=1e-3)
    assert (stream.fps, stream.dropped, caplog.text) == (50, 0, "")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_variable_frame_rate_is_not_reported_as_damage(tmp_path, caplog, name):
    timestamps = [*range(20), *range(26, 140, 6)]
    frames, stream = read_stream(encode_video(tmp_path / name, timestamps=timestamps))
    assert [captured.seconds * 30 for captured in frames] == pytest.approx(timestamps, abs=0.05)
    assert (stream.dropped, caplog.text) == (0, "")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv", "a.avi"])
def test_lost_frames_are_reported_and_shift_no_later_time(tmp_path, caplog, name):
    path = encode_video(tmp_path / name)
    intact = list(open_source(path))
    content = bytearray(path.read_bytes())
    start, length = (len(content) * percent // 100 // 188 * 188 for percent in (40, 15))
    content[start : start + length] = bytes(length)
    path.write_bytes(content)
    frames, stream = read_stream(path)
    assert stream.dropped == FRAME_COUNT - len(frames) > 0
    assert "is damaged" in caplog.text and "lost" in caplog.text
    for captured in frames[-10:]:
        assert np.array_equal(captured.frame, intact[captured.index])
        assert captured.index == round(captured.seconds * 30)
    with pytest.raises(EdgekitError, match="frames are missing"):
        list(open_source(path))


@pytest.mark.parametrize("codec", ["mjpeg", "mpeg4"])
def test_an_avi_without_an_index_is_rejected_after_damage_but_not_after_truncation(tmp_path, codec):
    path = encode_video(tmp_path / "a.avi", codec=codec, timestamps=[*range(5), *range(9, 94)])
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 3 // 4])
    assert len(read_stream(path)[0]) > FRAME_COUNT // 3
    path.write_bytes(content[: len(content) * 4 // 10] + content[len(content) // 2 :])
    with pytest.raises(EdgekitError, match="no index"):
        read_stream(path)


def test_a_capture_that_starts_between_key_frames_is_not_damaged(tmp_path, caplog):
    path = encode_video(tmp_path / "late.ts")
    content = path.read_bytes()
    path.write_bytes(content[len(content) // 6 // 188 * 188 :])
    frames, stream = read_stream(path)
    assert FRAME_COUNT - 30 <= len(frames) < FRAME_COUNT
    assert (frames[0].seconds, stream.dropped, caplog.text) == (0, 0, "")


def test_a_raw_stream_copied_into_mp4_keeps_its_frame_rate(tmp_path):
    """Such a copy has timestamps in decoding order, which differs from the display order of B-frames."""
    with (
        av.open(str(encode_video(tmp_path / "a.mkv"))) as source,
        av.open(str(tmp_path / "a.mp4"), "w") as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 30), 1
            packet.pts = packet.dts = index
            target.mux(packet)
    assert [captured.seconds * 30 for captured in read_stream(tmp_path / "a.mp4")[0]] == pytest.approx(
        range(FRAME_COUNT), abs=3.1
    )


def test_concatenated_files_keep_their_frame_rate(tmp_path):
    path = encode_video(tmp_path / "twice.ts")
    path.write_bytes(path.read_bytes() * 2)
    assert [captured.seconds * 30 for captured in read_stream(path)[0]] == pytest.approx(
        range(2 * FRAME_COUNT), abs=0.01
    )


def pack_display_matrix(a, b, c, d):
    return np.array([a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()


@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("y_sign", [1, -1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_rotation_and_reflection_is_applied(tmp_path, x_sign, y_sign, is_transposed):
    a, b, c, d = (0, y_sign, x_sign, 0) if is_transposed else (x_sign, 0, 0, y_sign)
    path = encode_video(tmp_path / "a.mp4", timestamps=range(2), configure_stream=set_wide_pixels)
    stored = next(iter(open_source(path)))
    # The track header has the last display matrix in the file.
    parts = path.read_bytes().rsplit(pack_display_matrix(1, 0, 0, 1), 1)
    path.write_bytes(pack_display_matrix(a, b, c, d).join(parts))
    y, x = np.indices(stored.shape[:2])
    display_x, display_y = a * x + c * y, b * x + d * y
    source = open_source(path)
    displayed = next(iter(source))
    assert np.array_equal(displayed[display_y - display_y.min(), display_x - display_x.min()], stored)
    assert source.pixel_aspect == (Fraction(11, 16) if is_transposed else Fraction(16, 11))


def set_wide_pixels(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(16, 11)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_the_main_stream_is_read_when_a_preview_precedes_it(tmp_path, caplog, name):
    with av.open(str(tmp_path / name), "w") as container:
        preview = container.add_stream("libx264", 30, width=32, height=32)
        main = container.add_stream("libx264", 30, width=64, height=48)
        main.disposition = av.stream.Disposition.default
        for stream, frame_count in ((preview, 1), (main, 20)):
            for index in range(frame_count):
                container.mux(
                    stream.encode(av.VideoFrame.from_ndarray(get_test_frame(index), format="bgr24"))
                )
            container.mux(stream.encode())
    assert [frame.shape for frame in open_source(tmp_path / name)] == [(48, 64, 3)] * 20
    assert "has 2 video streams" in caplog.text


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "raw.h264", "a.y4m"])
def test_a_pipe_yields_every_frame_once(tmp_path, name):
    path = encode_video(tmp_path / name, codec="rawvideo" if name == "a.y4m" else "libx264")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(path.read_bytes(),), daemon=True).start()
    source = open_source(pipe)
    assert np.array_equal(list(source), list(open_source(path)))
    with pytest.raises(EdgekitError, match="already been read"):
        list(source)


@pytest.mark.parametrize("header", [b"\x89MCAP0\r\n", b"#ROSBAG V2.0\n", b"SQLite format 3\0"])
@pytest.mark.parametrize(("name", "codec"), [("raw.h264", "libx264"), ("raw.mjpeg", "mjpeg")])
def test_frames_inside_an_unsupported_container_are_rejected(tmp_path, header, name, codec):
    path = encode_video(tmp_path / name, codec=codec)
    content = path.read_bytes()
    assert len(list(open_source(path.rename(tmp_path / "capture.bin")))) == FRAME_COUNT
    (tmp_path / "run.bin").write_bytes(header + b"/left" + content + b"/right" + content)
    with pytest.raises(EdgekitError, match="unsupported container|not a video"):
        open_source(tmp_path / "run.bin")


@pytest.mark.parametrize(("fps", "sample_rate"), [(30, 8000), (60, 16000), (120, 48000)])
def test_audio_encoder_delay_is_not_reported_as_truncation(tmp_path, caplog, fps, sample_rate):
    def add_audio(stream):
        audio = stream.container.add_stream("aac", sample_rate, layout="mono")
        samples = np.zeros((1, sample_rate * FRAME_COUNT // fps), np.float32)
        silence = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        silence.sample_rate, silence.pts = sample_rate, 0
        stream.container.mux(audio.encode(silence) + audio.encode())

    assert (
        len(list(open_source(encode_video(tmp_path / "a.mkv", fps, configure_stream=add_audio))))
        == FRAME_COUNT
    )
    assert caplog.text == ""


@pytest.fixture(scope="module")
def intact_mp4(tmp_path_factory):
    return encode_video(tmp_path_factory.mktemp("video") / "a.mp4")


@settings(max_examples=12, deadline=None, derandomize=True)
@given(first_packet=st.integers(0, 50), packet_count=st.integers(1, 15))
@example(first_packet=0, packet_count=3)
def test_frame_indices_are_correct_after_any_run_of_damaged_packets(intact_mp4, first_packet, packet_count):
    with av.open(str(intact_mp4)) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size]
    start, end = offsets[first_packet], offsets[first_packet + packet_count]
    content = bytearray(intact_mp4.read_bytes())
    content[start:end] = bytes(end - start)
    (path := intact_mp4.with_name("damaged.mp4")).write_bytes(content)
    expected = list(open_source(intact_mp4))
    frames, _ = read_stream(path)
    assert [captured.index for captured in frames[-10:]] == list(range(FRAME_COUNT - 10, FRAME_COUNT))
    assert all(np.array_equal(captured.frame, expected[captured.index]) for captured in frames[-10:])


def test_the_pixel_aspect_is_read(tmp_path):
    assert open_stream(
        encode_video(tmp_path / "wide.mp4", configure_stream=set_wide_pixels)
    ).pixel_aspect == Fraction(16, 11)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8(tmp_path):
    path = encode_video(tmp_path / "a.mp4").rename(tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    assert len(list(open_source(path))) == FRAME_COUNT


def test_a_thermal_video_keeps_its_contrast(tmp_path):
    with av.open(str(tmp_path / "thermal.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 30, width=64, height=48, pix_fmt="gray16le")
        counts = 7800 + TEXTURE[:48, :, 0].astype(np.uint16)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(counts, format="gray16le")) + stream.encode())
    (frame,) = open_source(tmp_path / "thermal.mkv")
    np.testing.assert_allclose(frame[..., 1], TEXTURE[:48, :, 0], atol=3)


def test_a_video_that_declares_an_oversized_frame_is_rejected(tmp_path):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W15000 H15000 F30:1 C420\nFRAME\n" + bytes(999))
    with pytest.raises(EdgekitError, match="80 megapixels"):
        open_source(tmp_path / "huge.y4m")
