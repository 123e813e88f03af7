import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit import EdgekitError
from edgekit.arrays import Box
from edgekit.datasets.annotations import read_annotations, read_detections
from edgekit.evaluation.mot import score_tracks
from edgekit.mot.track import Track
from edgekit.pipeline.detections import DetectionFileSource


def write_table(tmp_path, text):
    (tmp_path / "det.txt").write_bytes(text.encode())
    return tmp_path / "det.txt"


@pytest.mark.parametrize(
    "text",
    [
        "1,-1,11,21,30,40,0.5,-1,-1,-1\n1,-1,2,2,3,4,1,-1,-1,-1\n3,-1,1,1,5,5,0.9,-1,-1,-1\n",
        "\ufeff3 -1 1 1 5 5 0.9\r\n\r\n1 -1 2 2 3 4 1\r\n1 -1 11 21 30 40 0.5",
        "Detections\nframe\tid\tbb_left\tbb_top\tbb_width\tbb_height\tconf\tx\ty\tz\n"
        "1\t-1\t11\t21\t30\t40\t0.5\t-1\t-1\t-1\n1\t-1\t2\t2\t3\t4\t1\t-1\t-1\t-1\n3\t-1\t1\t1\t5\t5\t0.9\t-1\t-1\t-1\n",
        "Frame;Score;X;Y;W;H\n1,0;50;11;21;30;40\n1;100;2;2;3;4\n3;90;1;1;5;5\n",
        "frame,x1,y1,x2,y2,prob,width,height\n1,11,21,41,61,.5,640,480\n1,2,2,5,6,1,640,480\n3,1,1,6,6,.9,640,480",
        "# frame cx cy w h conf\n1 26 41 30 40 .5\n1 3.5 4 3 4 1\n3 3.5 3.5 5 5 .9",
        ",Frame ID,image,bbox_x,bbox_y,bbox_w,bbox_h,Score (%),note\n"
        "0,1,a.jpg,11,21,30,40,50,x\n1,1,a.jpg,2,2,3,4,100,y\n2,3,c.jpg,1,1,5,5,90,z",
        "frame_index,x,y,w,h,score\n(pixels)\n0,11,21,30,40,.5\n0,2,2,3,4,1\n2,1,1,5,5,.9",
        "frame0,width,x,bb_x,bb_y,bb_width,bb_h,score\n0,640,7,11,21,30,40,.5\n0,640,7,2,2,3,4,1\n2,640,7,1,1,5,5,.9",
        "frame,x0,y0,x1,y1,score\n0,11,21,41,61,.5\n0,2,2,5,6,1\n1,,,,,\n2,1,1,6,6,.9",
        "frame|x (centre)|y (centre)|w|h|conf\n1|26|41|30|40|.5\n1|3.5|4|3|4|1\n3|3.5|3.5|5|5|.9",
        "# made by my own detector on Monday\n1,-1,11,21,30,40,0.5\r1,-1,2,2,3,4,1\r3,-1,1,1,5,5,0.9",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    detections = read_detections(write_table(tmp_path, text))
    actual = [[array.tolist() for array in detections.get_detections(frame)] for frame in range(3)]
    assert actual == [[[[1, 1, 3, 4], [10, 20, 30, 40]], [1, 0.5]], [[], []], [[[0, 0, 5, 5]], [0.9]]]


def test_no_scores_means_certain(tmp_path):
    assert read_detections(write_table(tmp_path, "1,-1,1,1,5,5,-1,-1,-1,-1")).get_detections(0)[
        1
    ].tolist() == [1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,-1,1,1,5", "det.txt, line 2: expected 7"),
        ("0,-1,1,1,5,5,1", "line 2: the frame"),
        ("2,-1,1,1,-5,5,1", "line 2: the box has a negative size"),
        ("2,-1,nan,1,5,5,1", "line 2: a value is not finite"),
        ("2,-1,1,1,5,5,-0.4", "not a probability"),
    ],
)
def test_bad_rows_are_named(tmp_path, row, message):
    with pytest.raises(EdgekitError, match=message):
        read_detections(write_table(tmp_path, f"1,-1,1,1,5,5,1\n{row}\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Bild,Nr,links,oben,Breite,Hoehe,Wert\n1,-1,1,1,5,5,1", "names no frame"),
        ("frame,id,x,y,a,b,conf\n1,-1,1,1,5,5,1", "does not name a whole box"),
        ("frame,id,x,y,w,h,belief\n1,-1,1,1,5,5,1", "'belief' may be one"),
        ("frame,x,y,w,h\n1,-1,1,1,5,5,1", "5 names for rows of 7"),
        ("1,-1,.5,.5,.1,.2,1", "look normalised"),
        ("frame,x,y,w,h,conf\n1,.5,.5,.1,.2,1", "look normalised"),
        ("frame,x,y,w,h,conf\n1,5,5,wide,9,1", "line 2: 'wide' is not a number"),
        ("1,100,50,30,40,0.9", "expected 7 numbers, found 6"),
        ("1,100,50,30,40,0.9,0", "more than one pixel high"),
        ("1,5,2,100,50,30,40", "not a probability"),
        ('"frame" "x" "y" "w" "h" "score"\n"1" 1 100 50 30 40 0.9', "6 names for rows of 7"),
        ('frame,x,y,w,h,conf,note\n1,5,5,9,9,1,"a\n2,5,5,9,9,1,b', "not closed"),
        ("frame,x,y,w,h,conf,score\n1,5,5,9,9,1,1", "has both"),
        ("frame_index,x,y,w,h\n4,5,5,9,9", "counts from 0 or from 1"),
        ("frame,x,y,w,h,score\n1,5,5,9,9,1\n1,5,5,9,9,", "line 3: a value is not finite"),
        ("frame,x,y,w,h,class,name\n1,5,5,9,9,0,a.jpg\n2,5,5,9,9,0,b.jpg", "do not correspond"),
        ("Bild;Nr;links;oben;rechts;unten;Wert\n1,-1,1,1,5,5,1", "names no frame"),
        ("# Bild,Nr,links,oben,rechts,unten,Wert\n1,-1,1,1,5,5,1", "names no frame"),
        ("frame,x,y,w,h\n1,5px,5px,9px,9px\n2,5,5,9,9", "line 2: '5px' is not a number"),
        ("frame,x,y,w,h,score,predicted_label\n1,5,5,9,9,1,car", "'predicted_label' may be one"),
        ("frame,,x,y,w,h\n1,.4,5,5,9,9", "names no score"),
        ("frame,x (%),y (%),w (%),h (%)\n1,5,5,9,9", "does not name a whole box"),
        ("frame,x1,y1,x2,y2,x3,y3,x4,y4,score\n1,1,1,9,2,9,9,1,9,1", "rotated boxes"),
        ("1,-1,1,1\n2,-1,1,1", "line 1: expected 7"),
    ],
)
def test_a_header_is_understood_or_refused(tmp_path, text, message):
    with pytest.raises(EdgekitError, match=message):
        read_detections(write_table(tmp_path, text))


