"""The multi-object tracker. It matches by motion, and people also by appearance where motion is ambiguous."""

import math
from numbers import Integral, Real
from time import perf_counter
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import ArrayLike

from edgekit.arrays import Array
from edgekit.backends.input_checks import as_frame, require_frame
from edgekit.backends.model import Model
from edgekit.camera_motion import CameraMotionEstimator, transform_boxes, validate_transform
from edgekit.errors import EdgekitError
from edgekit.frame import FrameLike
from edgekit.mot import association, lifecycle, motion, recovery
from edgekit.mot.appearance import StrangerSimilarityEstimator
from edgekit.mot.detections import (
    Detections,
    filter_detections,
    find_unoccluded_boxes,
    validate_detections,
)
from edgekit.mot.flow import BoxFlowEstimator
from edgekit.mot.thresholds import MotThresholds
from edgekit.mot.timeline import DetectionTimeline
from edgekit.mot.track import Track, TrackState, stack_kalman_states
from edgekit.units import require_pixel_boxes, validate_score_threshold

# In embedding intervals. An embedding that was computed for matching joins a gallery at least this old.
_MIN_GALLERY_AGE = 0.25


class ReidModel(Protocol):
    """What `MultiTracker` requires of a re-ID model."""

    def embed(self, frame: FrameLike, boxes: ArrayLike) -> Array: ...


