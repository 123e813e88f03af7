"""Redetection of a lost target: re-ID, the size penalty, and continuation without a verifier."""

import numpy as np
import pytest

import edgekit
from edgekit.arrays import Box
from edgekit.bundle.store import open_bundle
from edgekit.geometry import compute_iou
from edgekit.media.generated import generate_clip
from edgekit.sot.families import create_target
from edgekit.sot.families.edgetrack import EdgeTrackSettings
from edgekit.sot.proposals import ProposalGenerator
from edgekit.sot.redetection import Redetector, SearchKind, SearchResult
from edgekit.sot.scene_change import SceneChange, is_search_area_blank
from edgekit.sot.search_region import SearchRegion
from edgekit.sot.thresholds import RecoveryThresholds

SCENE = next(iter(generate_clip(1, seed=3)[0]))[:240, :320]
PATCH = next(iter(generate_clip(1, seed=4)[0]))[::6, ::6][:64, :64]


def render_frame(x=None, y=None):
    frame = SCENE.copy()
    if x is not None:
        frame[y : y + 64, x : x + 64] = PATCH
    return frame


class PositionReidModel:
    """A fake re-ID model, for which a box at x >= 150 shows a different person."""

    def embed(self, frame, boxes):
        return np.array([[box[0] < 150, box[0] >= 150] for box in boxes], float)

    def embed_crops(self, crops):
        np.testing.assert_array_equal(crops, [PATCH])
        return np.array([[1.0, 0.0]])


@pytest.mark.parametrize("reid_timing", [None, "before init", "after init"])
def test_a_distant_target_is_recovered_unless_reid_rejects_it(siamfc_int8_bundle, reid_timing):
    with edgekit.load(siamfc_int8_bundle, "onnxruntime") as tracker:
        tracker.reid = PositionReidModel() if reid_timing == "before init" else None
        tracker.init(render_frame(20, 20), (20, 20, 64, 64))
        before = tracker.update(render_frame(22, 20))
        if reid_timing == "after init":
            tracker.reid = PositionReidModel()
        occluded = [tracker.update(render_frame()) for _ in range(3)]
        assert not before.lost and all(result.lost for result in occluded)
        after = [tracker.update(render_frame(240, 160)) for _ in range(30)][-1]
    assert after.lost == bool(reid_timing)
    assert reid_timing or compute_iou(np.array(after.box), np.array([240, 160, 64, 64])) > 0.7


def create_redetector(last_seen, trusted_size):
    thresholds = RecoveryThresholds()
    proposals = ProposalGenerator(SCENE, last_seen.box, thresholds)
    region = SearchRegion(last_seen, (0, 0), trusted_size, proposals, thresholds)
    return Redetector(region, baseline_score=0.8, thresholds=thresholds)


@pytest.mark.parametrize(("size", "is_recovered"), [((22, 40), True), ((70, 40), False)])
def test_a_candidate_must_match_the_last_trusted_size(size, is_recovered):
    oversized = create_target(EdgeTrackSettings(), SCENE, Box(100, 100, 70, 40))
    redetector = create_redetector(oversized, (20, 40))
    redetector.begin_frame(1, SceneChange())
    kind, origin = redetector.select_search(is_first_search=True)
    assert origin.size == pytest.approx((28, 56))
    result = SearchResult(kind, oversized.copy_at_position(oversized.centre, size), 0.7, np.ones(1), 0.8)
    assert redetector.update(result, 0.55) == is_recovered


def test_without_a_verifier_a_low_scoring_track_continues_until_it_recovers(siamfc_int8_bundle):
    settings = open_bundle(siamfc_int8_bundle).manifest.settings
    last_seen, *trajectory = (create_target(settings, SCENE, Box(x, 100, 20, 20)) for x in range(60, 260, 10))
    redetector = create_redetector(last_seen, last_seen.size)
    for target in trajectory:
        redetector.begin_frame(1, SceneChange())
        if target is not trajectory[0]:
            assert redetector.select_search(is_first_search=True)[0] is SearchKind.CONTINUATION
        score = 0.45 if target is trajectory[-1] else 0.2
        assert redetector.update(SearchResult(SearchKind.CONTINUATION, target, score), lost_below=0.4) == (
            target is trajectory[-1]
        )
        assert redetector.get_best_estimate() is target


@pytest.mark.parametrize(("contrast", "is_blank"), [(0, True), (10, False)])
def test_a_faint_target_in_sensor_noise_is_not_a_blank_area(contrast, is_blank):
    frame = np.random.default_rng(0).normal(100, 2, SCENE.shape).astype(np.uint8)
    frame[100:120, 100:120] += contrast
    target = create_target(EdgeTrackSettings(), frame, Box(100, 100, 20, 20))
    assert is_search_area_blank(frame, target, RecoveryThresholds().blank_contrast) == is_blank
