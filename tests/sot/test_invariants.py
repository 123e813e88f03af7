"""Invariants of every family for any graph outputs. The graphs are scripted."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit.backends.functions import FunctionBackend
from edgekit.sot.families import FAMILIES
from edgekit.sot.tracker import Tracker

FRAME = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
IMPORTED_SETTINGS = {
    "crop": "context",
    "template_size": 32,
    "search_size": 64,
    "template_factor": 1,
    "search_factor": 2,
}
IMPORTED_SETTINGS |= {"decoder": "sides", "scores": "sigmoid", "stride": 8}
boxes = st.tuples(st.floats(0, 62), st.floats(0, 46), st.floats(2, 100), st.floats(1, 90))
output_values = st.tuples(st.floats(0, 1), st.floats(-64, 64), st.floats(0.4, 2.5), st.integers(0, 2))


def create_outputs(score, shift, growth, scale):
    values = {"score": score, "shift": (shift, -shift), "growth": (growth, 1 / growth), "scale": scale}
    values |= {"proposal": (shift, -shift, 64 * growth, 64 / growth), "penalty": 1}
    return {name: np.array([value], np.float64) for name, value in values.items()}


def create_settings(kind):
    return FAMILIES[kind].settings(lost_below=0.5, **(IMPORTED_SETTINGS if kind == "imported" else {}))


def create_scripted_tracker(kind, step, batch_size=1):
    """Each target's device state is the order in which it was added."""
    order_counter = iter(range(99))
    graphs = {"init": lambda feeds: {"order": np.array([next(order_counter)])}, "step": step}
    return Tracker(FunctionBackend(graphs, batch_size), create_settings(kind))


@pytest.mark.parametrize("kind", FAMILIES)
def test_families_are_keyed_by_the_settings_kind(kind):
    assert create_settings(kind).kind == kind


@pytest.mark.parametrize("kind", FAMILIES)
@given(box=boxes, script=st.lists(output_values, min_size=1, max_size=4))
def test_boxes_stay_near_the_frame_and_lost_follows_the_score(kind, box, script):
    outputs = {}
    tracker = create_scripted_tracker(kind, lambda feeds: outputs)
    tracker.init(FRAME, box)
    was_lost = False
    for values in script:
        outputs.update(create_outputs(*values))
        result = tracker.update(FRAME)
        x, y = result.box.centre
        assert -64.001 <= x <= 128.001 and -48.001 <= y <= 96.001
        assert 1 <= result.box.w <= 128 and 1 <= result.box.h <= 96
        assert result.score == values[0] and np.isfinite(result.velocity).all()
        # Recovery requires a higher score than tracking does.
        assert result.lost == (values[0] < 0.5) or (result.lost and was_lost)
        was_lost = result.lost


@given(st.lists(st.none() | st.integers(0, 9), max_size=14), st.integers(1, 4))
def test_device_state_is_kept_per_target_across_add_and_remove(removals, batch_size):
    def step(feeds):
        assert len(feeds["order"]) == len(feeds["search"]) <= batch_size
        rows = [create_outputs(0.5 + order / 100, 0, 1, 1) for order in feeds["order"]]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    tracker = create_scripted_tracker("siamrpn", step, batch_size)
    active_ids = []
    for index in removals:
        if index is None or not active_ids:
            active_ids.append(tracker.add(FRAME, (10, 10, 20, 20)))
        else:
            tracker.remove(active_ids.pop(index % len(active_ids)))
    scores = [(target_id, result.score) for target_id, result in tracker.update_all(FRAME).items()]
    assert scores == [(target_id, 0.5 + target_id / 100) for target_id in active_ids]
