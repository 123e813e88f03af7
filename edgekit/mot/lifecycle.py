"""The rules for confirming, reporting and ending tracks."""

import numpy as np

from edgekit.arrays import Array
from edgekit.frame import FrameLike
from edgekit.geometry import compute_coverage
from edgekit.mot import motion
from edgekit.mot.detections import Detections
from edgekit.mot.thresholds import MotThresholds
from edgekit.mot.timeline import DetectionTimeline
from edgekit.mot.track import Track, TrackState, stack_kalman_states

# A tentative track that the detector has missed expires after this long.
_TENTATIVE_TIMEOUT_SECONDS = 0.2
# One detection with this score confirms a track.
_CONFIRMATION_SCORE = 0.97
# A box counts as covered if another box contains this fraction of it.
_COVERED_FRACTION = 0.5


def get_confirmed_tracks(tracks: list[TrackState]) -> list[Track]:
    """Return a `Track` at the filter's box for each confirmed one of `tracks`."""
    confirmed = [track for track in tracks if track.is_confirmed]
    boxes = motion.get_boxes(stack_kalman_states(confirmed)).tolist() if confirmed else []
    return [track.to_track(box) for track, box in zip(confirmed, boxes, strict=True)]


def find_expired_tracks(
    tracks: list[TrackState], timeline: DetectionTimeline, memory_seconds: float, max_missed_tracks: int
) -> set[TrackState]:
    """Return the tracks that have timed out, and the oldest missed ones beyond `max_missed_tracks`.

    The timeout of a tentative track applies only after the detector has run again and missed it.
    """
    expired = set()
    missed = []
    for track in tracks:
        is_missed = track.last_seen < timeline.last_detection_time
        timeout = _TENTATIVE_TIMEOUT_SECONDS if is_missed and not track.is_confirmed else memory_seconds
        if timeline.current_time - track.last_seen > timeout:
            expired.add(track)
        elif is_missed:
            missed.append(track)
    missed.sort(key=lambda track: (not track.is_confirmed, -track.last_seen))
    return expired.union(missed[max_missed_tracks:])


def add_evidence(
    detected: list[TrackState], detections: Detections, person_class: int | None, thresholds: MotThresholds
) -> None:
    """Add each detection's squared score to the evidence of its track in `detected`."""
    evidence = detections.scores**2
    is_confirmed = np.array([track.is_confirmed for track in detected], bool)
    if is_confirmed.any() and not is_confirmed.all():
        is_person = detections.classes == person_class
        rows = np.flatnonzero(is_person & ~is_confirmed)
        coverage = compute_coverage(detections.boxes[rows], detections.boxes[is_person & is_confirmed])
        evidence[rows[coverage >= _COVERED_FRACTION]] *= thresholds.covered_evidence_weight
    for track, increment in zip(detected, evidence.tolist(), strict=True):
        track.evidence += increment


def can_confirm(track: TrackState, thresholds: MotThresholds) -> bool:
    return track.evidence >= thresholds.confirmation_evidence or track.score >= _CONFIRMATION_SCORE


def mark_exited_tracks(
    tracks: list[TrackState],
    predicted: Array,
    frame: FrameLike,
    timeline: DetectionTimeline,
    exit_distance: float,
) -> None:
    """Set `has_exited` on each missed track whose centre its own velocity has carried out of `frame`.

    A static object at the edge, or one that the camera has turned away from, has not exited.
    """
    rows = [row for row, track in enumerate(tracks) if track.last_seen < timeline.last_detection_time]
    if not rows:
        return
    missed_seconds = np.array([timeline.last_detection_time - tracks[row].last_seen for row in rows])
    states = predicted[rows]
    boxes = motion.get_boxes(states)
    sizes = boxes[:, 2:]
    centres = boxes[:, :2] + sizes / 2
    distances = motion.get_velocities(states) * missed_seconds[:, None] / sizes
    exits_left_or_top = (centres < 0) & (distances < -exit_distance)
    exits_right_or_bottom = (centres > frame.shape[1::-1]) & (distances > exit_distance)
    for row, has_exited in zip(
        rows, (exits_left_or_top | exits_right_or_bottom).any(1).tolist(), strict=True
    ):
        tracks[row].has_exited = has_exited


def predict_missed_tracks(
    tracks: list[TrackState],
    predicted: Array,
    detected: list[TrackState],
    frame: FrameLike,
    timeline: DetectionTimeline,
    thresholds: MotThresholds,
) -> list[Track]:
    """Return the tracks to report at their predicted box: on a skipped frame, or after a brief miss.

    `predicted` holds the [len(tracks), 5, 4] filter states, and `detected` the tracks matched in this frame.
    """
    height, width = frame.shape[:2]
    detected_ids = {track.id for track in detected}
    occluded_timeout = max(thresholds.occluded_coasting_seconds, thresholds.coasting_seconds)
    min_last_seen = min(timeline.current_time - occluded_timeout, timeline.last_detection_time)
    rows = [
        row
        for row, track in enumerate(tracks)
        if track.is_confirmed and track.last_seen >= min_last_seen and track.id not in detected_ids
    ]
    if not rows:
        return []
    boxes = motion.get_boxes(predicted)
    visible_rows = [
        row for row, track in enumerate(tracks) if track.last_seen == timeline.last_detection_time
    ]
    occlusion_mask = compute_coverage(boxes[rows], boxes[visible_rows]) >= _COVERED_FRACTION
    reported = []
    for row, is_occluded in zip(rows, occlusion_mask.tolist(), strict=True):
        track = tracks[row]
        x, y, w, h = box = boxes[row].tolist()
        missed_seconds = timeline.current_time - track.last_seen
        if track.last_seen == timeline.last_detection_time:
            is_reliable = 0 <= x + w / 2 <= width
        else:
            tracked_seconds = track.last_seen - track.first_seen
            # With sparse detections, a confirmed track has already lasted for many frames.
            has_evidence = timeline.is_sparse or track.evidence > thresholds.coasting_evidence
            is_stable = has_evidence and tracked_seconds >= missed_seconds
            timeout = occluded_timeout if is_occluded else thresholds.coasting_seconds
            is_reliable = is_stable and missed_seconds <= timeout and x >= 0 and x + w <= width
        if is_reliable and 0 <= y + h / 2 <= height:
            reported.append(track.to_track(box))
    return reported
