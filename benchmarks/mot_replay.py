"""Recording a MOTChallenge sequence's detections, embeddings and camera motion, and tracking from the recording."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from edgekit.arrays import Array
from edgekit.backends.input_checks import compute_pixel_bounds
from edgekit.camera_motion import CameraMotionEstimator
from edgekit.datasets.annotations import Annotations, read_detections
from edgekit.datasets.labels import BOX, FRAME, IS_SCORED, TRACK_ID
from edgekit.datasets.motchallenge import read_pedestrian_annotations
from edgekit.detection.detector import Detector
from edgekit.evaluation.mot import MotSequence
from edgekit.frame import FrameLike
from edgekit.geometry import compute_iou
from edgekit.mot.multi_tracker import MultiTracker, ReidModel
from edgekit.mot.track import Track

_MIN_SCORE = 0.3
_MIN_IOU = 0.5
_ABSENCE_SECONDS = 5
_MIN_LABELLED_SECONDS = 7


@dataclass(frozen=True)
class RecordedFrame:
    """`boxes` is [N, 4], `scores` [N] and `embeddings` [N, D]. `transform` is None for a static camera."""

    boxes: Array
    scores: Array
    embeddings: Array
    transform: Array | None


@dataclass(frozen=True)
class Recording:
    name: str
    fps: float
    frame_shape: tuple[int, ...]
    frames: list[RecordedFrame]
    ground_truth: Annotations


class RecordedReidModel:
    """Looks up the embeddings of `current_frame` by box."""

    current_frame: RecordedFrame

    def embed(self, frame: FrameLike, boxes: ArrayLike) -> Array:
        is_equal = (np.asarray(boxes)[:, None] == self.current_frame.boxes).all(2)
        return self.current_frame.embeddings[is_equal.argmax(1)]


def record_sequence(sequence: MotSequence, reid: ReidModel, detector: Detector | None, path: Path) -> None:
    """Write the recording of `sequence` to `path`. Without `detector`, the detections are det/det.txt's."""
    published = read_detections(sequence.detections_path)
    estimator = CameraMotionEstimator()
    rows, embeddings, transforms = [], [], []
    for index, frame in enumerate(sequence.frames):
        boxes, scores = detector.detect(frame) if detector else published.get_detections(index)
        keep_mask = compute_pixel_bounds(boxes, frame)[1] & (scores >= _MIN_SCORE)
        boxes, scores = boxes[keep_mask], scores[keep_mask]
        transform = estimator.update(frame, boxes)
        rows.append(np.c_[np.full(len(boxes), index), boxes, scores])
        embeddings.append(reid.embed(frame, boxes))
        transforms.append(np.eye(2, 3) if transform is None else transform)
    np.savez(
        path,
        rows=np.concatenate(rows),
        embeddings=np.concatenate(embeddings),
        transforms=transforms,
        frame_shape=frame.shape,
    )


def load_recording(sequence: MotSequence, path: Path) -> Recording:
    assert sequence.frames.fps, f"{sequence.directory} has no frame rate."
    with np.load(path) as archive:
        arrays = dict(archive)
    rows = arrays["rows"]
    frames = []
    for index, transform in enumerate(arrays["transforms"]):
        mask = rows[:, 0] == index
        is_static = np.array_equal(transform, np.eye(2, 3))
        frames.append(
            RecordedFrame(
                rows[mask, 1:5], rows[mask, 5], arrays["embeddings"][mask], None if is_static else transform
            )
        )
    ground_truth = read_pedestrian_annotations(sequence.directory)
    frame_shape = tuple(arrays["frame_shape"].tolist())
    return Recording(sequence.directory.name, sequence.frames.fps, frame_shape, frames, ground_truth)


def replay_recording(recording: Recording, tracker: MultiTracker) -> Iterator[list[Track]]:
    """Yield each frame's tracks. `tracker` has `compensate_camera=False`, and a `RecordedReidModel` or none."""
    blank_frame = np.zeros(recording.frame_shape, np.uint8)
    for index, frame in enumerate(recording.frames):
        if isinstance(tracker.reid, RecordedReidModel):
            tracker.reid.current_frame = frame
        timestamp = index / recording.fps
        yield tracker.update(blank_frame, frame.boxes, frame.scores, timestamp, camera_motion=frame.transform)


def match_labels(boxes: Array, labels: Array) -> Array:
    """Return the track id of the row of `labels` that each of `boxes`, [N, 4], matches, or -1."""
    iou = compute_iou(boxes[:, None], labels[:, BOX])
    rows, columns = linear_sum_assignment(iou, maximize=True)
    is_match = iou[rows, columns] >= _MIN_IOU
    track_ids = np.full(len(boxes), -1)
    track_ids[rows[is_match]] = labels[columns[is_match], TRACK_ID]
    return track_ids


def stage_absences(recording: Recording) -> tuple[Recording, dict[int, range]]:
    """Remove 5 s of detections and labels from the middle of each person who is labelled for 7 s or more.

    Return the new recording, and the frame indices of each absence by the person's labelled id.
    """
    rows = recording.ground_truth.rows
    absence_length = round(_ABSENCE_SECONDS * recording.fps)
    absences = {}
    is_absent = np.zeros(len(rows), bool)
    for person_id in np.unique(rows[:, TRACK_ID]).astype(int).tolist():
        is_person = (rows[:, TRACK_ID] == person_id) & (rows[:, IS_SCORED] != 0)
        if is_person.sum() >= _MIN_LABELLED_SECONDS * recording.fps:
            start = int(np.median(rows[is_person, FRAME])) - absence_length // 2
            absences[person_id] = range(start, start + absence_length)
            is_absent |= is_person & np.isin(rows[:, FRAME], absences[person_id])
    frames = []
    for index, frame in enumerate(recording.frames):
        absent_ids = [person_id for person_id, absence in absences.items() if index in absence]
        labels = recording.ground_truth.get_rows(index)
        iou = compute_iou(frame.boxes[:, None], labels[:, BOX])
        # A badly placed box of an absent person is removed too, unless it matches someone else.
        overlaps_absent = (iou[:, np.isin(labels[:, TRACK_ID], absent_ids)] > _MIN_IOU / 2).any(1)
        mask = ~(overlaps_absent & np.isin(match_labels(frame.boxes, labels), [-1, *absent_ids]))
        frames.append(
            RecordedFrame(frame.boxes[mask], frame.scores[mask], frame.embeddings[mask], frame.transform)
        )
    ground_truth = replace(recording.ground_truth, rows=rows[~is_absent])
    return replace(recording, frames=frames, ground_truth=ground_truth), absences


def list_recoveries(
    recording: Recording, absences: dict[int, range], tracks: list[list[Track]]
) -> list[bool]:
    """Return, for each person who is tracked on both sides of an absence, whether their last id before it recurs."""
    last_ids_before = {}
    ids_after = defaultdict(set)
    for index, frame_tracks in enumerate(tracks):
        boxes = np.reshape([track.box for track in frame_tracks], (-1, 4))
        person_ids = match_labels(boxes, recording.ground_truth.get_rows(index)).tolist()
        for track, person_id in zip(frame_tracks, person_ids, strict=True):
            if person_id in absences and index < absences[person_id].start:
                last_ids_before[person_id] = track.id
            else:
                ids_after[person_id].add(track.id)
    return [
        track_id in ids_after[person_id]
        for person_id, track_id in last_ids_before.items()
        if ids_after[person_id]
    ]
