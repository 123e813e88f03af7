"""Trackers imported from ONNX files. None of this needs torch."""

import itertools

import cv2
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import edgekit
from edgekit import EdgekitError
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.trt.builder import find_tensorrt_module
from edgekit.calib.pipeline import quantize
from edgekit.evaluation.one_pass import evaluate_tracker, require_sequences, track_target
from edgekit.export.onnx_trackers import export_tracker
from edgekit.geometry import compute_iou
from tests.support import mark_exhaustive, run_cli_expecting_error, run_cli_json

SETTINGS = """
[graph]
template = "z"
search = "x"
score = "cls"
box = "loc"
[pixels]
order = "rgb"
white = 1
mean = [0.4, 0.5, 0.6]
std = [0.2, 0.3, 0.4]
[tracker]
crop = "context"
template_size = 32
search_size = 64
template_factor = 1
search_factor = 2
decoder = "anchors"
anchor_ratios = [0.5, 1, 2]
anchor_scales = [2]
scores = "softmax"
stride = 8
penalty = 0.1
window_influence = 0.3
"""
# Each tracker's files, model name, and success AUC on data/sot when run by OpenCV or a reference loop.
PUBLISHED = {
    "nanotrack_v2": (("nanotrack_backbone_sim", "nanotrack_head_sim"), "nanotrack", 0.693),
    "nanotrack_v3": (("nanotrackv3_head", "nanotrackv3_backbone"), "nanotrack", 0.682),
    "vittrack": (("object_tracking_vittrack_2023sep",), "vittrack", 0.624),
    "fear_xs": (("fear_xs_template", "fear_xs_track"), "onnx_tracker", 0.741),
}


def save_model(path, text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["": 13]> {text}')
    random = np.random.default_rng(len(text))
    for name, shape in shapes.items():
        model.graph.initializer.append(
            numpy_helper.from_array(random.normal(0, 0.1, shape).astype("f4"), name)
        )
    onnx.save(model, path)
    return path


@pytest.fixture
def rpn_files(tmp_path):
    """A backbone that declares only the search's size, and a head with three anchors."""
    backbone = (
        "g (float[1, 3, 64, 64] image) => (float[1, 8, 8, 8] out) { out = Conv<strides = [8, 8]>(image, w) }"
    )
    head = """g (float[1, 8, 4, 4] z, float[1, 8, 8, 8] x) => (float[1, 6, 5, 5] cls, float[1, 12, 5, 5] loc) {
        adjusted = Conv(z, wz)
        kernel = Transpose<perm = [1, 0, 2, 3]>(adjusted)
        matches = Conv<group = 8, kernel_shape = [4, 4]>(x, kernel)
        bounded = Tanh(matches)
        cls = Conv(bounded, wc)
        loc = Conv(bounded, wl)
    }"""
    (tmp_path / "rpn.toml").write_text(SETTINGS)
    return [
        save_model(tmp_path / "backbone.onnx", backbone, w=(8, 3, 8, 8)),
        save_model(tmp_path / "head.onnx", head, wz=(8, 8, 1, 1), wc=(6, 8, 1, 1), wl=(12, 8, 1, 1)),
    ]


def test_anchors_are_decoded_as_in_pysot(rpn_files, tmp_path):
    bundle = export_tracker("onnx_tracker", rpn_files, tmp_path / "b", settings=tmp_path / "rpn.toml")
    init, step = (load_graph(bundle.read(f"{name}.fp32.onnx")) for name in ("init", "step"))
    assert [node.op_type for node in onnx.load(bundle.path / "init.fp32.onnx").graph.node].count("Conv") == 2
    backbone = onnx.load(rpn_files[0])
    for value in (*backbone.graph.input, *backbone.graph.output):
        value.type.tensor_type.ClearField("shape")
    encode, head = load_graph(backbone.SerializeToString()), load_graph(rpn_files[1].read_bytes())

    def compute_features(crop):
        image = (crop[..., ::-1] / 255 - (0.4, 0.5, 0.6)) / (0.2, 0.3, 0.4)
        return encode({"image": image.transpose(0, 3, 1, 2).astype("f4")})["out"]

    def compute_padded_size(w, h):
        return np.sqrt((w + (w + h) / 2) * (h + (w + h) / 2))

    for seed in range(5):
        random = np.random.default_rng(seed)
        exemplar, search = (random.integers(0, 256, (1, size, size, 3), np.uint8) for size in (32, 64))
        last_w, last_h = random.uniform(10, 24, 2)
        maps = head({"z": compute_features(exemplar), "x": compute_features(search)})
        candidates = []
        for anchor, row, column in np.ndindex(3, 5, 5):
            anchor_w, anchor_h = [(22, 10), (16, 16), (10, 20)][anchor]
            dx, dy, dw, dh = maps["loc"][0, anchor::3, row, column]
            odds = np.exp(maps["cls"][0, anchor::3, row, column])
            w, h = anchor_w * np.exp(dw), anchor_h * np.exp(dh)
            ratios = np.array(
                [compute_padded_size(w, h) / compute_padded_size(last_w, last_h), last_w / last_h * h / w]
            )
            penalty = np.exp(-0.1 * (np.maximum(ratios, 1 / ratios).prod() - 1))
            score = odds[1] / odds.sum()
            ranking_score = 0.7 * penalty * score + 0.3 * np.hanning(5)[row] * np.hanning(5)[column]
            box = 8 * (column - 2) + dx * anchor_w, 8 * (row - 2) + dy * anchor_h, w, h
            candidates.append((ranking_score, *box, penalty, score))
        outputs = step(
            {"search": search, "shape": np.float32([[last_w, last_h]]), **init({"exemplar": exemplar})}
        )
        actual = [*outputs["proposal"][0], outputs["penalty"][0], outputs["score"][0]]
        assert actual == pytest.approx(max(candidates)[1:], abs=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('score = "cls"', 'score = "class"', "gives cls, loc"),
        ("template_size = 32", "template_size = 40", r"backbone gives \[1, 8, 5, 5\]"),
        ('decoder = "anchors"', 'decoder = "sides"', "`score` output has shape"),
        ('decoder = "anchors"', 'decoder = "centre_size"', "reads an `offset`"),
        ("stride = 8", "stride = 32", "do not fit a search of 64"),
        ("stride = 8", "", "missing required field `stride`"),
        ('order = "rgb"', "", "does not state order"),
    ],
)
def test_settings_that_do_not_match_the_files_are_reported(rpn_files, tmp_path, old, new, message):
    (tmp_path / "rpn.toml").write_text(SETTINGS.replace(old, new))
    with pytest.raises(EdgekitError, match=message):
        export_tracker("onnx_tracker", rpn_files, tmp_path / "b", settings=tmp_path / "rpn.toml")
    assert not (tmp_path / "b").exists()


