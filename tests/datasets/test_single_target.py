import json

import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.datasets.discovery import find_sequences
from edgekit.datasets.single_target import read_boxes
from tests.support import write_images, write_tree, write_video


def write_dataset(root, images, count, files):
    """Frame n is filled with n, counted from 1."""
    write_images(root / images, [np.full((64, 64, 3), n % 256, np.uint8) for n in range(1, count + 1)])
    write_tree(root, files)


def summarise_sequences(root):
    return {
        sequence.name: (
            [int(frame[0, 0, 0]) for frame in sequence.frames],
            np.nan_to_num(sequence.boxes[:, 0], nan=-1).tolist(),
        )
        for sequence in find_sequences(root)
    }


BOX = "5,5,2,2\n"


def test_otb(tmp_path):
    write_dataset(tmp_path, "Jogging/img", 2, {f"Jogging/groundtruth_rect.{n}.txt": BOX * 2 for n in (1, 2)})
    write_dataset(
        tmp_path, "Human4/img", 1, {"Human4/groundtruth_rect.1.txt": "", "Human4/groundtruth_rect.2.txt": BOX}
    )
    write_dataset(tmp_path, "David/img", 770, {"David/groundtruth_rect.txt": BOX * 471})
    actual = summarise_sequences(tmp_path)
    assert actual.pop("David")[0][0] == 300 % 256
    assert actual == {"Human4.2": ([1], [4]), "Jogging.1": ([1, 2], [4, 4]), "Jogging.2": ([1, 2], [4, 4])}


def test_vot(tmp_path):
    write_dataset(
        tmp_path, "sequences/ball/color", 2, {"sequences/ball/groundtruth.txt": "5,6,6,5,7,6,6,7\n" + BOX}
    )
    assert summarise_sequences(tmp_path) == {"ball": ([1, 2], [5, 5])}


def test_got10k(tmp_path):
    write_dataset(
        tmp_path, "val/V1", 3, {"val/V1/groundtruth.txt": BOX * 3, "val/V1/absence.label": "0\n1\n0\n"}
    )
    assert summarise_sequences(tmp_path) == {"V1": ([1, 2, 3], [5, -1, 5])}


def test_lasot(tmp_path):
    files = {"groundtruth.txt": BOX * 3, "full_occlusion.txt": "0,1,0", "out_of_view.txt": "0,0,1"}
    write_dataset(tmp_path / "cat" / "cat-1", "img", 3, files)
    assert summarise_sequences(tmp_path) == {"cat-1": ([1, 2, 3], [4, -1, -1])}


def test_uav123(tmp_path):
    write_dataset(tmp_path, "data_seq/UAV123/bike1", 2, {"anno/UAV123/bike1.txt": BOX + "NaN,NaN,NaN,NaN\n"})
    write_dataset(tmp_path, "data_seq/UAV123/bird1", 6, {"anno/UAV123/bird1_2.txt": BOX * 2})
    with pytest.raises(EdgekitError, match="configSeqs.m"):
        summarise_sequences(tmp_path)
    (tmp_path / "configSeqs.m").write_text(
        "struct('name','bird1_2','path','x','startFrame',4,'endFrame',5,'nz',6)"
    )
    assert summarise_sequences(tmp_path) == {"bike1": ([1, 2], [4, -1]), "bird1_2": ([4, 5], [4, 4])}


def test_frames_and_boxes_have_to_match(tmp_path):
    write_dataset(tmp_path, "a/img", 3, {"a/groundtruth_rect.txt": BOX * 2})
    with pytest.raises(EdgekitError, match="2 boxes for 3 frames"):
        summarise_sequences(tmp_path)


def read_text_boxes(tmp_path, text):
    (tmp_path / "truth.txt").write_bytes(text.encode())
    return read_boxes(tmp_path / "truth.txt", origin=1)


