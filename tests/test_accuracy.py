"""Accuracy on real video: each model's absolute score, and INT8 against FP32.

A rounding difference, such as another CPU's, can lose one long track and move the mean success AUC by 0.04. INT8
is therefore compared with FP32 over many short tracks, each initialised from the ground truth.
"""

import dataclasses

import cv2
import numpy as np
import onnx
import pytest

import edgekit
from benchmarks import recovery
from edgekit.backends.functions import FunctionBackend
from edgekit.bundle.store import open_bundle
from edgekit.calib.pipeline import quantize
from edgekit.calib.search import load_int8
from edgekit.evaluation.one_pass import evaluate_tracker, require_sequences, track_target
from edgekit.evaluation.scoring import score_model
from edgekit.geometry import compute_iou
from edgekit.loading import create_model, load_model
from tests.support import mark_exhaustive, run_cli_json

pytestmark = pytest.mark.slow

# A track of TRACK_FRAME_COUNT frames starts every TRACK_STRIDE frames.
TRACK_FRAME_COUNT = 10
TRACK_STRIDE = 20
# Each track's IoU drop is clipped to this magnitude, so one diverging track moves the mean by less than 0.001.
MAX_TRACK_DROP = 0.1
MAX_MEAN_DROP = 0.003


def compute_track_iou(tracker, image_paths, true_boxes):
    """Return the mean IoU after the initial frame. A frame that is reported as lost counts as 0."""
    frames = (cv2.imread(str(path)) for path in image_paths)
    results = list(track_target(tracker, frames, true_boxes[0]))[1:]
    ious = compute_iou(np.array([result.box for result in results]), true_boxes[1:])
    return np.where([result.lost for result in results], 0, ious).mean()


def compute_short_track_ious(bundle, sequences):
    """Return the mean IoU of each short track in `sequences`."""
    track_ious = []
    with load_model(bundle, "onnxruntime") as tracker:
        for sequence in sequences:
            for index in range(0, len(sequence.boxes) - TRACK_FRAME_COUNT + 1, TRACK_STRIDE):
                span = slice(index, index + TRACK_FRAME_COUNT)
                track_ious.append(compute_track_iou(tracker, sequence.images[span], sequence.boxes[span]))
    assert len(track_ious) > 100
    return np.array(track_ious)


def compute_mean_drop(bundle, fp32_track_ious, sequences):
    """Return the mean over the short tracks of the clipped IoU drop from `fp32_track_ious` to `bundle`."""
    drops = fp32_track_ious - compute_short_track_ious(bundle, sequences)
    assert drops.any(), "the bundle gave exactly the FP32 tracks, so it ran no quantised graph"
    return np.clip(drops, -MAX_TRACK_DROP, MAX_TRACK_DROP).mean()


def compute_success_aucs(bundle, sequences):
    with load_model(bundle, "onnxruntime") as tracker:
        return np.array([row["success_auc"] for row in evaluate_tracker(tracker, sequences)["sequences"]])


def round_convolution_weights(bundle, bit_count):
    """Return an in-memory copy of the FP32 `bundle` with the `step` graph's weights rounded to `bit_count` bits."""
    files = {name: bundle.read(name) for name in bundle.manifest.files}
    model = onnx.load_from_string(files["step.fp32.onnx"])
    for initializer in model.graph.initializer:
        weights = onnx.numpy_helper.to_array(initializer)
        if weights.ndim == 4 and weights.dtype == np.float32:
            scale = np.abs(weights).max(axis=(1, 2, 3), keepdims=True).clip(1e-12) / (
                2 ** (bit_count - 1) - 1
            )
            initializer.CopyFrom(
                onnx.numpy_helper.from_array((weights / scale).round() * scale, initializer.name)
            )
    return dataclasses.replace(bundle, in_memory=files | {"step.fp32.onnx": model.SerializeToString()})


@pytest.fixture(scope="module")
def sequences(data):
    return require_sequences(data / "sot")


