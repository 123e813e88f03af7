"""The gate's metrics: a detector's scores and boxes, each part of another graph's outputs, and too little data."""

import cv2
import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.backends.functions import FunctionBackend
from edgekit.backends.graph_model import GraphModel
from edgekit.bundle.settings import GraphSettings, TensorSpec
from edgekit.bundle.store import open_bundle
from edgekit.calib.agreement import compute_output_agreement
from edgekit.calib.detectors import create_detector_scorer, read_labelled_frames, scale_labels_to_input
from edgekit.calib.pipeline import quantize
from edgekit.detection.detector import Detector
from edgekit.detection.layout_inference import LayoutHints
from edgekit.evaluation import mot
from edgekit.evaluation.detection import ImageDetections, compute_mean_average_precision
from edgekit.validation.reference import load_reference
from tests.support import write_tree

SETTINGS = GraphSettings({"images": TensorSpec("uint8", (1, 64, 64, 3))}, {}, "images", letterbox=True)


def create_ultralytics_output(seed):
    """[1, box and two scores, 84 cells], with three objects."""
    random = np.random.default_rng(seed)
    output = np.concatenate(
        [random.uniform(8, 56, (2, 84)), random.uniform(8, 16, (2, 84)), np.zeros((2, 84))]
    )
    output[4, random.choice(84, 3, replace=False)] = random.uniform(0.5, 0.9, 3)
    return output[None].astype("f4")


OUTPUTS = [create_ultralytics_output(seed) for seed in range(10)]
FAULTS = {
    "scores fall": [1, 1, 1, 1, 0.7, 1],
    "scores vanish": [1, 1, 1, 1, 0, 1],
    "boxes grow": [1, 1, 1.3, 1.3, 1, 1],
}


def create_scorer(outputs):
    blank_output = outputs[0] * np.array(FAULTS["scores vanish"], "f4")[:, None]
    model = GraphModel(FunctionBackend({"main": lambda feeds: {"out": blank_output}}), SETTINGS)
    return create_detector_scorer(model, LayoutHints(), [{"out": output} for output in outputs])


@pytest.mark.parametrize("gains", FAULTS.values(), ids=FAULTS)
def test_a_detector_is_scored_by_its_scores_and_boxes(gains):
    scorer = create_scorer(OUTPUTS)
    assert scorer.compute_score([{"out": output[..., ::-1] * 1.001} for output in OUTPUTS]) > 0.999
    assert scorer.compute_score([{"out": output * np.array(gains)[:, None]} for output in OUTPUTS]) < 0.95


def test_a_detector_with_no_detections_is_scored_by_its_raw_outputs(caplog):
    assert create_scorer([output * np.array(FAULTS["scores vanish"])[:, None] for output in OUTPUTS]) is None
    assert "finds only 0 objects" in caplog.text


def test_an_ambiguous_layout_is_not_guessed_and_detector_format_resolves_it(caplog):
    outputs = [{"out": output.transpose(0, 2, 1)} for output in OUTPUTS]
    model = GraphModel(FunctionBackend({"main": lambda feeds: outputs[0]}), SETTINGS)
    assert create_detector_scorer(model, LayoutHints(), outputs) is None
    assert "--detector-format" in caplog.text
    scorer = create_detector_scorer(model, LayoutHints(detector_format="ultralytics"), outputs)
    assert scorer.compute_score([{"out": entry["out"] * FAULTS["scores fall"]} for entry in outputs]) < 0.95
    with pytest.raises(EdgekitError, match="does not have the yolox layout"):
        create_detector_scorer(model, LayoutHints(detector_format="yolox"), outputs)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_small_values_are_not_hidden_by_large_ones(axes):
    expected = [output.transpose(axes) for output in OUTPUTS]
    halved = [(output * np.array([1, 1, 1, 1, 0.5, 1])[:, None]).transpose(axes) for output in OUTPUTS]
    assert compute_output_agreement(halved, expected) < 0.8
    assert compute_output_agreement([output * 1.001 for output in expected], expected) > 0.999


def test_map_counts_hits_misses_and_ignored_boxes():
    boxes = np.array([[0, 0, 10, 10], [20, 0, 10, 10], [40, 0, 10, 10], [60, 0, 10, 10]], float)
    labels = ImageDetections(boxes[:3], np.array([1, 1, 0]), np.zeros(3))
    # In order: the ignored box, a hit, a false positive, and a hit at an IoU of 0.72.
    detections = ImageDetections(
        boxes[[2, 0, 3, 1]] * np.c_[np.ones((4, 3)), [1, 1, 1, 0.72]], np.array([4, 3, 2, 1]), np.zeros(4)
    )
    assert compute_mean_average_precision([detections], [labels]) == pytest.approx(
        (5 * (1 + 2 / 3) / 2 + 5 / 2) / 10
    )


def test_yolo_and_mot_labels_are_scaled_to_the_network_input(tmp_path):
    write_tree(
        tmp_path, {"yolo/labels/val/1.txt": "0 0.5 0.25 0.25 0.5\r\n", "mot/gt/gt.txt": "1,1,49,1,32,32,1\n"}
    )
    for directory in ("yolo/images/val", "mot/img1"):
        (tmp_path / directory).mkdir(parents=True)
        cv2.imwrite(str(tmp_path / directory / "1.png"), np.zeros((64, 128, 3), np.uint8))
    for name in ("yolo", "mot"):
        (item,) = read_labelled_frames(tmp_path / name, 5, np.random.default_rng(0))
        assert scale_labels_to_input(item, SETTINGS).detections.boxes.tolist() == [[24, 0, 16, 16]]


def test_a_few_short_tracks_do_not_pass_the_gate(clip, tmp_path):
    with pytest.raises(EdgekitError, match=r"too little data(.|\n)*3 held-out tracks(.|\n)*--max-drop 0.034"):
        quantize("edgetrack", [clip], tmp_path / "int8")


@pytest.mark.slow
def test_yolox_in_int8_keeps_its_hota(yolox_int8, data):
    pytest.importorskip("trackeval")
    bundle, scores = open_bundle(yolox_int8), []
    for file in ("main.fp32.onnx", "main.int8.tensorrt.onnx"):
        backend = FunctionBackend({"main": load_reference(bundle.read(file))})
        detector = Detector(backend, bundle.manifest.settings, LayoutHints())
        scores.append(mot.evaluate_sequences(None, mot.find_mot_sequences(data / "mot"), detector)["hota"])
    assert scores[1] > scores[0] - 0.01
