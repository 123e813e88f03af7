"""Both trackers reject arguments in the wrong unit, with the same errors."""

import numpy as np
import pytest

from edgekit import EdgekitError, MultiTracker
from edgekit.backends.functions import FunctionBackend
from edgekit.sot.families.siamfc import SiamFCSettings
from edgekit.sot.tracker import Tracker

FRAME = np.zeros((48, 64, 3), np.uint8)
BOX = 10, 10, 20, 20


def create_tracker():
    outputs = {"score": np.ones(1), "shift": np.zeros((1, 2)), "scale": np.ones(1)}
    return Tracker(FunctionBackend({"init": lambda _: {}, "step": lambda _: outputs}), SiamFCSettings())


def run_tracker(timestamps, box=BOX, time_lapse=False):
    """Return the number of frames with a result."""
    tracker = create_tracker()
    tracker.time_lapse = time_lapse
    results = [tracker.init(FRAME, box, timestamps[0])]
    results += [tracker.update(FRAME, timestamp) for timestamp in timestamps[1:]]
    return sum(not result.lost for result in results)


def run_multi_tracker(timestamps, box=BOX, time_lapse=False):
    """Return the number of frames with a result."""
    tracker = MultiTracker(time_lapse=time_lapse)
    return sum(len(tracker.update(FRAME, [box], timestamp=timestamp)) for timestamp in timestamps)


both_trackers = pytest.mark.parametrize("run_frames", [run_tracker, run_multi_tracker])


@both_trackers
@pytest.mark.parametrize(
    ("timestamps", "message"),
    [
        ([1.7e12], "milliseconds"),
        ([1_700_000_000_000_000_000], "milliseconds"),
        ([0, 33, 67], "milliseconds"),
        ([5e6, 5.033e6, 5.067e6], "milliseconds"),
        ([4.0, 3.1], "earlier than the previous timestamp, 4.0"),
        ([0, np.inf], "not a finite number"),
        (["0.5"], "not a finite number"),
    ],
)
def test_invalid_timestamps_are_rejected(run_frames, timestamps, message):
    with pytest.raises(EdgekitError, match=message):
        run_frames(timestamps)


@both_trackers
def test_long_intervals_in_seconds_are_accepted(run_frames):
    assert run_frames([0, 33, 67], time_lapse=True) == 3
    assert run_frames([1.7e9, 1.7e9 + 60, 1.7e9 + 60.1, 1.7e9 + 120, 1.7e9 + 180]) == 5
    assert run_frames([np.float32(0), 0, 20, 20]) == 4


def test_intervals_are_per_frame_when_only_some_frames_have_timestamps():
    assert run_tracker([0, None, 10, None, 20]) == 5


@both_trackers
@pytest.mark.parametrize("box", [(0.2, 0.3, 0.1, 0.4), (0, 0, 1, 1)])
def test_normalised_boxes_are_rejected(run_frames, box):
    with pytest.raises(EdgekitError, match="look normalised"):
        run_frames([0], box)


@pytest.mark.parametrize("value", [30, np.nan, "0.3", None, -2])
def test_invalid_score_thresholds_are_rejected(value):
    with pytest.raises(EdgekitError, match=r"min_score=.* not a valid score"):
        MultiTracker(min_score=value)
    with pytest.raises(EdgekitError, match=r"min_score=.* not a valid score"):
        MultiTracker().min_score = value
    with pytest.raises(EdgekitError, match=r"lost_below=.* not a valid score"):
        create_tracker().lost_below = value


@pytest.mark.parametrize(
    ("name", "value"), [("memory_seconds", -1), ("memory_seconds", np.nan), ("most_remembered", 0.5)]
)
def test_invalid_limits_on_lost_tracks_are_rejected(name, value):
    with pytest.raises(EdgekitError, match=name):
        MultiTracker(**{name: value})
