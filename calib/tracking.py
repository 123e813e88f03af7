"""Calibration and validation data for a tracker: the crops that it extracts while it tracks."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from edgekit.arrays import Array
from edgekit.backends.input_checks import validate_visible_box
from edgekit.bundle.probes import Probe
from edgekit.calib.calibration_set import (
    MIN_SAMPLE_COUNT,
    create_blank_data_error,
    create_too_few_samples_error,
    is_blank,
)
from edgekit.calib.clips import Clip
from edgekit.errors import EdgekitError
from edgekit.evaluation.one_pass import track_target
from edgekit.geometry import compute_iou
from edgekit.progress import Progress
from edgekit.sot.families.target import NEVER_LOST
from edgekit.sot.tracker import Tracker

_MAX_CALIBRATION_FRAMES = 240
_MAX_VALIDATION_FRAMES = 300
_MAX_CALL_COUNT = 64
# Long tracks are chaotic: a one-pixel difference can lose the target. Short tracks give a stable mean.
_TRIAL_LENGTH = 6
_MIN_TRIAL_COUNT = 2
_MAX_REQUIRED_TRIAL_COUNT = 30
# One flipped arg-max changes a short track's IoU by about this much, which must not determine the mean.
_TRIAL_IOU_NOISE = 0.1


class _ClipSplit(NamedTuple):
    """Frames `[0, calibration_end)` are for calibration, and `[calibration_end, validation_end)` for validation."""

    clip: Clip
    calibration_end: int
    validation_end: int

    @property
    def tracked_frame_count(self) -> int:
        """An unlabelled clip is also tracked through its validation frames, to get their reference boxes."""
        return self.calibration_end if self.clip.is_labelled else self.validation_end


@dataclass(frozen=True)
class _ValidationSegment:
    """The frames of `clip` from index `start`, with the `boxes` that trials start from and are scored against."""

    clip: Clip
    start: int
    boxes: Array


class TrackingSet:
    """A CalibrationSet of `clips`. `tracker` stores each graph's latest call in `latest_calls`."""

    graph = "step"
    metric = "mean_iou"

    def __init__(
        self, clips: list[Clip], tracker: Tracker, latest_calls: dict[str, Probe], progress: Progress
    ) -> None:
        self._progress = progress
        # Otherwise a lost target's background scans would be recorded in place of its own crops.
        tracker.lost_below = NEVER_LOST
        splits = _split_clips(clips)
        total_frame_count = sum(split.tracked_frame_count for split in splits)
        call_interval = math.ceil(sum(split.calibration_end for split in splits) / _MAX_CALL_COUNT) or 1
        self.calls: list[Probe] = []
        self._segments: list[_ValidationSegment] = []
        frame_count = 0
        blank_count = 0
        for split in splits:
            clip, calibration_end, validation_end = split
            track = []
            for index, frame in enumerate(islice(clip.frames, split.tracked_frame_count)):
                result = tracker.update(frame) if index else tracker.init(frame, clip.boxes[0])
                track.append(result.box)
                if is_blank(frame[::8, ::8]):
                    blank_count += 1
                elif 0 < index < calibration_end and (index - 1) % call_interval == 0:
                    self.calls.append(latest_calls["step"])
                frame_count += 1
                progress("Tracking the targets", frame_count, total_frame_count)
            boxes = clip.boxes if clip.is_labelled else np.array(track)
            self._segments.append(
                _ValidationSegment(clip, calibration_end, boxes[calibration_end:validation_end])
            )
        self._trial_count = sum(len(segment.boxes) // _TRIAL_LENGTH for segment in self._segments)
        if 2 * blank_count > frame_count:
            raise create_blank_data_error(blank_count, frame_count)
        if len(self.calls) < MIN_SAMPLE_COUNT or self._trial_count < _MIN_TRIAL_COUNT:
            raise create_too_few_samples_error(
                f"{len(self.calls)} crops and {self._trial_count} short tracks", "120 frames"
            )
        baseline = "the labels" if all(clip.is_labelled for clip in clips) else "the float model's own tracks"
        self.summary = f"{self._trial_count} held-out tracks of {_TRIAL_LENGTH} frames, against {baseline}"

    def require_enough_trials(self, max_drop: float) -> None:
        required_count = min(round(_TRIAL_IOU_NOISE / max(max_drop, 1e-9)), _MAX_REQUIRED_TRIAL_COUNT)
        if self._trial_count < required_count:
            raise EdgekitError(
                f"There is too little data to validate INT8: {self._trial_count} held-out tracks of {_TRIAL_LENGTH} "
                f"frames cannot distinguish a drop of {max_drop} from noise. That requires {required_count}.",
                f"Give at least {12 * required_count} frames, preferably from several scenes, or allow more with "
                f"--max-drop {math.ceil(1000 * _TRIAL_IOU_NOISE / self._trial_count) / 1000}.",
            )

    def score_trials(self, model: Any, stage: str) -> Array:
        scores = []
        for segment in self._segments:
            frames = islice(segment.clip.frames, segment.start, None)
            for start in range(0, len(segment.boxes) - _TRIAL_LENGTH + 1, _TRIAL_LENGTH):
                expected_boxes = segment.boxes[start : start + _TRIAL_LENGTH]
                window = list(islice(frames, _TRIAL_LENGTH))
                if len(window) < _TRIAL_LENGTH:
                    break  # A video's header may overstate its length.
                try:
                    validate_visible_box(expected_boxes[0], window[0])
                except EdgekitError:
                    continue  # The target is not visible in the first frame.
                track = np.array([result.box for result in track_target(model, window, expected_boxes[0])])
                ious = compute_iou(track[1:], expected_boxes[1:])
                if not np.isnan(ious).all():
                    scores.append(np.nanmean(ious))
                self._progress(stage, len(scores), self._trial_count)
        return np.array(scores)


def _split_clips(clips: list[Clip]) -> list[_ClipSplit]:
    """Split each clip's frames. From six clips up, whole clips are held out, since adjacent frames are similar."""
    lengths = [clip.frames.length or sum(1 for _ in islice(clip.frames, 1000)) for clip in clips]
    if len(clips) < 6:
        ends = [
            min(length, (_MAX_CALIBRATION_FRAMES + _MAX_VALIDATION_FRAMES) // len(clips))
            for length in lengths
        ]
        return [_ClipSplit(clip, end * 4 // 9, end) for clip, end in zip(clips, ends, strict=True)]
    validation_clip_count = len(clips) // 2
    splits = []
    for index, (clip, length) in enumerate(zip(clips, lengths, strict=True)):
        if index % 2:
            splits.append(_ClipSplit(clip, 0, min(length, _MAX_VALIDATION_FRAMES // validation_clip_count)))
        else:
            end = min(length, _MAX_CALIBRATION_FRAMES // (len(clips) - validation_clip_count))
            splits.append(_ClipSplit(clip, end, end))
    return splits
