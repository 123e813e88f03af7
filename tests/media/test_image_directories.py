"""The order of an image directory's frames, and directories that are not one sequence."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from edgekit import EdgekitError
from edgekit.media.frames import open_source
from edgekit.media.ordering import sort_numbered_files

IMAGE = Image.fromarray(np.zeros((16, 16, 3), np.uint8))
COUNTER_TEMPLATES = [
    "{}",
    "{:03d}",
    "cam1.{}",
    "cam1.{:02d}",
    "clip.mp4.{}",
    "v2.5_{}",
    "2024.1.{}",
    "frame ({})",
]


def sort_stems(stems):
    return [path.stem for path in sort_numbered_files([Path(f"{stem}.png") for stem in reversed(stems)])]


def write_directory(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        IMAGE.save(directory / name, "JPEG")
    return directory


@settings(derandomize=True)
@given(st.sampled_from(COUNTER_TEMPLATES), st.integers(0, 1100), st.integers(1, 30), st.integers(3, 40))
def test_counters_sort_by_count(template, start, step, frame_count):
    stems = [template.format(start + index * step) for index in range(frame_count)]
    assert sort_stems(stems) == stems


@settings(derandomize=True)
@given(
    st.sampled_from(["", "t_"]), st.sampled_from([0, 1403636579]), st.integers(1, 120), st.integers(30, 90)
)
def test_timestamps_sort_by_value(prefix, start, fps, frame_count):
    stems = [f"{prefix}{round(start + index / fps, 4)}" for index in range(frame_count)]
    assert sort_stems(stems) == stems


@pytest.mark.parametrize(
    "stems",
    [
        ["0.05", "0.1", "0.125", "0.5", "1", "1.033", "10.0"],
        ["0.25", "0.5", "0.75"],
        ["cam1.1", "cam1.2", "cam1.9", "cam1.10", "cam1.11"],
        ["2024.1.9", "2024.1.12", "2024.2.1"],
    ],
)
def test_irregular_names_sort_numerically(stems):
    assert sort_stems(stems) == stems


def test_an_ambiguous_order_is_an_error():
    with pytest.raises(EdgekitError, match="ambiguous: 1.5.png precedes 1.25.png"):
        sort_stems(["1.5", "1.25", "1.7"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.jpg", "1.png", "2.jpg", "2.png"], "same frame number"),
        (["1.jpg", "1_mask.png", "2.jpg"], "same frame number"),
        (["left_1.jpg", "right_1.jpg"], "same frame number"),
        (["1.jpg", "01.jpg"], "same frame number"),
        (["1.jpg", "2.jpg", "background.jpg"], "background.jpg are not named as one sequence"),
        (["cover_2024.jpg", "frame_1.jpg", "frame_2.jpg"], "not named as one sequence"),
        (["1.jpg", "2.jpg", "3_mask.png"], "not named as one sequence"),
        (["1_cam0.jpg", "1_cam1.jpg", "2_cam0.jpg"], "same frame number"),
        (["1.jpg", "2.heic", "3.jpg"], "2.heic is a frame in an unsupported format"),
        (["1.jpg", "2.jpg", "img/1.jpg", "img/2.jpg"], "2 images in .*img, and 2 in"),
    ],
)
def test_a_directory_that_is_not_one_sequence_is_an_error(tmp_path, names, message):
    with pytest.raises(EdgekitError, match=message):
        open_source(write_directory(tmp_path, names))


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["1.jpg", "2.jfif", "3.JPG"], None),
        (["1.jpg", "1.dng", "1.txt", "2.jpg", "3.jpg", "preview.gif"], None),
        (["1.jpg", "2.jpg", "3.jpg", "img/logo.png"], "logo.png is skipped"),
        (["img/1.jpg", "img/2.jpg", "img/3.jpg", "preview.jpg"], "preview.jpg is skipped"),
        (["a.jpg", "b.jpg", "c.jpg"], None),
        ([f"{index}_jpg.rf.{code * 16}.jpg" for index, code in enumerate(["a1", "bb", "2c"])], None),
    ],
)
def test_every_frame_is_read_once(tmp_path, caplog, names, warning):
    assert len(list(open_source(write_directory(tmp_path, names)))) == 3
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("suffix", ["tif", "png", "webp"])
def test_a_multi_frame_image_is_an_error(tmp_path, suffix):
    IMAGE.save(tmp_path / f"1.{suffix}", save_all=True, append_images=[Image.new("RGB", IMAGE.size, "white")])
    with pytest.raises(EdgekitError, match="more than one frame"):
        list(open_source(tmp_path))


@pytest.mark.parametrize(("name", "format_name"), [("1.tif", "TIFF"), ("1.jpg", "MPO")])
def test_an_embedded_preview_is_not_a_frame(tmp_path, name, format_name):
    IMAGE.save(tmp_path / name, format_name, save_all=True, append_images=[IMAGE.resize((8, 8))])
    assert [frame.shape for frame in open_source(tmp_path)] == [(16, 16, 3)]
