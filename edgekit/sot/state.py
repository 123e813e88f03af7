"""The state machine of one target. Its thresholds are in `RecoveryThresholds`.

| From             | To         | When                                                                           |
|------------------|------------|--------------------------------------------------------------------------------|
| TRACKING         | LOST       | The score is below `lost_below`, or the verifier's similarity falls abruptly   |
| LOST             | CONFIRMING | A search result becomes the candidate                                          |
| CONFIRMING       | LOST       | The candidate is dropped or fails re-ID, or the scene or frame size changes    |
| LOST, CONFIRMING | TRACKING   | A result is confirmed and passes re-ID; `reseed`; or `lost_below <= 0`         |

Several transitions may occur in one frame. `Result.lost` is True in both LOST and CONFIRMING.
"""

import copy
import math
from collections.abc import Generator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from edgekit.arrays import Array, Box, Feeds
from edgekit.crops import Point, Row, Size
from edgekit.frame import FrameLike
from edgekit.sot.families.target import Target
from edgekit.sot.frame_rate import FrameTiming
from edgekit.sot.proposals import ProposalGenerator
from edgekit.sot.redetection import Redetector, SearchKind, SearchResult
from edgekit.sot.scene_change import SceneChange, is_search_area_blank
from edgekit.sot.search_region import SearchRegion
from edgekit.sot.thresholds import RecoveryThresholds
from edgekit.sot.velocity import VelocityEstimator
from edgekit.sot.verification import AppearanceModel, ReidVerifier

# Yields one row of the step graph's inputs per search, and is sent that row's outputs.
Searches = Generator[Row, Feeds, None]


@dataclass(frozen=True)
class Result:
    """One target in one frame.

    Attributes:
        box: x, y, w, h in pixels. It is only an estimate if `lost` is True.
        score: The tracker's confidence, at most 1.
        lost: Whether the target is not visible.
        velocity: Of the box's centre, in pixels per second, or per frame if there are no timestamps.
    """

    box: Box
    score: float
    lost: bool
    velocity: Point = (0.0, 0.0)


class TargetState(Enum):
    TRACKING = auto()
    LOST = auto()
    CONFIRMING = auto()


class FrameContext(NamedTuple):
    """The inputs of one update, which all targets share."""

    frame: FrameLike
    timing: FrameTiming
    scene_change: SceneChange
    lost_below: float


class _Measurement(NamedTuple):
    """The step graph's `outputs` for a search centred on `origin`, with the verified score and the similarity."""

    origin: Target
    outputs: Feeds
    score: float
    similarity: float


class _ScoreBaseline:
    """The running mean of a target's scores. A frame is trusted if it scores at least `trusted_ratio` of that."""

    def __init__(self, min_update_rate: float, trusted_ratio: float) -> None:
        self.is_trusted = True
        self._min_update_rate = min_update_rate
        self._trusted_ratio = trusted_ratio
        self._mean = self._trusted_mean = 1.0
        self._sample_count = 0

    def update(self, score: float) -> None:
        self._sample_count += 1
        self._mean += max(1 / self._sample_count, self._min_update_rate) * (score - self._mean)
        self.is_trusted = score >= self._trusted_ratio * self._mean
        if self.is_trusted:
            self._trusted_mean = self._mean

    def restore_trusted_mean(self) -> float:
        """Discard the scores since the last trusted frame, and return the mean."""
        self._mean = self._trusted_mean
        return self._mean


