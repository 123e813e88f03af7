"""Count the people, or other classes, that cross a line, in each direction.

python examples/count_crossings.py SOURCE X1,Y1,X2,Y2 [CLASS ...]
"""

import sys
from collections import Counter
from contextlib import closing

import numpy as np

import edgekit

# An object has crossed once it is this fraction of its own height past the line, so that jitter is not counted.
MARGIN_FRACTION = 0.1


class CountingLine:
    """Counts crossings of each box's bottom centre. Left and right are as seen from (x1, y1), facing (x2, y2)."""

    def __init__(self, x1: float, y1: float, x2: float, y2: float) -> None:
        self.counts: Counter[str] = Counter(left=0, right=0)
        self._start = np.array([x1, y1])
        self._length = np.hypot(x2 - x1, y2 - y1)
        self._direction = np.array([x2 - x1, y2 - y1]) / self._length
        # Each track's last position outside the margin: (distance along the line, offset to its right).
        self._last_positions: dict[int, tuple[float, float]] = {}

    def update_track(self, track_id: int, box: tuple[float, float, float, float]) -> None:
        x, y, w, h = box
        dx, dy = np.array([x + w / 2, y + h]) - self._start
        along = dx * self._direction[0] + dy * self._direction[1]
        offset = dy * self._direction[0] - dx * self._direction[1]
        if abs(offset) < MARGIN_FRACTION * h:
            return
        last_along, last_offset = self._last_positions.get(track_id, (along, offset))
        self._last_positions[track_id] = along, offset
        if offset * last_offset < 0:
            crossed_at = last_along + (along - last_along) * last_offset / (last_offset - offset)
            if 0 <= crossed_at <= self._length:
                self.counts["right" if offset > 0 else "left"] += 1

    def remove_track(self, track_id: int) -> None:
        self._last_positions.pop(track_id, None)


def main(source: str, endpoints: str, *classes: str) -> None:
    line = CountingLine(*map(float, endpoints.split(",")))
    tracker = edgekit.MultiTracker()
    with edgekit.load_detector(classes=classes) as detector, closing(edgekit.open_stream(source)) as stream:
        for captured in stream.frames():
            boxes, scores, class_ids = detector.detect_classes(captured.frame)
            for track in tracker.update(captured.frame, boxes, scores, captured.seconds, classes=class_ids):
                line.update_track(track.id, track.box)
            for track in tracker.ended:
                line.remove_track(track.id)
    print(f"To the left: {line.counts['left']}. To the right: {line.counts['right']}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
