"""The included tracker. These tests do not need torch."""

import hashlib

import cv2
import numpy as np
import pytest

import edgekit
from edgekit.bundle import included, probes
from edgekit.bundle.store import open_bundle
from edgekit.evaluation.one_pass import track_target
from edgekit.export.registry import MODELS
from edgekit.geometry import compute_iou
from tests.support import format_box, run_cli, run_cli_json


@pytest.fixture
def tracker(edgetrack):
    return edgetrack


def test_track_defaults_to_the_included_model(video, clip):
    result = run_cli("track", video, "--box", format_box(clip[1][0]))
    assert "the included edgetrack" in result.stderr
    rows = np.loadtxt(result.stdout.splitlines()[1:], delimiter=",")
    assert compute_iou(rows[:, 2:6], clip[1]).min() > 0.75 and not rows[:, 7].any()


def test_inspect_describes_the_backbone():
    backbone = run_cli_json("inspect", "edgetrack")["graphs"]["init"]["backbone"]
    assert backbone["input_size"] == [144, 144] and backbone["output_size"] == [15, 15]
    # 32 pixels with no padding, and then four padded 3x3 convolutions.
    assert backbone["stride"] == [8, 8] and backbone["receptive_field"] == [96, 96]
    assert backbone["padded_cells"] == 15**2 - 7**2


def test_a_local_bundle_takes_precedence_over_the_included_one(siamfc_fp32_bundle, tmp_path, monkeypatch):
    (tmp_path / "edgetrack").symlink_to(siamfc_fp32_bundle)
    monkeypatch.chdir(tmp_path)
    assert open_bundle("edgetrack").manifest.model == "siamfc_res22"


def test_the_included_bundle_matches_the_included_weights():
    """If this fails: python -m edgekit.export.starter.pack"""
    bundle, spec = open_bundle("edgetrack"), MODELS["edgetrack"]
    assert bundle.manifest.weights.sha256 == hashlib.sha256(spec.starter.path.read_bytes()).hexdigest()
    assert bundle.manifest.settings == spec.presets[spec.starter.preset]
    assert included.ARCHIVE_PATH.stat().st_size <= 8e6
    assert probes.unpack_probes(bundle.read("step.probes.npz"))


def test_the_box_follows_a_change_of_aspect_ratio(tracker, clip):
    frames, ground_truth = clip
    x_scales = np.linspace(1, 1.6, 20)
    stretched_frames = [
        cv2.warpAffine(frames[0], np.diag([x_scale, 1, 0])[:2], (1024, 480)) for x_scale in x_scales
    ]
    *_, last = track_target(tracker, stretched_frames, ground_truth[0])
    assert compute_iou(np.array(last.box), ground_truth[0] * (1.6, 1, 1.6, 1)) > 0.8


def test_an_absent_target_is_lost_and_recovered_at_another_position(tracker, clip):
    frames, ground_truth = clip
    tracker.init(frames[0], ground_truth[0])
    assert all(tracker.update(np.full_like(frames[0], 110)).lost for _ in range(3))
    results = [tracker.update(frames[20]) for _ in range(40)]
    assert not results[-1].lost and compute_iou(np.array(results[-1].box), ground_truth[20]) > 0.7


@pytest.mark.parametrize("box", [(5, 5, 2, 2), (0, 0, 640, 480), (-20, 200, 600, 4), (630, 470, 60, 60)])
def test_extreme_boxes_stay_finite_and_in_the_frame(tracker, clip, box):
    x, y, w, h = list(track_target(tracker, clip[0][:6], box))[-1].box
    assert 0 <= x + w / 2 <= 640 and 0 <= y + h / 2 <= 480 and 0 < w <= 640 and 0 < h <= 480


def test_lost_below_is_settable_and_validated(tracker, clip):
    frames, ground_truth = clip
    tracker.init(frames[0], ground_truth[0])
    tracker.lost_below = 1
    assert tracker.update(frames[1]).lost
    tracker.lost_below = -1
    assert not tracker.update(np.full_like(frames[0], 110)).lost
    for invalid_value in (40, float("nan"), "0.5", None):
        with pytest.raises(edgekit.EdgekitError, match="from -1"):
            tracker.lost_below = invalid_value


@pytest.mark.parametrize("name", ["settings", "backend", "size_rate", "lost_bellow"])
def test_read_only_and_unknown_attributes_cannot_be_set(tracker, name):
    with pytest.raises(AttributeError):
        setattr(tracker, name, 0.5)
