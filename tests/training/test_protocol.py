"""The validation protocol, and its batched evaluator."""

import numpy as np
import pytest

from edgekit.bundle.store import open_bundle
from edgekit.evaluation.one_pass import evaluate_tracker, require_sequences
from edgekit.export.training.pretraining.evaluator import score_shard
from edgekit.export.training.pretraining.protocol import Traversal, select_frames
from edgekit.loading import load_model


def test_traversals_skip_reverse_and_start_on_a_present_target():
    boxes = np.ones((8, 4))
    boxes[[4, 7]] = np.nan
    runs = select_frames(boxes, [Traversal(3), Traversal(-2), Traversal(1, 0.5), Traversal(1, 0.9)])
    assert [run.tolist() for run in runs] == [[0, 3, 6], [6, 4, 2, 0], [5, 6, 7]]


def test_batched_runs_score_as_eval_does(clips):
    with load_model(open_bundle("edgetrack").with_precision("fp32"), "onnxruntime") as tracker:
        rows = evaluate_tracker(tracker, require_sequences(clips))["sequences"]
    scores = score_shard("edgetrack", None, tracker.settings, [Traversal(1)], clips)
    assert scores == pytest.approx({row["name"]: row["success_auc"] for row in rows}, abs=0.007)
