"""Each stage gets a known delay on a fake clock, which has to appear in that stage alone."""

import sys
import time
from unittest.mock import Mock

import numpy as np
import pytest

from edgekit.backends.functions import FunctionBackend
from edgekit.bundle.settings import ReidSettings
from edgekit.camera_motion import CameraMotionEstimator
from edgekit.crops import Resize
from edgekit.media.frames import Source
from edgekit.mot import association
from edgekit.pipeline.multi_object import MultiObjectProcessor
from edgekit.pipeline.sources import IterableStream
from edgekit.profiling.latency import time_model_calls, time_processor
from edgekit.reid.embedder import Embedder

BOXES = np.array([(10.0, 10, 20, 40)])


@pytest.fixture
def add_delay(monkeypatch):
    """`add_delay(seconds, function)` wraps `function` to advance the fake clock. Nothing else advances it."""
    now = [0.0]
    for name, module in list(sys.modules.items()):
        if name.startswith("edgekit.") and getattr(module, "perf_counter", None) is time.perf_counter:
            monkeypatch.setattr(module, "perf_counter", lambda: now[0])

    def wrap_with_delay(seconds, function):
        def call_with_delay(*arguments):
            now[0] += seconds
            return function(*arguments)

        return call_with_delay

    return wrap_with_delay


@pytest.fixture
def source(add_delay):
    return Source(lambda: map(add_delay(1, np.copy), np.zeros((3, 64, 64, 3), np.uint8)), 3, 30)


@pytest.fixture
def osnet(add_delay, monkeypatch):
    monkeypatch.setattr(Resize, "extract_into", add_delay(2, Resize.extract_into))
    network = add_delay(4, lambda feeds: {"embeddings": np.ones((len(feeds["crops"]), 512), np.float32)})
    return Embedder(FunctionBackend({"embed": network}), ReidSettings())


def test_model_delays_are_attributed_to_their_stages(osnet, source):
    timing = next(time_model_calls(osnet, source, BOXES))
    assert timing == {"decode": 1, "crop": 2, "copy": 0, "network": 4, "total": 7}


def test_multi_object_delays_are_attributed_to_their_stages(osnet, source, add_delay, monkeypatch):
    detect = add_delay(8, lambda *arguments: (BOXES, None, None))
    detections = Mock(person_class=0, class_ids=None, detect=detect, match_frames=lambda stream: None)

    monkeypatch.setattr(CameraMotionEstimator, "update", add_delay(16, lambda *arguments: None))
    monkeypatch.setattr(association, "match_detections", add_delay(32, association.match_detections))
    timings = time_processor(MultiObjectProcessor(detections, osnet, detect_every=2), IterableStream(source))
    assert next(timings) == {
        "decode": 1,
        "detect": 8,
        "camera_motion": 16,
        "embed": 6,
        "associate": 32,
        "total": 63,
    }
    assert next(timings)["detect"] == 0
