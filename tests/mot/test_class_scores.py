"""`eval` scores the tracks of each labelled class against that class's labels."""

import numpy as np
import pytest

from edgekit.evaluation import mot
from tests.support import write_images, write_tree

pytest.importorskip("trackeval")

# Detection files count pixels from 1, and CVAT's labels from 0.
DETECTED_BOXES = {"person": "5,9,20,50", "car": "70,9,40,30", "dog": "40,70,20,15"}
LABELLED_BOXES = {"person": "4,8,20,50", "car": "69,8,40,30", "dog": "39,69,20,15"}


def write_sequence(directory, labelled_names, detections):
    """`detections` maps each detected class name to the name of the object whose box it has."""
    write_images(directory / "img1", np.zeros((6, 96, 128, 3), np.uint8))
    detection_lines = ["frame,x,y,w,h,score,class"]
    label_lines = []
    for frame_number in range(1, 7):
        for class_name, object_name in detections.items():
            detection_lines.append(f"{frame_number},{DETECTED_BOXES[object_name]},0.99,{class_name}")
        for number, name in enumerate(labelled_names, 1):
            label_lines.append(f"{frame_number},{number},{LABELLED_BOXES[name]},1,{number},1")
    files = {
        "seqinfo.ini": "frameRate=30",
        "det/det.txt": "\n".join(detection_lines),
        "gt/gt.txt": "\n".join(label_lines),
        "gt/labels.txt": "\n".join(labelled_names),
    }
    return write_tree(directory, files)


@pytest.mark.parametrize(
    ("labelled_names", "detections", "expected_by_class", "expected_overall"),
    [
        (["car", "person"], {"person": "person", "car": "car"}, {"car": 1, "person": 1}, 1),
        (["car", "person"], {"person": "person", "dog": "car"}, {"car": 0, "person": 1}, 1),
        (["car", "person"], {"person": "car", "car": "person"}, {"car": 0, "person": 0}, 0),
        (["car", "dog"], {"person": "dog", "car": "car"}, {"car": 1, "dog": 0}, 0.5),
        (["car"], {"person": "person", "car": "car"}, {"car": 1}, 1),
    ],
)
def test_each_class_is_scored_separately(
    tmp_path, labelled_names, detections, expected_by_class, expected_overall
):
    sequences = mot.find_mot_sequences(write_sequence(tmp_path, labelled_names, detections))
    report = mot.evaluate_sequences(None, sequences)
    assert {row["name"]: row["hota"] for row in report["classes"]} == pytest.approx(expected_by_class)
    assert report["hota"] == pytest.approx(expected_overall)
