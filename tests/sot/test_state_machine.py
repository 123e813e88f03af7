"""State transitions, tunable thresholds and device state, with a scripted network."""

from dataclasses import replace

import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.backends.functions import FunctionBackend
from edgekit.sot.families.edgetrack import EdgeTrackSettings
from edgekit.sot.thresholds import RecoveryThresholds
from edgekit.sot.tracker import Tracker

FRAME = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)
BOX = 70, 50, 20, 20


class ScriptedNetwork:
    """Outputs `score` and no motion. The memory of the nth `init` is n, and `step` records the memories."""

    def __init__(self):
        self.score = 0.8
        self.init_count = 0
        self.memories = []

    def run_init(self, inputs):
        self.init_count += 1
        return {"memory": np.array([[self.init_count]], float), "embedding": np.ones((1, 1))}

    def run_step(self, inputs):
        self.memories = inputs["memory"][:, 0].tolist()
        row_count = len(self.memories)
        return {
            "score": np.full(row_count, self.score),
            "shift": np.zeros((row_count, 2)),
            "growth": np.ones((row_count, 2)),
            "embedding": np.ones((row_count, 1)),
        }


@pytest.fixture
def network():
    return ScriptedNetwork()


@pytest.fixture
def tracker(network):
    return Tracker(
        FunctionBackend({"init": network.run_init, "step": network.run_step}, 8), EdgeTrackSettings()
    )


def get_state_names(tracker, network, scores):
    """Start a target, and return its state after a frame with each of `scores`."""
    tracker.init(FRAME, BOX)
    names = []
    for score in scores:
        network.score = score
        result = tracker.update(FRAME)
        names.append(tracker.states[0].name)
        assert result.lost == (names[-1] != "TRACKING")
    return names


def test_recovery_passes_through_confirming(tracker, network):
    names = get_state_names(tracker, network, [0.8, 0.1, 0.1, 0.1, 0.1, 0.8, 0.8])
    assert names == ["TRACKING", *["LOST"] * 4, "CONFIRMING", "TRACKING"]


def test_a_candidate_whose_score_falls_is_dropped(tracker, network):
    assert get_state_names(tracker, network, [0.8, 0.1, 0.1, 0.8, 0.1])[-2:] == ["CONFIRMING", "LOST"]


def test_one_result_ends_a_brief_loss(tracker, network):
    assert get_state_names(tracker, network, [0.8, 0.1, 0.8]) == ["TRACKING", "LOST", "TRACKING"]


def test_thresholds_are_tunable(tracker, network):
    scores = [0.8, 0.1, 0.1, 0.1, 0.1, *[0.8] * 9]
    assert get_state_names(tracker, network, scores).count("CONFIRMING") == 1
    tracker.thresholds = replace(tracker.thresholds, confirmation_evidence=1.0)
    assert get_state_names(tracker, network, scores).count("CONFIRMING") == 4


@pytest.mark.parametrize(
    ("name", "value"), [("velocity_decay", 1), ("scan_step", 0), ("near_radius", -1), ("edge_depth", np.nan)]
)
def test_invalid_thresholds_are_rejected(name, value):
    with pytest.raises(EdgekitError, match=name):
        RecoveryThresholds(**{name: value})


def test_reseed_and_remove_change_only_the_row_of_their_id(tracker, network):
    for _ in range(3):
        tracker.add(frame=FRAME, box=BOX)
    tracker.reseed(id=1, frame=FRAME, box=BOX)
    tracker.update_all(frame=FRAME, timestamp=None)
    assert network.memories == [1, (2 + 4) / 2, 3]
    tracker.remove(id=0)
    assert list(tracker.update_all(FRAME)) == [1, 2]
    assert network.memories == [3, 3]
