"""The real YOLOX-nano, rewritten to each exporter's output: it is decoded correctly or rejected, never misread."""

import cv2
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import edgekit
from edgekit import EdgekitError

# Nodes that turn `centres`, `sizes`, `objectness` and `class_scores` into each exporter's `result`.
TAILS = {
    "centre, objectness": "result = Concat<axis = 2>(centres, sizes, objectness, class_scores)",
    "centre, ones": "ones = Pow(objectness, zero)\nresult = Concat<axis = 2>(centres, sizes, ones, scores)",
    "centre": "result = Concat<axis = 2>(centres, sizes, scores)",
    "centre, class id": "result = Concat<axis = 2>(centres, sizes, best_score, class_id)",
    "corners": "result = Concat<axis = 2>(top_left, bottom_right, scores)",
    "corners, class id": "result = Concat<axis = 2>(top_left, bottom_right, best_score, class_id)",
    "normalised": "boxes = Concat<axis = 2>(centres, sizes)\nunit = Div(boxes, side)\n"
    "result = Concat<axis = 2>(unit, scores)",
}
DECODING = """
    offsets, log_sizes, objectness, class_scores = Split<axis = 2>(output, widths)
    in_cells = Add(offsets, cells)
    centres = Mul(in_cells, strides)
    exponents = Exp(log_sizes)
    sizes = Mul(exponents, strides)
    half_sizes = Mul(sizes, half)
    top_left = Sub(centres, half_sizes)
    bottom_right = Add(centres, half_sizes)
    scores = Mul(objectness, class_scores)
    best_score = ReduceMax<axes = [2]>(scores)
    best_index = ArgMax<axis = 2>(scores)
    class_id = Cast<to = 1>(best_index)
"""
# From RGB in [0, 1] to the BGR in [0, 255] that YOLOX was trained on.
RGB_INPUT = "bgr = Gather<axis = 1>(rgb, reverse)\nimages = Mul(bgr, white)"


@pytest.fixture(scope="module")
def yolox(data):
    return onnx.version_converter.convert_version(onnx.load(data / "weights/yolox_nano.onnx"), 13)


@pytest.fixture(scope="module")
def frame(data):
    return cv2.imread(str(min((data / "mot/TUD-Campus/img1").iterdir())))


@pytest.fixture(scope="module")
def expected(data, frame):
    detections = detect_objects(data / "weights/yolox_nano.onnx", frame, "yolox")
    assert len(detections) >= 4
    return detections


def detect_objects(path, frame, expected_layout, **options):
    with edgekit.load_detector(path, "onnxruntime", classes="all", **options) as detector:
        assert detector.layout == expected_layout
        return np.column_stack(detector.detect_classes(frame))


def write_export(path, yolox, tail, takes_rgb, is_transposed):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        g (float[1, 3, 416, 416] {"rgb" if takes_rgb else "images"}) => (float[1, A, B] final)
        <int64[4] widths = {{2, 2, 1, 80}}, int64[3] reverse = {{2, 1, 0}}, float white = {{255}},
         float half = {{0.5}}, float zero = {{0}}, float side = {{416}}> {{
            {RGB_INPUT if takes_rgb else ""}
            {DECODING}
            {TAILS[tail]}
            final = Transpose<perm = {[0, 2, 1] if is_transposed else [0, 1, 2]}>(result)
        }}
    """)
    nodes = list(model.graph.node)
    start = 2 if takes_rgb else 0
    del model.graph.node[:]
    model.graph.node.extend([*nodes[:start], *yolox.graph.node, *nodes[start:]])
    grid = np.array([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)], "f4")
    constants = [
        numpy_helper.from_array(grid[:, :2], "cells"),
        numpy_helper.from_array(grid[:, 2:], "strides"),
    ]
    model.graph.initializer.extend([*yolox.graph.initializer, *constants])
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("tail", "takes_rgb", "is_transposed", "layout"),
    [
        ("centre, objectness", False, False, "yolox-decoded"),
        ("centre, ones", True, False, "yolov6"),
        ("centre", True, True, "ultralytics"),
    ],
)
def test_a_layout_that_the_values_determine_is_inferred(
    tmp_path, yolox, frame, expected, tail, takes_rgb, is_transposed, layout
):
    path = write_export(tmp_path / "d.onnx", yolox, tail, takes_rgb, is_transposed)
    np.testing.assert_allclose(detect_objects(path, frame, layout), expected, atol=0.01)


@pytest.mark.parametrize(
    ("tail", "takes_rgb", "is_transposed", "layout"),
    [
        pytest.param("centre, objectness", True, False, "yolov6", id="YOLOv6 0.1"),
        pytest.param("centre, objectness", False, True, "yolox-decoded", id="transposed YOLOX"),
        pytest.param("centre", True, False, "ultralytics", id="transposed YOLOv8"),
        pytest.param("corners, class id", True, False, "deepstream-yolo", id="DeepStream-Yolo"),
        pytest.param("corners, class id", False, False, "deepstream-yolox", id="DeepStream-Yolo's YOLOX"),
    ],
)
def test_an_ambiguous_layout_is_never_misread_and_detector_format_resolves_it(
    tmp_path, yolox, frame, expected, tail, takes_rgb, is_transposed, layout
):
    path = write_export(tmp_path / "d.onnx", yolox, tail, takes_rgb, is_transposed)
    with pytest.raises(EdgekitError, match="--detector-format"):
        edgekit.load_detector(path, "onnxruntime")
    actual = detect_objects(path, frame, layout, detector_format=layout.upper())
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize(
    ("tail", "is_transposed", "detector_format"),
    [
        ("corners", True, None),
        ("normalised", False, None),
        ("normalised", True, None),
        ("centre, class id", False, None),
        ("centre, class id", False, "deepstream-yolo"),
        ("corners, class id", False, "yolox-decoded"),
        ("centre", False, "yolox"),
        ("centre", False, "no such format"),
    ],
)
def test_an_unsupported_or_contradicted_layout_is_rejected(
    tmp_path, yolox, tail, is_transposed, detector_format
):
    path = write_export(tmp_path / "d.onnx", yolox, tail, True, is_transposed)
    with pytest.raises(EdgekitError, match="--detector-format"):
        edgekit.load_detector(path, "onnxruntime", detector_format=detector_format)
