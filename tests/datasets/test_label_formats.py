"""The same two objects, as each annotation tool writes them, beside frames or a video."""

import json
import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgekit import EdgekitError
from edgekit.datasets.classes import Classes
from edgekit.datasets.discovery import find_dataset, find_sequences
from edgekit.datasets.labels import CLASS
from edgekit.datasets.motchallenge import read_pedestrian_annotations
from edgekit.evaluation.mot import find_mot_sequences
from tests.support import write_images, write_tree, write_video

WIDTH, HEIGHT = 80, 64
FRAMES = [np.full((HEIGHT, WIDTH, 3), 40 * n, np.uint8) for n in range(5)]
# Frame, track_id, x, y, w, h. The second object comes late, and is absent from frame 3.
ROWS = [(n, 1, 4 + 2 * n, 8, 20, 16) for n in range(5)] + [(n, 2, 40, 4 * n, 10, 24) for n in (1, 2, 4)]
EXPECTED_TRACKS = [
    ([0, 1, 2, 3, 4], [[4 + 2 * n, 8, 20, 16] for n in range(5)]),
    ([1, 2, 3, 4], [[40, 4, 10, 24], [40, 8, 10, 24], [-1] * 4, [40, 16, 10, 24]]),
]


def format_mot(names):
    return {"gt/gt.txt": "".join(f"{n + 1},{i},{x + 1},{y + 1},{w},{h},1,1,1\n" for n, i, x, y, w, h in ROWS)}


