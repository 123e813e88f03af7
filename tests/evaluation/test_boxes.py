import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.evaluation.boxes import compute_one_pass_scores, compute_presence_rates

ABSENT = [np.nan] * 4


def test_scores_follow_otb_and_skip_absent_frames():
    ground_truth = np.array([[0, 0, 10, 10]] * 3 + [ABSENT] * 2)
    track = np.array([[0, 0, 10, 10], [0, 0, 10, 5.2], [21, 0, 10, 10], [0, 0, 1, 1], [0, 0, 1, 1]])
    assert compute_one_pass_scores(track, ground_truth) == pytest.approx(
        {"success_auc": (20 + 11 + 0) / 63, "precision": 2 / 3}
    )


def test_a_true_positive_overlaps_the_target_and_is_not_lost():
    ground_truth = np.array([[0, 0, 10, 10]] * 4 + [ABSENT] * 3)
    track = np.array([[0, 0, 10, 10], [0, 0, 10, 10], [0, 0, 10, 4], *[[0, 0, 10, 6]] * 4])
    lost = np.array([False, True, False, False, True, True, False])
    assert compute_presence_rates(track, lost, ground_truth) == {
        "true_positive_rate": 2 / 4,
        "true_negative_rate": 2 / 3,
    }
    assert compute_presence_rates(track[:4], lost[:4], ground_truth[:4])["true_negative_rate"] is None


BOXES = st.lists(st.tuples(*[st.integers(-500, 500)] * 2, *[st.integers(1, 500)] * 2), min_size=1, max_size=8)


@given(BOXES, st.integers(0, 30))
def test_scores_do_not_increase_with_distance_from_ground_truth(boxes, shift):
    ground_truth = np.array(boxes, float)
    near, far = (
        compute_one_pass_scores(ground_truth + np.array([x, 0, 0, 0]), ground_truth)
        for x in (shift, 2 * shift)
    )
    assert all(0 <= far[name] <= near[name] <= 1 for name in near)
