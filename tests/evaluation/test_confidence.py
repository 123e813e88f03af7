import numpy as np
import pytest

from edgekit.evaluation.confidence import compute_confidence_interval
from tests.support import run_cli_json, write_sequence


def test_the_interval_is_students():
    # The standard error is 0.1 / sqrt(3), and the 97.5% quantile of t with 2 degrees of freedom is 4.303.
    assert compute_confidence_interval([0.4, 0.5, 0.6]) == pytest.approx((0.2516, 0.7484), abs=1e-4)


def test_the_interval_is_clipped_and_needs_two_values():
    assert compute_confidence_interval([0.1, 0.9]) == (0, 1)
    assert compute_confidence_interval([0.5]) is None


def test_eval_reports_the_interval_of_its_sequences(clip, tmp_path):
    frames, boxes = clip
    for index in range(3):
        true_boxes = boxes[:4] + np.outer(np.arange(4), (index, 0, 0, 0))
        write_sequence(tmp_path / f"disc{index}", frames[:4], true_boxes)
    report = run_cli_json("eval", "edgetrack", tmp_path)
    expected = compute_confidence_interval([row["success_auc"] for row in report["sequences"]])
    low, high = report["confidence_intervals"]["success_auc"]
    assert low < report["success_auc"] < high
    assert (low, high) == pytest.approx(expected, abs=1e-3)