def test_missing_or_unrelated_files_are_reported(rpn_files, tmp_path):
    with pytest.raises(EdgekitError, match="no file computes them"):
        export_tracker("onnx_tracker", rpn_files[1:], tmp_path / "b", settings=tmp_path / "rpn.toml")
    with pytest.raises(EdgekitError, match="head of a published nanotrack"):
        export_tracker("nanotrack", rpn_files, tmp_path / "b")
    assert "needs its ONNX files" in run_cli_expecting_error("export", "vittrack", "-o", tmp_path / "b")


@pytest.fixture
def get_published_bundle(data, get_shared_bundle, request):
    def get_bundle(name):
        files, model, _ = PUBLISHED[name]
        weights = [data / "peers" / f"{file}.onnx" for file in files]
        settings = request.config.rootpath / "examples/fear_xs.toml" if name == "fear_xs" else None
        return get_shared_bundle(
            name, lambda path: export_tracker(model, weights, path, settings=settings, precision="fp16")
        )

    return get_bundle


@pytest.mark.skipif(not hasattr(cv2, "TrackerVit"), reason="the reference is OpenCV 4.9 or later")
@pytest.mark.parametrize("name", ["nanotrack_v2", "vittrack"])
def test_boxes_match_opencv(name, get_published_bundle, data):
    files = [str(data / "peers" / f"{file}.onnx") for file in PUBLISHED[name][0]]
    tracker_class = cv2.TrackerVit if name == "vittrack" else cv2.TrackerNano
    parameters = tracker_class.Params()
    for key, file in zip(["net"] if name == "vittrack" else ["backbone", "neckhead"], files, strict=True):
        setattr(parameters, key, file)
    (sequence,) = require_sequences(data / "sot" / "David")
    frames, initial_box = list(itertools.islice(sequence.frames, 10)), sequence.boxes[0].astype(int).tolist()
    opencv = tracker_class.create(parameters)
    opencv.init(frames[0], initial_box)
    expected = np.array([initial_box, *(opencv.update(frame)[1] for frame in frames[1:])], float)
    with edgekit.load(get_published_bundle(name), "onnxruntime") as tracker:
        boxes = np.array([result.box for result in track_target(tracker, frames, initial_box)])
    assert compute_iou(boxes, expected).min() > 0.8


@pytest.mark.parametrize("name", PUBLISHED)
def test_several_targets_are_tracked(name, get_published_bundle, clip):
    frames, truth = clip
    with edgekit.load(get_published_bundle(name), "onnxruntime") as tracker:
        tracker.add(frames[0], (40, 40, 90, 90))
        disc = tracker.add(frames[0], truth[0])
        results = [tracker.update_all(frame)[disc] for frame in frames[1:10]]
    assert compute_iou(np.array([result.box for result in results]), truth[1:10]).min() > 0.6


def test_temporary_low_score_does_not_change_the_track(get_published_bundle, clip):
    frames, truth = clip
    with edgekit.load(get_published_bundle("nanotrack_v2"), "onnxruntime") as tracker:
        baseline_boxes = [result.box for result in track_target(tracker, frames[:8], truth[0])]
        results = [tracker.init(frames[0], truth[0])]
        for index, frame in enumerate(frames[1:8]):
            tracker.lost_below = 1 if index < 3 else 0.5
            results.append(tracker.update(frame))
    assert results[2].lost and not results[-1].lost
    assert [result.box for result in results] == baseline_boxes


@pytest.mark.slow
@pytest.mark.parametrize("name", mark_exhaustive(PUBLISHED, except_for={"nanotrack_v2"}))
def test_accuracy_before_and_after_quantising(name, get_published_bundle, data, tmp_path):
    int8 = quantize(get_published_bundle(name), data / "train_clips", tmp_path / "int8", method="mse")
    has_no_int8_graph = not int8.results[0].content
    for bundle in (
        [get_published_bundle(name)] if has_no_int8_graph else [get_published_bundle(name), int8.bundle.path]
    ):
        with edgekit.load(bundle, "onnxruntime") as tracker:
            assert (
                evaluate_tracker(tracker, require_sequences(data / "sot"))["success_auc"]
                > PUBLISHED[name][2] - 0.02
            )
    if find_tensorrt_module():
        engines = run_cli_json("build", int8.bundle.path, "--dry-run")["engines"]
        assert {engine["precision"] for engine in engines} >= {"fp16"}
