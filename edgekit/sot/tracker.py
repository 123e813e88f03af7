"""The single-object tracker: it validates inputs, and batches the searches of its targets."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from edgekit.arrays import Array, Box, Feeds
from edgekit.backends.batcher import StatefulBatch
from edgekit.backends.input_checks import as_frame, validate_visible_box
from edgekit.backends.model import Model
from edgekit.backends.protocol import Backend
from edgekit.crops import Row
from edgekit.errors import EdgekitError
from edgekit.frame import FrameLike, unchanged
from edgekit.reid.embedder import Embedder
from edgekit.sot.families import create_target
from edgekit.sot.families.target import NEVER_LOST, Target, TrackerSettings
from edgekit.sot.frame_rate import FrameRateEstimator
from edgekit.sot.scene_change import SceneChange, SceneChangeDetector
from edgekit.sot.state import FrameContext, Result, Searches, TargetState, TargetStateMachine
from edgekit.sot.thresholds import RecoveryThresholds
from edgekit.units import require_pixel_boxes, validate_score_threshold

MAX_TARGETS = 1024
_NO_SCENE_CHANGE = SceneChange()


class Tracker(Model):
    """Tracks one target with `init` and `update`, or several with `add`, `remove` and `update_all`.

    Use it from one thread at a time. Frames are BGR uint8, [height, width, 3]. Boxes are x, y, w, h in pixels.

    Attributes:
        thresholds: The loss and recovery thresholds. A new value applies to the targets that are added later.
        time_lapse: Set it to True if frames are 8 s or more apart from the start. Otherwise such timestamps
            are rejected as milliseconds.
    """

    __slots__ = (
        "_frame_rate",
        "_frame_shape",
        "_lost_below",
        "_next_id",
        "_reid",
        "_scene_detector",
        "_settings",
        "_tracks",
        "thresholds",
        "time_lapse",
    )

    def __init__(self, backend: Backend, settings: TrackerSettings) -> None:
        super().__init__(backend)
        self.thresholds = RecoveryThresholds()
        self.time_lapse = False
        self._settings = settings
        self._lost_below = settings.lost_below
        self._reid: Embedder | None = None
        self._tracks: dict[int, TargetStateMachine] = {}
        self._frame_shape: tuple[int, ...] = ()
        self._next_id = 0
        self._frame_rate = FrameRateEstimator()
        self._scene_detector: SceneChangeDetector | None = None

    @property
    def settings(self) -> TrackerSettings:
        """The settings stored in the bundle."""
        return self._settings

    @property
    def lost_below(self) -> float:
        """The score below which a target is lost, from -1 to 1. At 0 or less, none is. It may be set at any time."""
        return self._lost_below

    @lost_below.setter
    def lost_below(self, score: float) -> None:
        self._lost_below = validate_score_threshold("lost_below", score, minimum=NEVER_LOST)

    @property
    def reid(self) -> Embedder | None:
        """An OSNet model that must confirm a lost person's return, or None. It may be set at any time."""
        return self._reid

    @reid.setter
    def reid(self, model: Embedder | None) -> None:
        if model is not None and not hasattr(model, "embed"):
            raise EdgekitError(
                f"reid cannot be a {type(model).__name__}.", "Set it to edgekit.load(OSNET_BUNDLE) or None."
            )
        for track in self._tracks.values():
            track.reid_verifier.set_model(model)
        self._reid = model

    @property
    def results(self) -> dict[int, Result]:
        """The latest result of each target, by id."""
        return {target_id: track.result for target_id, track in self._tracks.items()}

    @property
    def states(self) -> dict[int, TargetState]:
        """The state of each target, by id: tracking, lost or confirming."""
        return {target_id: track.state for target_id, track in self._tracks.items()}

    def warm_up(self) -> None:
        if not self._tracks:
            blank_frame = np.zeros((64, 64, 3), np.uint8)
            self.init(blank_frame, (16, 16, 32, 32))
            self.update(blank_frame)
            self.remove(0)
            self._next_id = 0

    def init(self, frame: FrameLike, box: Sequence[float], timestamp: float | None = None) -> Result:
        """Remove all targets, start one with id 0, and return its result.

        Args:
            frame: The target's first frame.
            box: The target in `frame`, as x, y, w, h in pixels.
            timestamp: The time of `frame` in seconds, as for `update_all`.
        """
        frame = self._validate_frame(frame)
        _validate_box(box, frame)
        frame_rate = FrameRateEstimator()
        if timestamp is not None:
            frame_rate.update(timestamp, self.time_lapse)
        for target_id in list(self._tracks):
            self.remove(target_id)
        self._next_id = 0
        self._frame_rate = frame_rate
        target_id = self.add(frame, box)
        return self._tracks[target_id].result

    def update(self, frame: FrameLike, timestamp: float | None = None) -> Result:
        """Return the result of the only target in the next `frame`. `timestamp` is as for `update_all`."""
        self._batcher.require_open()
        count = len(self._tracks)
        if count != 1:
            remedy = "Call update_all(frame)." if count else "Call init(frame, box) first."
            raise EdgekitError(f"The tracker has {count or 'no'} targets, and update requires one.", remedy)
        (result,) = self.update_all(frame, timestamp).values()
        return result

    def add(self, frame: FrameLike, box: Sequence[float]) -> int:
        """Start another target at `box` in `frame`, and return its id. Ids count from 0 and are not reused."""
        if len(self._tracks) >= MAX_TARGETS:
            raise EdgekitError(
                f"A tracker supports at most {MAX_TARGETS} targets at once.",
                "Remove the targets that have ended, or use `edgekit mot`.",
            )
        frame = self._validate_frame(frame)
        target, device_state, embedding = self._initialize_target(frame, box)
        track = TargetStateMachine(target, frame, embedding, self.thresholds)
        track.reid_verifier.set_model(self._reid)
        target_id = self._next_id
        self._batcher.add_row_state("step", target_id, device_state)
        self._tracks[target_id] = track
        self._next_id += 1
        return target_id

    def reseed(self, id: int, frame: FrameLike, box: Sequence[float]) -> Result:
        """Move a target to a new box and return its result. It keeps its id, template and memory.

        Args:
            id: The target's id. It may be lost.
            frame: The current frame.
            box: The target in `frame`, such as a detection, as x, y, w, h in pixels.
        """
        track = self._get_track(id)
        target, initial_state, embedding = self._initialize_target(self._validate_frame(frame), box)
        current_state = self._batcher.get_row_state(id)
        self._batcher.set_row_state(id, target.compute_reseeded_state(current_state, initial_state))
        track.reseed(target, embedding)
        return track.result

    def remove(self, id: int) -> None:
        """Stop tracking the target with this `id`."""
        self._get_track(id)
        self._batcher.remove_row_state(id)
        del self._tracks[id]
        if not self._tracks:
            self._frame_rate = FrameRateEstimator()
            self._scene_detector = None

    def update_all(self, frame: FrameLike, timestamp: float | None = None) -> dict[int, Result]:
        """Return each target's result in the next frame, by id.

        Args:
            frame: The next frame. If its size differs from the previous one's, it must show the same view.
            timestamp: Its time in seconds, on any non-decreasing clock. With None, frames are evenly spaced.
        """
        frame = self._validate_frame(frame)
        timing = self._frame_rate.update(timestamp, self.time_lapse)
        self._batcher.stage_timer.start()
        self._rescale_tracks(frame)
        if self._scene_detector:
            # A lost target needs several crops of the frame, which share one upload to the GPU.
            with unchanged(frame):
                scene_change = self._scene_detector.update(frame)
                self._run_searches(FrameContext(frame, timing, scene_change, self._lost_below))
        else:
            self._run_searches(FrameContext(frame, timing, _NO_SCENE_CHANGE, self._lost_below))
        results = self.results
        if not any(result.lost for result in results.values()):
            self._scene_detector = None
        elif self._scene_detector is None:
            self._scene_detector = SceneChangeDetector(self.thresholds)
            self._scene_detector.update(frame)
        self._batcher.stage_timer.finish("decision")
        return results

    def _run_searches(self, context: FrameContext) -> None:
        """Run the step graph on each batch until none of its targets requests another search."""
        for batch in self._batcher.stateful_batches:
            tracks = [self._tracks[target_id] for target_id in batch.keys]
            searches = [track.process_frame(context) for track in tracks]
            requests: list[Row | None] = [next(search) for search in searches]
            while any(requests):
                rows = [
                    request or track.get_padding_inputs(context.frame)
                    for request, track in zip(requests, tracks, strict=True)
                ]
                requests = list(map(_send_outputs, searches, self._run_step(batch, rows)))

    def _run_step(self, batch: StatefulBatch, rows: Sequence[Row]) -> list[Feeds]:
        """Run the step graph on `rows`, and return each row's outputs."""
        outputs = self._batcher.run_stateful_batch(batch, rows)
        if not all(map(math.isfinite, outputs["score"].flat)):
            raise EdgekitError(
                "The network's output overflowed on this frame: the score is not finite.",
                "Export the model with --precision fp32, and check its pixel conventions.",
            )
        return [{name: array[index] for name, array in outputs.items()} for index in range(len(rows))]

    def _initialize_target(
        self, frame: FrameLike, box: Sequence[float]
    ) -> tuple[Target, dict[str, Array], Array | None]:
        """Run the init graph. Return the target, its device state, and the verifier's embedding if there is one."""
        target = create_target(self._settings, frame, _validate_box(box, frame))
        self._batcher.stage_timer.start()
        self._rescale_tracks(frame)
        device_state = self._batcher.run_rows("init", [target.get_init_inputs(frame)])
        embedding = device_state.pop("embedding")[0] if "embedding" in device_state else None
        return target, device_state, embedding

    def _validate_frame(self, frame: FrameLike) -> FrameLike:
        self._batcher.require_open()
        return as_frame(frame, self.backend)

    def _get_track(self, target_id: int) -> TargetStateMachine:
        self._batcher.require_open()
        if target_id not in self._tracks:
            raise EdgekitError(
                f"There is no target {target_id}.", f"The ids in use are {list(self._tracks)}."
            )
        return self._tracks[target_id]

    def _rescale_tracks(self, frame: FrameLike) -> None:
        """Convert every target to the size of `frame`, if that has changed."""
        if frame.shape != self._frame_shape:
            self._frame_shape = frame.shape
            for track in self._tracks.values():
                track.rescale((frame.shape[1], frame.shape[0]))


def _validate_box(values: Sequence[float], frame: FrameLike) -> Box:
    """Return `values` as a box in pixels that is visible in `frame`."""
    # The unit check runs first, since `validate_visible_box` rejects a normalised box only for having no area.
    # `validate_visible_box` reports values that are not four numbers.
    with suppress(TypeError, ValueError):
        require_pixel_boxes(np.array(values, float).reshape(1, 4), frame.shape[1], frame.shape[0])
    return validate_visible_box(values, frame)


def _send_outputs(searches: Searches, outputs: Feeds) -> Row | None:
    """Return the inputs of the target's next search in this frame, or None if it has finished."""
    try:
        return searches.send(outputs)
    except StopIteration:
        return None
