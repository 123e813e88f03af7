"""The processor of `edgekit track`: a single-object tracker that follows given boxes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgekit.arrays import BgrImage
from edgekit.errors import EdgekitError
from edgekit.media.streams import Stream
from edgekit.pipeline.interfaces import Processor
from edgekit.pipeline.results import FrameResult, SourceFrame, TrackResult
from edgekit.sot.tracker import Tracker

log = logging.getLogger("edgekit")


@dataclass(frozen=True)
class TargetSpec:
    """A target at `box` (x, y, w, h in pixels) in frame `first_frame`, tracked through `last_frame` or to the end."""

    box: Sequence[float]
    first_frame: int = 0
    last_frame: int | None = None

    def includes_frame(self, index: int) -> bool:
        return self.first_frame <= index and (self.last_frame is None or index <= self.last_frame)


class TargetProcessor(Processor):
    """Tracks `targets` with `tracker`. A track's id is its index in `targets`.

    Args:
        tracker: A tracker from `edgekit.load`, which no other pipeline is using. Its earlier targets are removed.
        targets: Each one a `TargetSpec`, or a box (x, y, w, h in pixels) in the first frame.
        select_box: Without `targets`, it is called with the first frame's image, and returns the box to track.
        use_timestamps: If False, frames count as evenly spaced, and velocities are in pixels a frame.
    """

    def __init__(
        self,
        tracker: Tracker,
        targets: Sequence[TargetSpec | Sequence[float]] = (),
        *,
        select_box: Callable[[BgrImage], Sequence[float]] | None = None,
        use_timestamps: bool = True,
    ) -> None:
        if len(targets) == 0 and select_box is None:
            raise EdgekitError("targets is empty.", "Pass a list of boxes, such as [(120, 80, 64, 96)].")
        self.tracker = tracker
        self._targets = [
            target if isinstance(target, TargetSpec) else TargetSpec(target) for target in targets
        ]
        self._select_box = select_box
        self._use_timestamps = use_timestamps
        # Both are indexed by a target's index in `_targets`. `_tracker_ids` has only the active targets.
        self._tracker_ids: dict[int, int] = {}
        self._pending_targets: dict[int, TargetSpec] = {}

    def start(self, stream: Stream) -> None:
        if self._use_timestamps:
            # Only `init` discards the timestamps of an earlier run that ended with no target.
            self.tracker.init(np.zeros((64, 64, 3), np.uint8), (16, 16, 32, 32))
            self.tracker.time_lapse = True  # A stream's times are known to be seconds, however far apart.
        for tracker_id in self.tracker.results:
            self.tracker.remove(tracker_id)
        self._tracker_ids = {}
        self._pending_targets = dict(enumerate(self._targets))

    def process(self, frame: SourceFrame) -> FrameResult:
        if self._select_box and not self._targets:
            self._targets = [TargetSpec(self._select_box(frame.image), frame.index)]
            self._pending_targets = dict(enumerate(self._targets))
        self._remove_ended_targets(frame.index)
        self.tracker.update_all(frame.image, frame.seconds if self._use_timestamps else None)
        self._add_starting_targets(frame)
        results = self.tracker.results
        tracks = []
        for target_index, tracker_id in sorted(self._tracker_ids.items()):
            result = results[tracker_id]
            tracks.append(TrackResult(target_index, result.box, result.score, result.lost, result.velocity))
        return FrameResult(frame, tracks, self.tracker.stage_seconds)

    def finish(self) -> None:
        """Raise EdgekitError if no target started, and log a warning if only some did."""
        if not self._pending_targets:
            return
        first_frame = min(target.first_frame for target in self._pending_targets.values())
        cause = f"The run did not include frame {first_frame}, where a target starts."
        if len(self._pending_targets) == len(self._targets):
            raise EdgekitError(f"{cause} Nothing was tracked.", "Frames are counted from 0.")
        log.warning(cause)

    def _remove_ended_targets(self, frame_index: int) -> None:
        for target_index in list(self._tracker_ids):
            if not self._targets[target_index].includes_frame(frame_index):
                self.tracker.remove(self._tracker_ids.pop(target_index))

    def _add_starting_targets(self, frame: SourceFrame) -> None:
        for target_index, target in list(self._pending_targets.items()):
            if not target.includes_frame(frame.index):
                continue
            if target.first_frame < frame.index:
                log.warning(
                    "Frame %d was lost, so target %d starts in frame %d.",
                    target.first_frame,
                    target_index,
                    frame.index,
                )
            self._tracker_ids[target_index] = self.tracker.add(frame.image, target.box)
            del self._pending_targets[target_index]
