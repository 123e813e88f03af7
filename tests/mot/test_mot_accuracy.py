"""The documented accuracy on real video."""

import numpy as np
import pytest

import edgekit
from edgekit.datasets.annotations import Annotations, read_annotations, read_detections
from edgekit.evaluation import mot

pytestmark = pytest.mark.slow


@pytest.fixture
def reid(osnet_msmt):
    pytest.importorskip("trackeval")
    with edgekit.load(osnet_msmt) as model:
        yield model


def test_reid_improves_hota_and_idf1(reid, data):
    clips = mot.find_mot_sequences(data / "mot")
    with_reid, motion_only = (mot.evaluate_sequences(model, clips) for model in (reid, None))
    assert with_reid["hota"] >= max(0.50, motion_only["hota"] + 0.04)
    assert with_reid["idf1"] >= max(0.70, motion_only["idf1"] + 0.07)


def test_reid_improves_hota_on_each_moving_camera(reid, data):
    clips = mot.find_mot_sequences(data / "mot_moving")
    with_reid, motion_only = (mot.evaluate_sequences(model, clips) for model in (reid, None))
    assert with_reid["hota"] >= 0.475
    for reid_row, motion_row in zip(with_reid["sequences"], motion_only["sequences"], strict=True):
        assert reid_row["hota"] > motion_row["hota"]


def test_hota_when_detecting_on_every_fifth_frame(reid, data):
    clips = mot.find_mot_sequences(data / "mot" / "TUD-Campus")
    assert mot.evaluate_sequences(reid, clips, detect_every=5)["hota"] >= 0.55


def test_camera_shake_costs_little_hota_only_with_compensation(reid, data):
    (clip,) = mot.find_mot_sequences(data / "mot" / "TUD-Campus")
    detections, ground_truth = read_detections(clip.detections_path), read_annotations(clip.ground_truth_path)

    def compute_hota(max_shift, **options):
        tracker = edgekit.PeopleTracker(reid, **options)
        shifts = np.random.default_rng(0).integers(-max_shift, max_shift + 1, (clip.frames.length, 2))
        tracks = []
        for index, (frame, shift) in enumerate(zip(clip.frames, shifts, strict=True)):
            boxes, scores = detections.get_detections(index)
            shifted_frame = np.roll(frame, shift, (1, 0))
            tracks.append(tracker.update(shifted_frame, boxes + np.pad(shift, (0, 2)), scores, index / 25))
        rows = ground_truth.rows.copy()
        rows[:, 2:4] += shifts[rows[:, 0].astype(int)]
        return mot.score_tracks(tracks, Annotations(ground_truth.path, rows))["hota"]

    static_hota = compute_hota(0)
    assert compute_hota(35) >= static_hota - 0.03
    assert compute_hota(35, compensate_camera=False) < static_hota - 0.1