@pytest.mark.parametrize(
    "text",
    [
        "11.5,21,30,40\n1,2,3,4\n",
        "11.5\t21\t30\t40\r\n1\t2\t3\t4",
        "\ufeff11.5, 21, 30, 40\r\n\r\n1, 2, 3, 4,\r\n,,,\r\n",
        "  11.5  21 30 40\n1 2 3 4\n",
        "Ground truth 2020\nX;Y;W;H\n11,5;21;30;40\n1;2;3;4\n",
        "11,5 21,0 30,0 40,0\n1 2 3 4\n",
        '"11,5",21,30,40\n"1","2","3","4"\n',
        "frame,width,height,x,y\n0,30,40,11.5,21\n1,3,4,1,2\n",
        "X min,Y min,X max,Y max\n11.5,21,41.5,61\n1,2,4,6\n",
        "# cx cy w h\n26.5 41 30 40\n2.5 4 3 4\n",
        "x1,y1,x2,y2,x3,y3,x4,y4\n10.5,20,40.5,20,40.5,60,10.5,60\n0,1,3,1,3,5,0,5\n",
        "10.5,20,40.5,20,40.5,60,10.5,60\n0,1,3,1,3,5,0,5\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read_text_boxes(tmp_path, text).tolist() == [[10.5, 20, 30, 40], [0, 1, 3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4\n1,2,3\n", "line 2: expected 4 or 8"),
        ("1,2,3,4\n1,2,x,4\n", "line 2: 'x' is not a number"),
        ("1,2,x,4\n", "line 1"),
        ("# A comment\n#N/A,2,3,4\n", "line 2"),
        ("1,,3,4\n", "a cell of the box is empty"),
        ("1,2,,3,4\n", "line 1"),
        ("links,oben,rechts,unten\n1,2,3,4\n", "does not name a whole box"),
        ("frame,x,y,w,h\n1,1,2,3,4\n3,1,2,3,4\n", "not consecutive"),
        ("\n", "no boxes"),
    ],
)
def test_bad_rows_are_named(tmp_path, text, message):
    with pytest.raises(EdgekitError, match=message):
        read_text_boxes(tmp_path, text)


@pytest.mark.parametrize("text", ["x,y,w,h\nNaN,NaN,NaN,NaN", "0,0,0,0", "frame,x,y,w,h\n1,,,,"])
def test_absent_target_is_nan(tmp_path, text):
    assert np.isnan(read_text_boxes(tmp_path, text)).tolist() == [[True] * 4]


def test_visdrone_sot(tmp_path):
    write_dataset(tmp_path, "sequences/uav1_s", 2, {"annotations/uav1_s.txt": BOX * 2})
    assert summarise_sequences(tmp_path) == {"uav1_s": ([1, 2], [5, 5])}


ANTI_UAV = json.dumps({"exist": [1, 0, 0, 1], "gt_rect": [[1, 1, 2, 2], [], [1, 1, 2, 2], [2, 1, 2, 2]]})


def test_anti_uav_with_images(tmp_path):
    write_dataset(tmp_path, "val/flight", 4, {"val/flight/IR_label.json": ANTI_UAV})
    assert summarise_sequences(tmp_path) == {"flight": ([1, 2, 3, 4], [1, -1, -1, 2])}
    (tmp_path / "val/flight/IR_label.json").write_text(ANTI_UAV.replace("[1, 0, 0, 1]", "[1]"))
    with pytest.raises(EdgekitError, match="one box and one flag"):
        find_sequences(tmp_path)


@pytest.mark.parametrize(("stems", "suffix"), [(("IR", "RGB"), "_label"), (("infrared", "visible"), "")])
def test_anti_uav_matches_each_modality_to_its_video(tmp_path, stems, suffix):
    for stem in stems:
        write_tree(tmp_path, {f"flight/{stem}{suffix}.json": ANTI_UAV})
        write_video(tmp_path / "flight" / f"{stem}.mp4", [np.zeros((64, 64, 3), np.uint8)] * 4)
    actual = {sequence.name: sequence.video.stem for sequence in find_sequences(tmp_path)}
    assert actual == {f"flight.{stem}": stem for stem in stems}