class MultiTracker:
    """Tracks one camera's objects, of any classes. Trackers in different threads may share one `reid` model.

    Args:
        reid: An OSNet model, which is used only for `person_class`, or None to match by motion alone.
        person_class: The class number of people, or None if there is none.
        min_score: Detections that score below this, from 0 to 1, are ignored.
        memory_seconds: How long a lost track is kept, and can be recovered under its id.
        most_remembered: The maximum number of lost tracks that are kept.
        compensate_camera: Whether to estimate the camera's motion from the frames.
        time_lapse: Whether frames may be 8 s or more apart from the start. Otherwise such timestamps are
            rejected as milliseconds.

    Attributes:
        started: The tracks that were confirmed in the latest `update`.
        ended: The tracks that expired in the latest `update`.
        stage_seconds: The duration of each stage of the latest `update`.
        detection_count: The number of detections used so far.
        embedding_count: The number of those that were embedded.
    """

    def __init__(
        self,
        reid: ReidModel | None = None,
        *,
        person_class: int | None = 0,
        min_score: float = 0.3,
        memory_seconds: float = 30.0,
        most_remembered: int = 200,
        compensate_camera: bool = True,
        time_lapse: bool = False,
    ) -> None:
        if not (reid is None or hasattr(reid, "embed")):
            raise EdgekitError(
                f"reid cannot be a {type(reid).__name__}.", "Pass edgekit.load(OSNET_BUNDLE) or None."
            )
        if not (isinstance(memory_seconds, float | int | Real) and memory_seconds >= 0):
            raise EdgekitError(
                f"memory_seconds={memory_seconds!r} is out of range.", "Pass 0 or more seconds."
            )
        if not (isinstance(most_remembered, int | Integral) and most_remembered >= 0):
            raise EdgekitError(
                f"most_remembered={most_remembered!r} is not a count.", "Pass an integer from 0."
            )
        self.reid = reid
        self.person_class = person_class
        self.min_score = min_score
        self.memory_seconds = memory_seconds
        self.most_remembered = most_remembered
        self.compensate_camera = compensate_camera
        self.started: list[Track] = []
        self.ended: list[Track] = []
        self.stage_seconds: dict[str, float] = {}
        self.detection_count = self.embedding_count = 0
        self._thresholds = MotThresholds()
        self._timeline = DetectionTimeline(time_lapse)
        self._camera_motion = CameraMotionEstimator()
        self._flow = BoxFlowEstimator()
        self._strangers = StrangerSimilarityEstimator()
        self._tracks: list[TrackState] = []
        self._reported_tracks: list[Track] = []
        self._frame_shape: tuple[int, ...] = ()
        self._last_id = 0

    @property
    def min_score(self) -> float:
        return self._min_score

    @min_score.setter
    def min_score(self, score: float) -> None:
        self._min_score = validate_score_threshold("min_score", score)

    def update(
        self,
        frame: FrameLike,
        boxes: ArrayLike | None,
        scores: ArrayLike | None = None,
        timestamp: float | None = None,
        *,
        classes: ArrayLike | None = None,
        camera_motion: ArrayLike | None = None,
    ) -> list[Track]:
        """Return the tracks in the next frame, sorted by id.

        Args:
            frame: BGR uint8, [height, width, 3]. If its size has changed, it must show the same view.
            boxes: [N, 4] as x, y, w, h in pixels, or None if the detector skipped this frame.
            scores: [N], from 0 to 1. The default is 1.
            timestamp: The frame's time in seconds, on any non-decreasing clock. It is required.
            classes: [N] class numbers. The default is `person_class`.
            camera_motion: A 2x3 affine transform from the previous frame's pixels to this frame's, including
                any change of frame size. It replaces the estimate.
        """
        start_time = perf_counter()
        if isinstance(self.reid, Model):
            frame = as_frame(frame, self.reid.backend)
        all_detections = self._validate_inputs(frame, boxes, scores, classes)
        transform = None if camera_motion is None else validate_transform(camera_motion)
        timeline = self._timeline
        timeline.begin_frame(timestamp)
        self.stage_seconds = {"camera_motion": 0.0, "embed": 0.0}
        is_first_frame = timeline.last_detection_time == -math.inf
        detections = filter_detections(all_detections, frame, self._min_score)
        self.detection_count += len(detections)

        self._remove_expired_tracks()
        if frame.shape != self._frame_shape:
            transform = self._rescale_tracks(frame, transform)
        transform = self._estimate_camera_motion(frame, detections, transform)
        self._record_camera_motion(transform)
        active_tracks, predicted = self._predict_tracks(transform)
        if (boxes is None or timeline.is_sparse) and (active_tracks or len(detections)):
            self._apply_optical_flow(frame, active_tracks, predicted, transform)
        else:
            self._flow = BoxFlowEstimator()
        timeline.record_detections(None if boxes is None else len(all_detections))

        detected = self._associate_detections(frame, detections, active_tracks, predicted, transform)
        lifecycle.mark_exited_tracks(
            active_tracks, predicted, frame, timeline, self._thresholds.exit_distance
        )
        lifecycle.add_evidence(detected, detections, self.person_class, self._thresholds)
        self._merge_lost_tracks(detected)
        self._confirm_tracks(detected, is_first_frame)
        missed = lifecycle.predict_missed_tracks(
            active_tracks, predicted, detected, frame, timeline, self._thresholds
        )
        self._reported_tracks = lifecycle.get_confirmed_tracks(detected) + missed
        self.stage_seconds["associate"] = perf_counter() - start_time - sum(self.stage_seconds.values())
        return sorted(self._reported_tracks, key=lambda track: track.id)

    def finish(self) -> list[Track]:
        """End every track, as at the end of a video, and return the confirmed ones."""
        ended = lifecycle.get_confirmed_tracks(self._tracks)
        self._tracks = []
        return ended

    def _validate_inputs(
        self, frame: FrameLike, boxes: ArrayLike | None, scores: ArrayLike | None, classes: ArrayLike | None
    ) -> Detections:
        require_frame(frame)
        detections = validate_detections(
            [] if boxes is None else boxes, scores, classes, self.person_class or 0
        )
        # After the first boxes in pixels, a box of one pixel at the origin is not evidence of normalisation.
        if not self.detection_count:
            require_pixel_boxes(detections.boxes, frame.shape[1], frame.shape[0])
        return detections

    def _remove_expired_tracks(self) -> None:
        expired = lifecycle.find_expired_tracks(
            self._tracks, self._timeline, self.memory_seconds, self.most_remembered
        )
        self.ended = lifecycle.get_confirmed_tracks([track for track in self._tracks if track in expired])
        self._tracks = [track for track in self._tracks if track not in expired]

    def _rescale_tracks(self, frame: FrameLike, transform: Array | None) -> Array | None:
        """Convert every track to the size of `frame`. Return the caller's `transform` without that scaling."""
        previous_shape = self._frame_shape or frame.shape
        self._frame_shape = frame.shape
        scale_x = frame.shape[1] / previous_shape[1]
        scale_y = frame.shape[0] / previous_shape[0]
        states = motion.rescale_states(stack_kalman_states(self._tracks), scale_x, scale_y)
        for track, state in zip(self._tracks, states, strict=True):
            track.kalman = state
        self._reported_tracks = []  # Their boxes are in the previous size's pixels.
        return None if transform is None else transform / (scale_x, scale_y, 1)

    def _estimate_camera_motion(
        self, frame: FrameLike, detections: Detections, caller_transform: Array | None
    ) -> Array | None:
        """Return the 2x3 transform to compensate for, or None if the camera is static or its motion is unknown."""
        if (
            caller_transform is not None
            or not self.compensate_camera
            or not (self._tracks or len(detections))
        ):
            self._camera_motion = (
                CameraMotionEstimator()
            )  # Skipping this frame makes its reference frame stale.
            return caller_transform
        start_time = perf_counter()
        boxes = detections.boxes if len(detections) else [track.box for track in self._reported_tracks]
        transform = self._camera_motion.update(frame, boxes)
        self.stage_seconds["camera_motion"] = perf_counter() - start_time
        return None if transform is None or np.array_equal(transform, np.eye(2, 3)) else transform

    def _record_camera_motion(self, transform: Array | None) -> None:
        if transform is None or self.reid is None or np.array_equal(transform, np.eye(2, 3)):
            return
        elapsed_seconds = self._timeline.current_time - self._timeline.previous_time
        for track in self._tracks:
            track.camera_motion_seconds += elapsed_seconds

    def _predict_tracks(self, transform: Array | None) -> tuple[list[TrackState], Array]:
        """Return the tracks that can be matched by motion, and their predicted states in this frame."""
        timestamp = self._timeline.current_time
        tracks = [
            track
            for track in self._tracks
            if timestamp - track.kalman_time <= motion.HORIZON_SECONDS and not track.has_exited
        ]
        states = stack_kalman_states(tracks)
        if transform is not None:
            states = motion.compensate_camera_motion(states, transform)
            for track, state in zip(tracks, states, strict=True):
                track.kalman = state
        elapsed_seconds = np.array([timestamp - track.kalman_time for track in tracks])
        is_person = np.array([track.class_id == self.person_class for track in tracks], bool)
        return tracks, motion.predict_states(states, elapsed_seconds, is_person)

    def _apply_optical_flow(
        self, frame: FrameLike, tracks: list[TrackState], predicted: Array, transform: Array | None
    ) -> None:
        """Correct `predicted` in place, for the unoccluded tracks that were matched in the detector's last frame."""
        timeline = self._timeline
        elapsed_seconds = timeline.current_time - timeline.previous_time
        if not elapsed_seconds:
            return
        rows = np.flatnonzero([track.last_seen == timeline.last_detection_time for track in tracks])
        transform = np.eye(2, 3) if transform is None else transform
        boxes = motion.get_boxes(stack_kalman_states([tracks[row] for row in rows]))
        previous_boxes = transform_boxes(boxes, cv2.invertAffineTransform(transform))
        shifts = self._flow.update(frame, previous_boxes, transform)
        shifts[~find_unoccluded_boxes(boxes)] = np.nan
        predicted[rows] = motion.correct_velocities(predicted[rows], shifts, elapsed_seconds)
        for row in rows.tolist():
            tracks[row].kalman = predicted[row]
            tracks[row].kalman_time = timeline.current_time

    def _associate_detections(
        self,
        frame: FrameLike,
        detections: Detections,
        tracks: list[TrackState],
        predicted: Array,
        transform: Array | None,
    ) -> list[TrackState]:
        """Correct the matched tracks, start one for each unmatched detection, and return each detection's track."""
        if not len(detections):
            return []
        timestamp = self._timeline.current_time
        previous_detection_time = self._timeline.previous_detection_time
        new_track_cost = self._thresholds.new_track_cost
        pairs = association.find_candidate_pairs(
            tracks, predicted, detections, previous_detection_time, new_track_cost
        )
        embeddings: dict[int, Array] = {}
        if self.reid is not None:
            is_ambiguous = association.find_ambiguous_detections(pairs, len(detections), new_track_cost)
            self._embed_detections(frame, detections, is_ambiguous, embeddings)
        matches = association.match_detections(pairs, tracks, embeddings, self._strangers, self._thresholds)
        if len(matches) < len(detections):
            matches |= self._match_fast_objects(detections, tracks, predicted, matches)

        states = np.empty((len(detections), 5, 4))
        if len(matches) < len(detections):
            is_person = detections.classes == self.person_class
            background_velocity = self._compute_background_velocity(detections.boxes, transform)
            states = motion.create_states(detections.boxes, is_person, background_velocity)
        columns = list(matches)
        states[columns] = motion.correct_states(predicted[list(matches.values())], detections.boxes[columns])

        detected = []
        observations = zip(states, detections.scores.tolist(), detections.classes.tolist(), strict=True)
        for column, (state, score, class_id) in enumerate(observations):
            if column in matches:
                track = tracks[matches[column]]
            else:
                track = TrackState(state, timestamp, timestamp)
                self._tracks.append(track)
            track.add_detection(state, score, class_id, timestamp)
            detected.append(track)
        if self.reid is not None:
            self._update_galleries(frame, detections, detected, embeddings)
            self._strangers.update(detected, timestamp)
        return detected

    def _match_fast_objects(
        self, detections: Detections, tracks: list[TrackState], predicted: Array, matches: dict[int, int]
    ) -> dict[int, int]:
        """Return more matches, of unmatched tracks with one detection that are not people, within a wider gate.

        Their rows of `predicted` are widened in place. A tentative track's evidence is reset, so that it is
        confirmed only if further detections fit the velocity.
        """
        previous_detection_time = self._timeline.previous_detection_time
        elapsed_seconds = self._timeline.current_time - previous_detection_time
        matched_rows = set(matches.values())
        rows = [
            row
            for row, track in enumerate(tracks)
            if track.first_seen == track.last_seen == previous_detection_time
            and track.class_id != self.person_class
            and row not in matched_rows
        ]
        if not (rows and elapsed_seconds):
            return {}
        columns = np.setdiff1d(np.arange(len(detections)), list(matches))
        predicted[rows] = motion.predict_fast_states(predicted[rows], elapsed_seconds)
        fast_matches = association.match_fast_objects(
            [tracks[row] for row in rows],
            predicted[rows],
            detections[columns],
            self._thresholds.new_track_cost,
        )
        for index in fast_matches.values():
            tracks[rows[index]].evidence = 0.0
        return {int(columns[column]): rows[index] for column, index in fast_matches.items()}

    def _compute_background_velocity(self, boxes: Array, transform: Array | None) -> Array | float:
        elapsed_seconds = self._timeline.current_time - self._timeline.previous_time
        if transform is None or not elapsed_seconds:
            return 0.0
        return (transform_boxes(boxes, transform) - boxes)[:, :2] / elapsed_seconds

    def _embed_detections(
        self, frame: FrameLike, detections: Detections, mask: Array, embeddings: dict[int, Array]
    ) -> None:
        """Add to `embeddings`, by detection index, each person in `mask` that it does not have yet."""
        person_columns = np.flatnonzero(mask & (detections.classes == self.person_class)).tolist()
        columns = [column for column in person_columns if column not in embeddings]
        if columns and self.reid is not None:
            start_time = perf_counter()
            embeddings.update(zip(columns, self.reid.embed(frame, detections.boxes[columns]), strict=True))
            self.embedding_count += len(columns)
            self.stage_seconds["embed"] += perf_counter() - start_time

    def _update_galleries(
        self,
        frame: FrameLike,
        detections: Detections,
        detected: list[TrackState],
        embeddings: dict[int, Array],
    ) -> None:
        """Add an embedding to each gallery that is empty, or that is due for one and whose box is unoccluded."""
        timestamp = self._timeline.current_time
        ages = np.array([track.compute_embedding_age(timestamp) for track in detected])
        if not embeddings and ages.max() < 1:
            return
        is_unoccluded = find_unoccluded_boxes(detections.boxes)
        is_empty = np.array([not track.gallery for track in detected], bool)
        self._embed_detections(frame, detections, is_empty | (is_unoccluded & (ages >= 1)), embeddings)
        for column, embedding in embeddings.items():
            if is_empty[column] or (is_unoccluded[column] and ages[column] >= _MIN_GALLERY_AGE):
                detected[column].add_embedding(embedding, float(detections.boxes[column, 3]), timestamp)

    def _merge_lost_tracks(self, detected: list[TrackState]) -> None:
        timestamp = self._timeline.current_time
        pairs = recovery.match_lost_tracks(
            detected, self._tracks, timestamp, self._strangers, self._thresholds
        )
        for new_track, lost_track in pairs:
            self._tracks.remove(lost_track)
            self.ended += lifecycle.get_confirmed_tracks([new_track])
            new_track.merge_lost_track(lost_track, timestamp)

    def _confirm_tracks(self, detected: list[TrackState], is_first_frame: bool) -> None:
        tentative = [track for track in detected if not track.is_confirmed]
        started = [
            track for track in tentative if is_first_frame or lifecycle.can_confirm(track, self._thresholds)
        ]
        for track in started:
            self._last_id += 1
            track.id = self._last_id
        self.started = lifecycle.get_confirmed_tracks(started)
