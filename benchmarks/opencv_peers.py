"""Adapters that give cv2.TrackerNano and cv2.TrackerVit edgekit's `init` and `update` interface."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2

from edgekit.arrays import BgrImage, Box
from edgekit.sot.state import Result


class OpenCvTracker:
    def __init__(self, tracker_class: Any, **files: Path) -> None:
        self._tracker_class = tracker_class
        self._parameters = tracker_class.Params()
        for name, path in files.items():
            setattr(self._parameters, name, str(path))

    def init(self, frame: BgrImage, box: Sequence[float]) -> Result:
        self._tracker = self._tracker_class.create(self._parameters)
        self._tracker.init(frame, tuple(round(value) for value in box))
        return Result(Box(*box), 1.0, False)

    def update(self, frame: BgrImage) -> Result:
        is_tracked, box = self._tracker.update(frame)
        return Result(Box(*box), 1.0, not is_tracked)


def create_opencv_trackers(directory: Path) -> dict[str, OpenCvTracker]:
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    backbone, head = (directory / f"nanotrack_{part}_sim.onnx" for part in ("backbone", "head"))
    return {
        "cv2.TrackerNano": OpenCvTracker(cv2.TrackerNano, backbone=backbone, neckhead=head),
        "cv2.TrackerVit": OpenCvTracker(cv2.TrackerVit, net=directory / "vitTracker.onnx"),
    }
