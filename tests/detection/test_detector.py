from contextlib import suppress

import cv2
import numpy as np
import onnx
import pytest

import edgekit
from edgekit import EdgekitError
from edgekit.backends.batcher import Batcher
from edgekit.detection.detector import suppress_overlaps
from edgekit.export.onnx_import import export_onnx

CELL_COUNT = 8 * 8 + 4 * 4 + 2 * 2


def write_detector(path, output, **metadata):
    """A detector for 64x64 that returns `output`, scaled by the first channel's value at the top left."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1, 3, 64, 64] images) => (float{list(output.shape)} output) <int64[4] zeros = {{0, 0, 0, 0}}> {{
            first = GatherND(images, zeros)
            seen = Mul(first, scores)
            output = Add(rest, seen)
        }}
    """)
    scores = np.where(output == 0.9, output, 0)
    for name, array in (("scores", scores), ("rest", output - scores)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def create_rows(count, width, index, values):
    output = np.zeros((1, count, width))
    output[0, index, : len(values)] = values
    return output


RAW_BGR, UNIT_RGB = (1, 0, 0), (0, 0, 255)


@pytest.mark.parametrize(
    ("layout", "output", "colour"),
    [
        ("yolox", create_rows(CELL_COUNT, 7, 2 * 8 + 5, (0, 0.5, 0, np.log(2), 1, 0.9)), RAW_BGR),
        ("ultralytics", create_rows(CELL_COUNT, 6, 3, (40, 20, 8, 16, 0.9)).transpose(0, 2, 1), UNIT_RGB),
        ("yolov5", create_rows(3 * CELL_COUNT, 7, 3, (40, 20, 8, 16, 1, 0.9)), UNIT_RGB),
        ("end-to-end", create_rows(300, 6, 0, (36, 12, 44, 28, 0.9, 0)), UNIT_RGB),
    ],
)
def test_each_layout_gets_its_pixel_convention_and_returns_frame_coordinates(
    tmp_path, layout, output, colour
):
    with edgekit.load_detector(write_detector(tmp_path / "detector.onnx", output), "onnxruntime") as detector:
        boxes, scores = detector.detect(np.full((320, 640, 3), colour, np.uint8))
        assert detector.layout == layout
        assert len(detector.detect(np.zeros((320, 640, 3), np.uint8))[0]) == 0
    np.testing.assert_allclose(boxes, [(360, 120, 80, 160)], 1e-5)
    np.testing.assert_allclose(scores, [0.9], 1e-5)


def test_other_networks_are_rejected(tmp_path):
    with pytest.raises(EdgekitError, match=r"shape \[1, 1000\]"):
        edgekit.load_detector(write_detector(tmp_path / "classifier.onnx", np.ones((1, 1000))), "onnxruntime")
    (tmp_path / "text.onnx").write_text("no model")
    with pytest.raises(EdgekitError, match="not an ONNX file"):
        edgekit.load_detector(tmp_path / "text.onnx")


RED_FRAME = np.full((320, 640, 3), UNIT_RGB, np.uint8)
NAMES = "{0: 'drone', 1: 'Traffic_Cone', 2: 'person'}"


def create_transposed_rows(cells, width, values):
    return create_rows(cells, width, 3, values).transpose(0, 2, 1)


def detect_objects(path, **options):
    with edgekit.load_detector(path, "onnxruntime", **options) as detector:
        boxes, _, classes = detector.detect_classes(RED_FRAME)
        return [
            (detector.classes.name(c), *box) for c, box in zip(classes, boxes.round().tolist(), strict=True)
        ]


def test_classes_by_name_and_number(tmp_path):
    output = create_transposed_rows(CELL_COUNT, 7, (40, 20, 8, 16, 0, 0.9))
    output[0, :, 9] = 40, 21, 8, 16, 0, 0, 0.9
    path = write_detector(tmp_path / "d.onnx", output, names=NAMES)
    cone, person = ("Traffic_Cone", 360, 120, 80, 160), ("person", 360, 130, 80, 160)
    assert detect_objects(path) == [person]
    assert detect_objects(path, classes=["traffic cone", 0]) == detect_objects(path, classes="1") == [cone]
    assert sorted(detect_objects(path, classes="all")) == [cone, person]
    for name, message in {"dron": "Did you mean drone", "3": "from 0 to 2"}.items():
        with pytest.raises(EdgekitError, match=message):
            detect_objects(path, classes=[name])


def test_a_bundle_keeps_its_class_names(tmp_path):
    path = write_detector(
        tmp_path / "d.onnx", create_transposed_rows(CELL_COUNT, 7, (40, 20, 8, 16, 0.9)), names=NAMES
    )
    export_onnx(path, tmp_path / "bundle")
    assert detect_objects(tmp_path / "bundle", classes=["drone"]) == [("drone", 360, 120, 80, 160)]


def test_only_eighty_unnamed_classes_get_coco_names(tmp_path):
    car = 40, 20, 8, 16, 0, 0, 0.9
    assert (
        detect_objects(
            write_detector(tmp_path / "d.onnx", create_transposed_rows(CELL_COUNT, 84, car)), classes=["car"]
        )[0][0]
        == "car"
    )
    with pytest.raises(EdgekitError, match="no names"):
        detect_objects(
            write_detector(tmp_path / "d.onnx", create_transposed_rows(CELL_COUNT, 7, car)), classes=["car"]
        )


ONE_CLASS = {"names": "{0: 'person'}"}
QUARTER_TURN = np.pi / 2


@pytest.mark.parametrize(
    ("output", "metadata"),
    [
        (create_transposed_rows(CELL_COUNT + 1, 5, (40, 20, 8, 16, 0.9)), {}),
        (create_transposed_rows(CELL_COUNT + 256, 5, (40, 20, 8, 16, 0.9)), {}),
        (
            create_transposed_rows(CELL_COUNT, 56, (40, 20, 8, 16, 0.9, 0.95, 0.95)),
            {"task": "pose", **ONE_CLASS},
        ),
        (
            create_transposed_rows(CELL_COUNT, 6, (40, 20, 16, 8, 0.9, QUARTER_TURN)),
            {"task": "obb", **ONE_CLASS},
        ),
        (create_rows(300, 7, 0, (40, 20, 16, 8, 0.9, 0, QUARTER_TURN)), {"task": "obb", **ONE_CLASS}),
        (create_rows(300, 57, 0, (36, 12, 44, 28, 0.9, 0, 31.5)), {}),
        (create_rows(CELL_COUNT, 6, 0, (36, 12, 44, 28, 0.9, 0)), {"end2end": "True", **ONE_CLASS}),
        (create_rows(300, 6, 0, (5 / 8, 5 / 8, 1 / 8, 1 / 2, 0.9, 0)), {"head": "RTDETRDecoder"}),
        (
            create_rows(300, 6, 0, (5 / 8, 5 / 8, 1 / 8, 1 / 2, 0.01, 0.8)),
            {"head": "RTDETRDecoder", "names": "['a', 'person']"},
        ),
        (
            create_rows(300, 84, 0, (5 / 8, 5 / 8, 1 / 8, 1 / 2, 0.9)),
            {"description": "Ultralytics RT-DETR-l model"},
        ),
        (
            create_transposed_rows(CELL_COUNT, 5, (40, 20, 8, 16, 0.9)),
            {
                "task": "detect",
                "description": "Ultralytics YOLO11n model trained on rtdetr_labels/data.yaml",
                **ONE_CLASS,
            },
        ),
        (create_rows(CELL_COUNT, 5, 3, (40, 20, 8, 16, 0.9)), {"task": "detect", **ONE_CLASS}),
    ],
    ids=[
        "P6",
        "P2",
        "pose",
        "oriented",
        "oriented list",
        "pose list",
        "list as long as a create_transposed_rows",
        "RT-DETR list",
        "RT-DETR of two classes",
        "RT-DETR",
        "YOLO trained on a path that contains rtdetr",
        "transposed Ultralytics with metadata",
    ],
)
def test_other_heads(tmp_path, output, metadata):
    path = write_detector(tmp_path / "d.onnx", output, **metadata)
    assert [box for _, *box in detect_objects(path, classes="all")] == [[360, 120, 80, 160]]


@pytest.mark.parametrize(
    ("output", "metadata", "message"),
    [
        (create_rows(300, 6, 0, (0.5, 0.5, 0.2, 0.2, 0.9, 0)), {}, "fractions of the image"),
        (create_rows(300, 84, 0, (0.5, 0.5, 0.2, 0.2, 0.9, 0.1)), {}, "shape"),
        (create_rows(300, 7, 0, (40, 20, 16, 8, 0.9, 0, 1)), {}, "of 7 numbers"),
        (create_transposed_rows(CELL_COUNT, 6, (40, 20, 16, 8, 0.9, 1.5)), {}, "several exporters"),
        (
            create_rows(3 * CELL_COUNT, 7, 3, (40, 20, 8, 16, 0.9)),
            {"names": NAMES},
            "2 classes, and its metadata names 3",
        ),
        (create_transposed_rows(CELL_COUNT, 6, ()), {"task": "classify"}, "its task is classify"),
        (create_transposed_rows(CELL_COUNT, 6, ()), {"names": "open('x')"}, "cannot be read"),
    ],
)
def test_ambiguous_outputs_are_rejected(tmp_path, output, metadata, message):
    with pytest.raises(EdgekitError, match=message):
        detect_objects(write_detector(tmp_path / "d.onnx", output, **metadata))


def test_an_embedding_output_is_not_read_as_mask_prototypes(tmp_path):
    output = create_transposed_rows(CELL_COUNT, 5, (40, 20, 8, 16, 0.9))
    model = onnx.load(write_detector(tmp_path / "d.onnx", output, task="detect", **ONE_CLASS))
    model.graph.node.append(onnx.helper.make_node("Relu", ["images"], ["embedding"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("embedding", 1, [1, 3, 64, 64]))
    onnx.save(model, tmp_path / "d.onnx")
    assert detect_objects(tmp_path / "d.onnx") == [("person", 360, 120, 80, 160)]


def test_nms_is_per_class_and_needs_no_batched_opencv_function(monkeypatch):
    monkeypatch.delattr(cv2.dnn, "NMSBoxesBatched", raising=False)
    boxes = np.array([[0, 0, 10, 10], [1, 0, 10, 10], [1, 0, 10, 10], [-40, 0, 10, 10]], np.float32)
    scores = np.array([0.6, 0.7, 0.9, 0.5], np.float32)
    classes = np.array([0, 0, 1, 0])
    assert suppress_overlaps(boxes, scores, classes).tolist() == [2, 1, 3]
    assert suppress_overlaps(boxes[:0], scores[:0], classes[:0]).tolist() == []


@pytest.mark.parametrize("classes", [["all"], ["no such class"]], ids=["loaded", "failed"])
def test_every_batcher_is_closed_with_its_gpu_memory(tmp_path, monkeypatch, classes):
    open_batchers = set()
    initialise, close = Batcher.__init__, Batcher.close

    def record_init(batcher, backend):
        initialise(batcher, backend)
        open_batchers.add(batcher)

    def record_close(batcher):
        close(batcher)
        open_batchers.discard(batcher)

    monkeypatch.setattr(Batcher, "__init__", record_init)
    monkeypatch.setattr(Batcher, "close", record_close)
    path = write_detector(tmp_path / "d.onnx", create_transposed_rows(CELL_COUNT, 5, (40, 20, 8, 16, 0.9)))
    with suppress(EdgekitError):
        assert detect_objects(path, classes=classes)
    assert not open_batchers


def test_min_score_as_a_percentage_is_rejected(tmp_path):
    path = write_detector(tmp_path / "d.onnx", create_transposed_rows(CELL_COUNT, 5, (40, 20, 8, 16, 0.9)))
    with pytest.raises(EdgekitError, match="min_score=30"):
        detect_objects(path, min_score=30)