class TargetStateMachine:
    """One target's state. It runs no graph itself, so that the tracker can batch the searches of all targets.

    Args:
        target: The target in its first frame.
        frame: That frame.
        embedding: The verifier's embedding of the target, or None if the network has no verifier.
        thresholds: See `RecoveryThresholds`.
    """

    def __init__(
        self, target: Target, frame: FrameLike, embedding: Array | None, thresholds: RecoveryThresholds
    ) -> None:
        self.state = TargetState.TRACKING
        self.result = Result(target.box, 1.0, False)
        self.reid_verifier = ReidVerifier(frame, target.box, thresholds)
        self._thresholds = thresholds
        self._target = target
        self._trusted_size = target.size
        self._motion = VelocityEstimator()
        self._proposals = ProposalGenerator(frame, target.box, thresholds)
        self._redetector: Redetector | None = None  # None in TRACKING.
        self._previous_similarity = 0.0
        self._appearance: AppearanceModel | None = None
        trusted_ratio = thresholds.trusted_score_ratio
        if embedding is not None:
            self._appearance = AppearanceModel(embedding, thresholds.embedding_update_rate)
            trusted_ratio = thresholds.verified_trusted_score_ratio
        self._baseline = _ScoreBaseline(thresholds.baseline_update_rate, trusted_ratio)

    def process_frame(self, context: FrameContext) -> Searches:
        """Run the searches of one frame, and update `state` and `result`."""
        if self._redetector and context.lost_below <= 0:
            self._enter_tracking(self._redetector.get_best_estimate(), self.result.score)

        if self.state is TargetState.TRACKING:
            yield from self._track_target(context)
        else:
            yield from self._redetect_target(context, is_first_search=True)

        if self.state is not TargetState.TRACKING:
            yield from self._redetect_target(context, is_first_search=False)

    def get_padding_inputs(self, frame: FrameLike) -> Row:
        """Return inputs that leave the device state unchanged, for a call that only other targets need."""
        return self._target.get_step_inputs(frame, False)

    def reseed(self, target: Target, embedding: Array | None) -> None:
        """Continue from `target` in TRACKING, and blend the verifier's `embedding` of it into the mean."""
        if self._appearance and embedding is not None:
            self._appearance.update(embedding, self._thresholds.reseed_embedding_rate)
            self._previous_similarity = 0.0
        if self.state is not TargetState.TRACKING:
            self._enter_tracking(target, 1.0)
        self._target = target
        self._trusted_size = target.size
        self.result = Result(target.box, 1.0, False, self.result.velocity)

    def rescale(self, frame_size: Size) -> None:
        """Convert the state to frames of `frame_size`, width by height, that show the same view."""
        scale_x = frame_size[0] / self._target.frame_size[0]
        scale_y = frame_size[1] / self._target.frame_size[1]
        self._motion.rescale(scale_x, scale_y)
        self._trusted_size = self._trusted_size[0] * scale_x, self._trusted_size[1] * scale_y
        self._target = self._target.copy_for_frame_size(frame_size)
        if self.state is not TargetState.TRACKING:
            self._enter_lost()

    # Transitions

    def _enter_tracking(self, target: Target, score: float) -> None:
        self.state = TargetState.TRACKING
        self._redetector = None
        self._target = target
        self._motion = VelocityEstimator()
        self.result = Result(target.box, score, False)

    def _enter_lost(self) -> Redetector:
        """Start from the size and baseline of the last trusted frame, since those just before a loss are unreliable."""
        thresholds = self._thresholds
        region = SearchRegion(
            self._target, self._motion.velocity, self._trusted_size, self._proposals, thresholds
        )
        self.state = TargetState.LOST
        self._redetector = Redetector(region, self._baseline.restore_trusted_mean(), thresholds)
        return self._redetector

    # TRACKING

    def _track_target(self, context: FrameContext) -> Searches:
        frame = context.frame
        elapsed_frames = context.timing.elapsed_frames
        if extrapolated := self._motion.extrapolate_target(self._target, elapsed_frames):
            # The target may have stopped or turned during the dropped frames, so both positions are searched.
            moving = self._measure(extrapolated, (yield extrapolated.get_step_inputs(frame, False)))
            stationary = self._measure(self._target, (yield self._target.get_step_inputs(frame, False)))
            measurement = moving if moving.score >= stationary.score else stationary
        else:
            outputs = yield self._target.get_step_inputs(frame, self._baseline.is_trusted)
            measurement = self._measure(self._target, outputs)

        min_similarity = self._thresholds.min_similarity_ratio * self._previous_similarity
        is_visible = measurement.score >= context.lost_below and measurement.similarity >= min_similarity
        if is_visible or context.lost_below <= 0:
            self._apply_visible_measurement(measurement, context)
        else:
            self._enter_lost().begin_frame(elapsed_frames, SceneChange())
            self._apply_lost_measurement(measurement, SearchKind.CONTINUATION, context, measurement.score)

    def _apply_visible_measurement(self, measurement: _Measurement, context: FrameContext) -> None:
        previous_centre = self._target.centre
        self._previous_similarity = measurement.similarity
        self._target = measurement.origin
        self._target.apply_outputs(measurement.outputs, context.frame, True)
        elapsed_frames, fps = context.timing
        self._motion.update(previous_centre, self._target.centre, elapsed_frames)
        velocity_x, velocity_y = self._motion.velocity
        self.result = Result(self._target.box, measurement.score, False, (velocity_x * fps, velocity_y * fps))

        self._baseline.update(measurement.score)
        if self._baseline.is_trusted:
            self._trusted_size = self._target.size
            self.reid_verifier.update(context.frame, self.result.box)
            if self._appearance:
                self._appearance.update(measurement.outputs["embedding"])

    # LOST and CONFIRMING

    def _redetect_target(self, context: FrameContext, is_first_search: bool) -> Searches:
        assert self._redetector
        if is_first_search:
            self._redetector.begin_frame(context.timing.elapsed_frames, context.scene_change)
        kind, origin = self._redetector.select_search(is_first_search)
        measurement = self._measure(origin, (yield origin.get_step_inputs(context.frame, False)))
        best_score = measurement.score if is_first_search else max(measurement.score, self.result.score)
        self._apply_lost_measurement(measurement, kind, context, best_score)

    def _apply_lost_measurement(
        self, measurement: _Measurement, kind: SearchKind, context: FrameContext, best_score: float
    ) -> None:
        """`best_score`, the highest of this frame's searches, is reported if the target is not recovered."""
        assert self._redetector
        self._previous_similarity = measurement.similarity
        target = copy.copy(measurement.origin)
        # A continuation is followed at any score. On a blank area the response is flat, so its peak is noise.
        is_continuation = kind is SearchKind.CONTINUATION and self._appearance is None
        if not (
            is_continuation and is_search_area_blank(context.frame, target, self._thresholds.blank_contrast)
        ):
            target.apply_outputs(measurement.outputs, context.frame, False)
        embedding = measurement.outputs.get("embedding")
        search_result = SearchResult(kind, target, measurement.score, embedding, measurement.similarity)
        if self._redetector.update(search_result, context.lost_below):
            if self.reid_verifier.verify_box(context.frame, target.box):
                self._enter_tracking(target, measurement.score)
                return
            self._redetector.reject_result(search_result)
        self.state = TargetState.CONFIRMING if self._redetector.has_candidate else TargetState.LOST
        self.result = Result(self._redetector.get_best_estimate().box, best_score, True)

    def _measure(self, origin: Target, outputs: Feeds) -> _Measurement:
        score = float(outputs["score"])
        if self._appearance is None:
            return _Measurement(origin, outputs, score, 0.0)
        similarity = self._appearance.compute_similarity(outputs["embedding"])
        return _Measurement(origin, outputs, score * math.sqrt(similarity), similarity)