FRAME = np.zeros((100, 200, 3), np.uint8)


def test_normalised_boxes_with_a_clear_header_are_scaled(tmp_path):
    source = DetectionFileSource(read_detections(write_table(tmp_path, "frame,xc,yc,w,h\n1,.5,.5,.1,.2")))
    np.testing.assert_allclose(source.detect(0, FRAME)[0], [(90, 40, 20, 20)])


@pytest.mark.parametrize(
    ("header", "labels", "selection", "names"),
    [
        ("frame,id,x,y,w,h,conf,label", ("Car", "person"), (), ["car", "person"]),
        ("frame,id,x,y,w,h,conf,label", ("van", "cyclist"), ("van",), ["van"]),
        ("frame,id,x,y,w,h,conf,cls", (2, 7), (), ["car", "truck"]),
        ("frame,id,x,y,w,h,conf,class", (1, 1), (), ["person", "person"]),
        ("frame,id,x,y,w,h,conf,name,class", ("drone,0", "bird,1"), (), ["drone", "bird"]),
        ("frame,id,x,y,w,h,conf,class_id,class_name", ("0,pallet", "5,person"), ("person",), ["person"]),
        ("frame,id,x,y,w,h,conf,class_id,class_name", ("2,", "7,"), (), ["car", "truck"]),
        ("", (1, 7), (), ["person", "person"]),
        ("", (2, 7), ("truck",), ["truck"]),
        ("", (-1, -1), ("car",), ["car", "car"]),
    ],
)
def test_classes_in_a_file(tmp_path, header, labels, selection, names):
    text = header + "".join(f"\n1,-1,{9 + n},9,5,5,1,{label}" for n, label in enumerate(labels))
    source = DetectionFileSource(read_detections(write_table(tmp_path, text)), selection)
    assert [source.classes.name(int(number)) for number in source.detect(0, FRAME)[2]] == names


def test_scoring_ignores_distractors_and_counts_a_switch(tmp_path):
    pytest.importorskip("trackeval")
    rows = "".join(f"{n},1,1,1,10,10,1,1,1\n{n},2,51,1,10,10,0,7,1\n" for n in range(1, 5))
    tracks = [
        [Track(1 + n // 2, Box(0, 0, 10, 10), 1, 0, 0, None), Track(9, Box(50, 0, 10, 10), 1, 0, 0, None)]
        for n in range(4)
    ]
    assert score_tracks(tracks, read_annotations(write_table(tmp_path, rows))) == pytest.approx(
        {"hota": 0.5**0.5, "idf1": 0.5, "mota": 0.75}
    )


# Each box layout's column names, and their values for the 1-based box 100, 50, 30, 40.
BOX_COLUMNS = [
    {"X min": 100, "Y min": 50, "X max": 130, "Y max": 90},
    {"x (px)": 100, "y (px)": 50, "w (px)": 30, "h (px)": 40},
    {"x_center": 115, "y_center": 70, "Width": 30, "Height": 40},
    {"bbox_left": 100, "bbox_top": 50, "bbox_width": 30, "bbox_height": 40, "width": 640, "height": 480},
]


@given(
    box_columns=st.sampled_from(BOX_COLUMNS),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    has_index=st.booleans(),
    note=st.text('ab1 ,;\t"', max_size=8),
    data=st.data(),
)
def test_columns_are_mapped_by_name(tmp_path_factory, box_columns, delimiter, quoting, has_index, note, data):
    row = {
        "Frame ID": 3,
        "tracker_id": "",
        "Det conf": 0.9,
        "class_name": "traffic cone",
        "note": note,
        **box_columns,
    }
    names = [""] * has_index + data.draw(st.permutations(list(row)))
    path = tmp_path_factory.getbasetemp() / "detections.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
            [names, [row.get(name, 0) for name in names]]
        )
    detections = read_detections(path)
    assert detections.rows.tolist() == [[2, -1, 99, 49, 30, 40, 0.9, 0]]
    assert detections.classes.names == ("traffic cone",)
