import os
from dataclasses import replace

import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.backends.specs import ONNX_RUNTIME, TENSORRT
from edgekit.demo import isolation, tracking
from edgekit.demo.backends import find_usable_backends
from edgekit.media.frames import open_source
from tests.jetson.test_offline_cores import orin  # noqa: F401
from tests.support import run_cli_json, write_tree

GROUND_TRUTH = np.array([[10.0, 10, 40, 40]] * 4)


@pytest.mark.slow
def test_demo_runs_without_torch_and_preserves_existing_files(tmp_path):
    write_tree(tmp_path, {"site/torch.py": "raise ImportError(name='torch')", "out/clip.mp4": "existing"})
    paths = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    report = run_cli_json("demo", "-o", tmp_path / "out", env={**os.environ, "PYTHONPATH": paths})
    assert [row["ran"] for row in report["bundles"]][:2] == ["fp32", "int8"]
    assert all(row["success_auc"] > 0.75 and row["iou_with_cpu"] > 0.9 for row in report["bundles"])
    assert {"board", "onnxruntime", "tensorrt"} <= set(report["machine"])
    assert len(list(open_source(tmp_path / "out/run2/track.mp4"))) == 120
    assert (tmp_path / "out/clip.mp4").read_text() == "existing"


def test_each_row_reports_the_actual_precision_and_error(monkeypatch):
    def fake_track_clip(backend, precision, clip, box):
        valid_run = tracking._TrackingRun(precision, GROUND_TRUTH, 1.0)
        if backend == ONNX_RUNTIME.name:
            return valid_run
        if precision == "fp32":
            raise EdgekitError("The engine gives wrong results.", "")
        return (
            replace(valid_run, ran="fp16")
            if precision == "int8"
            else replace(valid_run, boxes=GROUND_TRUTH + 9)
        )

    monkeypatch.setattr(tracking, "_track_clip", fake_track_clip)
    monkeypatch.setattr(isolation, "run_in_subprocess", lambda function, *arguments: function(*arguments))
    rows = list(tracking.compare_precisions([ONNX_RUNTIME, TENSORRT], None, GROUND_TRUTH))
    assert [(row.requested, row.ran, row.fault) for row in rows[2:]] == [
        ("fp32", None, "The engine gives wrong results."),
        ("fp16", "fp16", "Its boxes differ from the CPU's."),
        ("int8", "fp16", None),
    ]
    assert [row.iou_with_cpu for row in tracking.compare_precisions([TENSORRT], None, GROUND_TRUTH)] == [
        None
    ] * 3


def test_subprocess_crash_raises_edgekit_error():
    with pytest.raises(EdgekitError, match="crashed"):
        isolation.run_in_subprocess(os._exit, 134)


@pytest.mark.slow
def test_the_gpu_path_runs_every_precision(fake_builder, video, clip, monkeypatch):
    monkeypatch.setattr("edgekit.backends.trt.builder.load_builder_for_gpu", lambda gpu: fake_builder)
    monkeypatch.setattr(isolation, "run_in_subprocess", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(tracking, "_TIMED_FRAMES", 2)
    rows = list(tracking.compare_precisions(find_usable_backends("auto"), video, clip[1]))
    assert [(row.ran, row.fault) for row in rows[2:]] == [("fp32", None), ("fp16", None), ("int8", None)]


def test_with_cores_offline_only_the_gpu_is_used(fake_builder, orin, monkeypatch):  # noqa: F811
    monkeypatch.setattr("edgekit.backends.trt.builder.load_builder_for_gpu", lambda gpu: fake_builder)
    assert find_usable_backends("auto") == [TENSORRT]
    with pytest.raises(EdgekitError, match="power mode"):
        find_usable_backends("onnxruntime")
