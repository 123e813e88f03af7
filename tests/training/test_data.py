import shutil

import cv2
import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.arrays import Box
from edgekit.export.training import identities
from edgekit.export.training.clips import Clips
from edgekit.export.training.stills import Photo, Stills
from edgekit.export.training.tracking_data import find_tracking_data, split_validation
from edgekit.export.training.validation import create_validation_tracks
from tests.support import write_images, write_sequence, write_video


@pytest.fixture
def stills(tmp_path, clip):
    return write_images(tmp_path / "stills", clip[0][:5])


def test_two_targets_of_one_video_stay_on_one_side(clips, tmp_path):
    shutil.copytree(clips, tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "disc2/groundtruth_rect.txt", tmp_path / "disc2/groundtruth_rect.2.txt")
    training, validation_set = split_validation(find_tracking_data([tmp_path, tmp_path / "disc0"]))
    assert [len(training.clips), len(validation_set.clips), len(training.photos)] == [2, 2, 0]
    assert not set(training.files) & set(validation_set.files)


def test_the_end_of_an_only_clip_is_kept_out(clips):
    training, validation_set = split_validation(find_tracking_data([clips / "disc0"]))
    assert [path.stem for path in validation_set.files] == ["7", "8"] and len(training.files) == 6


def test_stills_alone_give_moving_targets_to_validate_on(stills):
    training, validation_set = split_validation(find_tracking_data([stills], guess_boxes=True))
    assert (len(training.photos), len(validation_set.photos)) == (4, 1)
    tracks = create_validation_tracks(validation_set, 30)
    assert len(tracks) == 5 and all(np.nanstd(track.boxes[:, 0]) > 1 for track in tracks)


def test_boxes_of_stills_however_they_were_saved(stills):
    (stills / "boxes.json").write_bytes('\ufeff{"2.PNG": [[1, 2, 30, 40.5]],\r\n\r\n"3.png": []}'.encode())
    assert [photo.boxes for photo in find_tracking_data([stills]).photos] == [(Box(1, 2, 30, 40.5),)]
    guessed = find_tracking_data([stills], guess_boxes=True).photos
    assert [photo.boxes for photo in guessed] == [(), (Box(1, 2, 30, 40.5),), (), (), ()]


def test_no_box_is_guessed_unasked(stills):
    with pytest.raises(EdgekitError, match="--guess-boxes"):
        find_tracking_data([stills])
    # Nor where the only object is too small to be a good cut-out.
    small = Stills([Photo(stills / "1.png", (Box(100, 100, 12, 12),))])
    assert max(small.sample_cutout(np.random.default_rng(0)).pixels.shape) < 20


def test_a_labelled_video_gives_the_frames_that_its_boxes_are_on(clip, tmp_path):
    frames, boxes = clip
    write_video(tmp_path / "disc.mp4", frames[:20])
    rows = [(n + 1, 1, *np.add(boxes[n], (1, 1, 0, 0)), 1) for n in range(4, 20)]
    np.savetxt(tmp_path / "disc.txt", rows, "%g", ",")
    training, validation_set = split_validation(find_tracking_data([tmp_path]))
    assert (len(training.files), len(validation_set.files)) == (12, 4)
    np.testing.assert_array_equal(validation_set.clips[0].boxes, boxes[16:20])
    errors = [cv2.absdiff(cv2.imread(str(validation_set.files[0])), frame).mean() for frame in frames[:20]]
    assert np.argmin(errors) == 16


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"1.png": [1, 2, 3, 4]}', "not a list of boxes"),
        ('{"other.png": [[1, 2, 3, 4]]}', "which is missing"),
        ('{"1.png": [[0.1, 0.2, 0.3, 0.4]]}', "fractions"),
        ('{"1.png": [[900, 2, 30, 40]]}', "outside"),
    ],
)
def test_bad_boxes_of_stills(stills, text, message):
    (stills / "boxes.json").write_text(text)
    with pytest.raises(EdgekitError, match=message):
        find_tracking_data([stills])


def test_drawn_boxes_lie_on_the_target_and_absent_frames_are_skipped(tmp_path):
    frames = np.zeros((8, 300, 500, 3), np.uint8)
    boxes = np.array([[40.0 * n, 20, 150, 200] for n in range(8)])
    for frame, (x, y, w, h) in zip(frames[:6], boxes.astype(int), strict=False):
        frame[y : y + h, x : x + w] = 255
    boxes[6:] = np.nan
    source = Clips(find_tracking_data([write_sequence(tmp_path / "card", frames, boxes)]), 1)
    for seed in range(10):
        for frame, box, _ in source.sample_real(3, np.random.default_rng(seed)):
            bright = frame.mean(2) > (frame.mean(2).max() + frame.mean(2).min()) / 2
            rows, columns = np.nonzero(bright)
            assert (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1) == pytest.approx(
                box, abs=2
            )


def test_people_are_kept_out_whole_and_each_folder_has_its_own(people, tmp_path):
    shutil.copytree(people / "bounding_box_train", tmp_path / "more")
    shutil.copy(tmp_path / "more/0001_c1_0.png", tmp_path / "more/0000_c1_distractor.png")
    training, validation_set = identities.split_validation(
        identities.find_people([people, tmp_path / "more"], training=True)
    )
    assert (len(training), len(validation_set)) == (24, 6) and {
        len(person) for person in (*training, *validation_set)
    } == {6}
