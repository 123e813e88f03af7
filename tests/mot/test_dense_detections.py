"""Memory stays bounded when all detections overlap. The limits are scaled down, so that the tests are fast."""

import tracemalloc

import numpy as np
import pytest

from edgekit import MultiTracker
from edgekit.mot import assignment

FRAME = np.zeros((480, 640, 3), np.uint8)
BOX_COUNT = 1000


class RandomReidModel:
    """All embeddings are similar, and each detection index has its own."""

    def embed(self, frame, boxes):
        embeddings = np.random.default_rng(0).normal(1, 0.2, (len(boxes), 8))
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(assignment, "MAX_PAIRS", 10_000)
    monkeypatch.setattr("edgekit.geometry._CHUNK_PAIRS", 5_000)


@pytest.mark.parametrize(
    ("spread", "class_count", "reid", "last_timestamp"),
    [
        pytest.param(100, 1, None, 0.1, id="no NMS"),
        pytest.param(0, 1, None, 0.1, id="identical boxes"),
        pytest.param(300, 3, None, 0.1, id="several classes"),
        pytest.param(100, 1, RandomReidModel(), 0.1, id="appearance"),
        pytest.param(100, 1, RandomReidModel(), 5, id="recovery by appearance"),
    ],
)
def test_overlapping_boxes_keep_their_ids_without_a_dense_matrix(spread, class_count, reid, last_timestamp):
    corners = np.random.default_rng(0).uniform(0, spread, (BOX_COUNT, 2))
    boxes = np.c_[corners, np.tile((60, 150), (BOX_COUNT, 1))]
    classes = np.arange(BOX_COUNT) % class_count
    tracker = MultiTracker(reid, compensate_camera=False)
    tracemalloc.start()
    try:
        first = tracker.update(FRAME, boxes, timestamp=0, classes=classes)
        last = tracker.update(FRAME, boxes, timestamp=last_timestamp, classes=classes)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert first and [track.id for track in last] == [track.id for track in first]
    assert peak_bytes < 8 * BOX_COUNT**2