def format_yolo(names, directory="labels", line="0 {} {} {} {} {}\n"):
    files = {f"{directory}/classes.txt": "drone\n"}
    for n, track_id, x, y, w, h in ROWS:
        box = (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT
        name = f"{directory}/{names[n]}.txt"
        files[name] = files.get(name, "") + line.format(*box, track_id)
    return files


def format_coco(names, track_id=lambda number: {"attributes": {"track_id": number}}, width=WIDTH):
    images = [
        {"id": 9 - n, "file_name": f"{names[n]}.png", "width": width, "height": HEIGHT} for n in range(5)
    ]
    boxes = [{"image_id": 9 - n, "category_id": 3, "bbox": box, **track_id(i)} for n, i, *box in ROWS]
    return {"annotations/instances_default.json": json.dumps({"images": images[::-1], "annotations": boxes})}


def format_cvat(names):
    """The first track has only its key frames."""

    def format_box(n, x, y, w, h, outside=0):
        return f'<box frame="{n}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}" outside="{outside}"/>'

    first = format_box(0, *ROWS[0][2:]) + format_box(4, *ROWS[4][2:])
    second = "".join(format_box(n, *rest) for n, _, *rest in ROWS[5:]) + format_box(3, 1, 1, 9, 9, outside=1)
    tracks = f'<track id="1" label="a">{first}</track><track id="2" label="b">{second}</track>'
    return {"annotations.xml": f"<annotations><version>1.1</version>{tracks}</annotations>"}


def format_otb(names):
    return {
        f"groundtruth_rect.{track_id}.txt": "".join(
            next(
                (f"{x + 1},{y + 1},{w},{h}\n" for m, i, x, y, w, h in ROWS if (m, i) == (n, track_id)),
                "0,0,0,0\n",
            )
            for n in range(5)
        )
        for track_id in (1, 2)
    }


def write_dataset(root, format_labels, directory="images"):
    write_images(root / directory, FRAMES)
    return write_tree(root, format_labels([1, 2, 3, 4, 5]))


def read_tracks(root):
    return [
        (
            [round(frame.mean() / 40) for frame in sequence.frames],
            np.nan_to_num(sequence.boxes, nan=-1).round(6).tolist(),
        )
        for sequence in find_sequences(root)
    ]


@pytest.mark.parametrize("format_labels", [format_mot, format_yolo, format_coco, format_cvat, format_otb])
@pytest.mark.parametrize("beside", ["images", "video"])
def test_every_format_gives_the_same_tracks(tmp_path, format_labels, beside, caplog):
    if beside == "images":
        write_dataset(tmp_path / "clip", format_labels)
    else:
        write_tree(tmp_path / "clip", format_labels([f"frame_{n:06}" for n in range(5)]))
        write_video(tmp_path / "clip" / "flight.mp4", FRAMES)
    with caplog.at_level(logging.INFO, "edgekit"):
        assert read_tracks(tmp_path) == EXPECTED_TRACKS
    assert "1 clip, 2 objects, 8 boxes" in caplog.text
    assert not find_dataset(tmp_path).unlabelled


@pytest.mark.parametrize(
    ("format_labels", "directory"),
    [
        (lambda names: format_yolo(names, "labels/train"), "images/train"),
        (lambda names: format_yolo(names, "obj_train_data"), "obj_train_data"),
        (lambda names: format_yolo(names, line="0,{},{},{},{},{}\r\n\r\n"), "images"),
        (
            lambda names: {k: "\ufeffclass\tx\ty\tw\th\tid\n" + v for k, v in format_yolo(names).items()},
            "images",
        ),
        (lambda names: format_coco(names, lambda number: {"instance_id": number}), "default"),
        (lambda names: format_coco(names, lambda number: {"track_id": f"drone {number}"}), "images/default"),
        (lambda names: format_coco([f"C:\\data\\clip\\{name}" for name in names]), "images/clip"),
        (lambda names: format_coco([f"D:\\Data\\CLIP\\{name}" for name in names]), "images/clip"),
        (lambda names: format_coco([f"..\\data\\{name}" for name in names]), "data"),
        (lambda names: format_coco([f"/home/me/clip/{name}" for name in names]), "images"),
        (lambda names: {k: v.replace(".png", ".PNG") for k, v in format_coco(names).items()}, "images"),
        (
            lambda names: {"gt.txt": "\ufeffMy labels\n" + format_mot(names)["gt/gt.txt"].replace(",", ";")},
            "img1",
        ),
    ],
)
def test_formats_as_people_save_them(tmp_path, format_labels, directory):
    assert read_tracks(write_dataset(tmp_path, format_labels, directory)) == EXPECTED_TRACKS


def test_ultralytics_numbers_a_videos_frames_from_one(tmp_path):
    write_video(tmp_path / "flight.mp4", FRAMES)
    assert (
        read_tracks(write_tree(tmp_path, format_yolo([f"flight_{n + 1}" for n in range(5)])))
        == EXPECTED_TRACKS
    )


@pytest.mark.parametrize(
    "format_labels",
    [
        lambda names: format_yolo(names, line="0 {} {} {} {}\n"),
        lambda names: format_yolo(names, line="0 {} {} {} {} 0.9\n"),
        lambda names: format_yolo(names, line="0 {} {} {} {} 1\n"),
        lambda names: format_coco(names, lambda number: {}),
    ],
)
def test_boxes_with_no_identity_are_stills_and_cannot_be_tracked(tmp_path, format_labels):
    dataset = find_dataset(write_dataset(tmp_path, format_labels))
    actual = [
        (still.frame_index, *np.round(box, 6)) for still in dataset.iterate_stills() for box in still.boxes
    ]
    assert sorted(actual) == sorted((n, *box) for n, _, *box in ROWS)
    assert "8 boxes in no track" in str(dataset)
    with pytest.raises(EdgekitError, match="has an identity"):
        find_sequences(tmp_path)


def replace_in_files(format_labels, old, new):
    return lambda names: {name: text.replace(old, new) for name, text in format_labels(names).items()}


@pytest.mark.parametrize(
    ("format_labels", "message"),
    [
        (lambda names: {"labels/1.txt": "0 30 20 10 10"}, "line 1: this is not .* a normalised box"),
        (lambda names: {"labels/1.txt": "0 .1 .1 .5 .1 .5 .5 .1 .5"}, "expected 5 or 6 numbers, found 9"),
        (lambda names: {"labels/1.txt": "drone 0.5 0.5 0.1 0.1"}, "'drone' is not a number"),
        (lambda names: {"labels/6.txt": "0 0.5 0.5 0.1 0.1"}, "6, which is missing"),
        (lambda names: {"gt/gt.txt": "6,1,5,5,9,9,1"}, "frame 6, whose image is missing"),
        (lambda names: {"gt/gt.txt": "1,1,5,5,9,9,1\n1,1,7,7,9,9,1"}, "one identity to two boxes"),
        (lambda names: format_coco(names, width=160), "frames of 160x64, but .* is 80x64"),
        (replace_in_files(format_coco, "3.png", "33.png"), "33.png, which is missing"),
        (replace_in_files(format_coco, '"2.png", "width": 80', '"2.png", "width": 160'), "2.png is 80x64"),
        (replace_in_files(format_coco, '"2.png"', '"other/1.png"'), "Two of the images"),
        (
            lambda names: {**format_mot(names), "seqinfo.ini": "imWidth=1920\nimHeight=1080"},
            "frames of 1920x1080",
        ),
        (lambda names: {"gt/gt.txt": "1,1,500,5,9,9,1"}, "outside their frames"),
        (lambda names: {"images/boxes.json": '{"1.png": [], "9.png": []}'}, "9.png, which is missing"),
        (
            lambda names: {**format_yolo(names, "images"), "images/9.txt": "0 0.5 0.5 0.1 0.1"},
            "9, which is missing",
        ),
        (lambda names: {"export/frame_000000.txt": "0 0.5 0.5 0.1 0.1"}, "looks like labels"),
        (lambda names: format_yolo(names, line="1 {} {} {} {} {}\n"), "only 1 class names"),
        (
            lambda names: {
                "gt/gt.txt": "1,1,5,5,9,9,1,0,1\n1,2,5,5,9,9,1,1,1",
                "gt/labels.txt": "car\nperson",
            },
            "without a name",
        ),
        (replace_in_files(format_coco, '"id": 8', '"id": 9'), "one id to several images"),
        (lambda names: {"groundtruth.txt": "500,400,20,20\n" * 5}, "outside their frames"),
        (lambda names: {"groundtruth.txt": ".5,.4,.2,.2\n" * 5}, "fractions of the image"),
        (
            lambda names: {**format_yolo(names), "a.names": "car", "labels/a.yaml": "names: [car]"},
            "list different classes",
        ),
        (replace_in_files(format_coco, "bbox", "segmentation"), "not a COCO file of boxes"),
        (replace_in_files(format_cvat, "<box", "<polygon"), "it has a <polygon>"),
        (replace_in_files(format_cvat, "outside=", 'rotation="30" outside='), "rotated"),
        (replace_in_files(format_cvat, "</annotations>", ""), "not CVAT's XML"),
        (lambda names: {"images/1.xml": "<annotation><object/></annotation>"}, "1.xml looks like labels"),
        (lambda names: {"images/1.json": '{"shapes": []}'}, "1.json looks like labels"),
        (lambda names: {"_annotations.csv": "filename,xmin\n"}, "looks like labels"),
    ],
)
def test_labels_that_cannot_be_used_are_an_error_even_beside_good_ones(tmp_path, format_labels, message):
    write_dataset(tmp_path / "good", format_mot)
    write_dataset(tmp_path / "bad", format_labels)
    with pytest.raises(EdgekitError, match=message):
        find_dataset(tmp_path)


VIDEO_FRAME_NAMES = [f"frame_{index:06}" for index in range(5)]


def test_cvat_yolo_export_labels_the_video_beside_it(tmp_path):
    write_video(tmp_path / "flight.mp4", FRAMES)
    assert (
        read_tracks(write_tree(tmp_path, format_yolo(VIDEO_FRAME_NAMES, "obj_train_data"))) == EXPECTED_TRACKS
    )


def test_cvat_yolo_class_names_apply_to_subdirectories(tmp_path):
    files = {"obj.names": "car", "obj_train_data/day/1.txt": "0 0.5 0.5 0.2 0.2"}
    (labels,) = find_dataset(write_dataset(tmp_path, lambda _: files, "obj_train_data/day")).labels
    assert labels.class_names == ("car",)


def test_cvat_image_names_without_extensions_match_stems(tmp_path):
    box = '<box label="car" xtl="1" ytl="2" xbr="11" ybr="22"/>'
    write_dataset(
        tmp_path,
        lambda names: {"annotations.xml": f'<annotations><image name="3">{box}</image></annotations>'},
    )
    (still,) = find_dataset(tmp_path).iterate_stills()
    assert (still.media.images[still.frame_index].name, still.boxes) == ("3.png", ((1, 2, 10, 20),))


def test_mot_frames_are_matched_by_image_number(tmp_path):
    write_dataset(tmp_path, lambda names: {"gt/gt.txt": "4,1,5,5,9,9,1\n5,1,5,5,9,9,1"})
    (tmp_path / "images/2.png").unlink()
    assert read_tracks(tmp_path)[0][0] == [3, 4]
    (tmp_path / "images/4.png").unlink()
    with pytest.raises(EdgekitError, match="frame 4, whose image is missing"):
        find_dataset(tmp_path)


def test_mot_frames_are_matched_by_a_number_after_a_prefix(tmp_path):
    write_dataset(tmp_path, lambda names: {"gt/gt.txt": "3,1,5,5,9,9,1\n4,1,5,5,9,9,1"})
    for path in list((tmp_path / "images").iterdir()):
        path.rename(path.with_stem(f"frame_{path.stem}"))
    (tmp_path / "images/frame_2.png").unlink()
    assert read_tracks(tmp_path)[0][0] == [2, 3]


@pytest.mark.parametrize("format_labels", [format_mot, format_cvat, format_otb])
def test_a_cover_image_is_not_labelled_as_a_frame(tmp_path, format_labels):
    write_dataset(tmp_path, format_labels)
    (tmp_path / "images/1.png").rename(tmp_path / "images/cover.png")
    with pytest.raises(EdgekitError, match="not named as one sequence"):
        find_dataset(tmp_path)


def test_cvat_mot_pixels_count_from_zero(tmp_path):
    lines = [f"{index + 1},{track_id},{x},{y},{w},{h},1,1,1.0" for index, track_id, x, y, w, h in ROWS]
    write_dataset(tmp_path, lambda _: {"gt/gt.txt": "\n".join(lines), "gt/labels.txt": "drone"})
    assert read_tracks(tmp_path) == EXPECTED_TRACKS
    assert read_pedestrian_annotations(tmp_path).rows[0, 2:6].tolist() == [4, 8, 20, 16]


def format_named_labels(label_format, class_names, label):
    """Return the files for one box of class `label`, in the first image."""
    index = class_names.index(label)
    categories = [{"id": 7 * number, "name": name} for number, name in enumerate(class_names)]
    annotation = {"image_id": 1, "category_id": 7 * index, "bbox": [5, 5, 9, 9]}
    coco = {
        "categories": categories,
        "images": [{"id": 1, "file_name": "1.png"}],
        "annotations": [annotation],
    }
    cvat_box = f'<box label="{label}" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    yolo_files = {"labels/1.txt": f"{index} 0.5 0.5 0.2 0.2"}
    return {
        "coco": {"coco.json": json.dumps(coco)},
        "cvat": {"annotations.xml": f'<annotations><image name="1.png">{cvat_box}</image></annotations>'},
        "mot": {"gt/gt.txt": f"1,1,5,5,9,9,1,{index + 1},1", "gt/labels.txt": "\n".join(class_names)},
        "darknet": {**yolo_files, "obj.names": "\r\n".join(class_names)},
        "yaml_list": {**yolo_files, "args.yaml": "epochs: 3", "drones.yml": f"names: {class_names}"},
        "yaml_mapping": {**yolo_files, "data.yaml": f"names: {dict(enumerate(class_names))}"},
    }[label_format]


@pytest.mark.parametrize("label_format", ["coco", "cvat", "mot", "darknet", "yaml_list", "yaml_mapping"])
@settings(max_examples=12)
@given(class_names=st.permutations(["Pedestrian", "car", "traffic_light", "kiosk"]), data=st.data())
def test_classes_are_matched_by_name(tmp_path_factory, label_format, class_names, data):
    expected_ids = {"Pedestrian": 2, "car": 0, "traffic_light": 1, "kiosk": -1}
    label = data.draw(st.sampled_from(class_names))
    root = write_dataset(
        tmp_path_factory.mktemp("names"), lambda _: format_named_labels(label_format, class_names, label)
    )
    (labels,) = find_dataset(root).labels
    actual = Classes(("car", "traffic light", "person")).match_labels(
        labels.rows[:, CLASS], labels.class_names
    )
    assert actual.tolist() == [expected_ids[label]]


@pytest.mark.parametrize(("label", "expected_id"), [("person", 1), ("dog", 3), ("static person", 7)])
def test_cvat_mot_classes_become_mot17_ids(tmp_path, label, expected_id):
    write_dataset(tmp_path, lambda _: format_named_labels("mot", ["dog", "static person", "person"], label))
    assert read_pedestrian_annotations(tmp_path).rows[:, CLASS].tolist() == [expected_id]


def test_visdrone_mot_omits_ignored_regions(tmp_path):
    lines = [f"{index + 1},{track_id},{x},{y},{w},{h},1,4,0,0" for index, track_id, x, y, w, h in ROWS]
    lines += ["1,1,0,0,30,30,0,0,0,0"] * 2
    write_dataset(tmp_path, lambda _: {"annotations/uav1_v.txt": "\n".join(lines)}, "sequences/uav1_v")
    assert read_tracks(tmp_path) == EXPECTED_TRACKS


def test_visdrone_mot_is_scored_for_people(tmp_path):
    lines = ["2,1,4,8,20,16,1,1,0,0", "1,2,4,8,20,16,1,4,0,0", "1,3,4,8,20,16,1,11,0,0"]
    write_dataset(tmp_path, lambda _: {"annotations/uav1_v.txt": "\n".join(lines)}, "sequences/uav1_v")
    (sequence,) = find_mot_sequences(tmp_path)
    truth = read_pedestrian_annotations(sequence.directory)
    assert truth.get_rows(0)[:, 6:].tolist() == [[1, 3], [0, 3]]
    assert truth.get_rows(1).tolist() == [[1, 1, 4, 8, 20, 16, 1, 1]]


def test_visdrone_det(tmp_path):
    write_dataset(tmp_path, lambda _: {"annotations/2.txt": "4,8,20,16,1,4,0,0\r\n0,0,9,9,0,0,0,0,\r\n"})
    dataset = find_dataset(tmp_path)
    (still,) = dataset.iterate_stills()
    assert (still.frame_index, still.boxes) == (1, ((4, 8, 20, 16),))
    assert dataset.labels[0].class_names[int(dataset.labels[0].rows[0, CLASS])] == "car"