@pytest.fixture(scope="module")
def edgetrack_fp32_bundle():
    return open_bundle("edgetrack").with_precision("fp32")


@pytest.fixture(scope="module")
def edgetrack_fp32_ious(edgetrack_fp32_bundle, sequences):
    return compute_short_track_ious(edgetrack_fp32_bundle, sequences)


def test_included_tracker_on_whole_sequences(edgetrack_fp32_bundle, sequences):
    fp32_aucs = compute_success_aucs(edgetrack_fp32_bundle, sequences)
    int8_aucs = compute_success_aucs(open_bundle("edgetrack"), sequences)
    assert fp32_aucs.mean() >= 0.70
    # The median detects drift, which short tracks cannot show, and ignores a single lost track.
    assert np.median(fp32_aucs - int8_aucs) <= 0.01


def test_included_int8_tracker_matches_fp32(edgetrack_fp32_ious, sequences):
    assert compute_mean_drop(open_bundle("edgetrack"), edgetrack_fp32_ious, sequences) <= MAX_MEAN_DROP


def test_comparison_detects_5_bit_weights(edgetrack_fp32_bundle, edgetrack_fp32_ious, sequences):
    degraded_bundle = round_convolution_weights(edgetrack_fp32_bundle, bit_count=5)
    assert compute_mean_drop(degraded_bundle, edgetrack_fp32_ious, sequences) > MAX_MEAN_DROP


@pytest.mark.parametrize("seed", mark_exhaustive([1, 2, 3], except_for={1}))
def test_each_calibration_of_edgetrack_matches_fp32(
    seed, get_exported_bundle, edgetrack_fp32_ious, int8_is_faster, sequences, data, tmp_path
):
    with int8_is_faster:
        result = quantize(
            get_exported_bundle("edgetrack", "edgetrack"), data / "train_clips", tmp_path / "int8", seed=seed
        )
    assert compute_mean_drop(result.bundle, edgetrack_fp32_ious, sequences) <= MAX_MEAN_DROP


@pytest.mark.exhaustive
def test_siamfc_starter_weights_on_whole_sequences(siamfc_fp32_bundle, data):
    report = run_cli_json("eval", siamfc_fp32_bundle, data / "sot")
    assert report["frames"] == 2330
    assert report["success_auc"] >= 0.62


@pytest.mark.exhaustive
def test_siamfc_int8_matches_fp32_and_recovers_a_lost_target(
    siamfc_fp32_bundle, int8_is_faster, sequences, data, tmp_path
):
    with int8_is_faster:
        bundle = quantize(siamfc_fp32_bundle, data / "train_clips", tmp_path / "int8").bundle
    fp32_track_ious = compute_short_track_ious(open_bundle(siamfc_fp32_bundle), sequences)
    assert compute_mean_drop(bundle, fp32_track_ious, sequences) <= MAX_MEAN_DROP

    with edgekit.load(bundle.path) as tracker:
        figures = recovery.measure_scenarios(tracker, sequences)
    lost_while_absent, found_after_the_return = np.mean(list(figures.values()), axis=0)[:2]
    assert lost_while_absent >= 0.8
    assert found_after_the_return > 0.5


def test_osnet_in_fp32_and_in_every_int8_graph(osnet, data, tmp_path):
    before = run_cli_json("eval", osnet, data / "reid")
    assert (before["rank1"], before["map"]) == pytest.approx((0.968, 0.883), abs=0.003)
    bundle = quantize(osnet, data / "reid", tmp_path / "int8").bundle
    variants = [
        variant for variant in bundle.manifest.graphs["embed"].variants if variant.precision == "int8"
    ]
    assert variants
    for variant in variants:
        backend = FunctionBackend({"embed": load_int8(bundle.read(variant.file), variant.qdq)}, 4)
        assert (
            score_model(create_model(backend, bundle.manifest.settings), data / "reid")["map"]
            >= before["map"] - 0.005
        )
