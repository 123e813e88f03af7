"""The short tracks that a tracker in training is scored on."""

from collections.abc import Iterator

import cv2
import numpy as np

from edgekit.arrays import BgrImage
from edgekit.datasets.dataset import LabelledSequence
from edgekit.export.training.clips import get_visible_indices
from edgekit.export.training.stills import Stills
from edgekit.export.training.synthetic import generate_clip
from edgekit.export.training.tracking_data import TrackingData
from edgekit.media.frames import Source, create_image_source

_LONGEST_TRACK, _SYNTHETIC_TRACK = 20, 6
# The radius of the simulated camera motion, in shorter sides of the target, and its speed in radians per frame.
_SWAY, _SWAY_PACE = 0.35, 0.4


def create_validation_tracks(source_data: TrackingData, frames: int) -> list[LabelledSequence]:
    """Segments of the clips, forwards and backwards, about `frames` long in all. Stills are made into clips."""
    if source_data.clips:
        tracks = [
            track
            for direction in (1, -1)
            for clip in source_data.clips
            for track in _split_clip(clip, direction)
        ]
        count = max(round(frames / np.mean([len(track.boxes) for track in tracks])), 1)
        tracks = [tracks[index] for index in np.unique(np.linspace(0, len(tracks) - 1, count).astype(int))]
    else:
        stills = Stills(source_data.photos)
        tracks = [_generate_track(stills, number) for number in range(max(frames // _SYNTHETIC_TRACK, 1))]
    return [_with_camera_sway(track, number) for number, track in enumerate(tracks)]


def _split_clip(clip: LabelledSequence, direction: int) -> Iterator[LabelledSequence]:
    for first in get_visible_indices(clip)[::direction][::_LONGEST_TRACK]:
        span = np.arange(len(clip.images))[first::direction][:_LONGEST_TRACK]
        if len(span) > 1 or len(get_visible_indices(clip)) == 1:
            yield LabelledSequence(
                clip.name, create_image_source([clip.images[index] for index in span]), clip.boxes[span]
            )


def _generate_track(stills: Stills, number: int) -> LabelledSequence:
    samples = generate_clip(stills, _SYNTHETIC_TRACK, np.random.default_rng(number))
    frames = Source(lambda: (sample.frame for sample in samples), len(samples))
    boxes = np.array([sample.box if sample.present else [np.nan] * 4 for sample in samples])
    return LabelledSequence(f"made from stills, {number}", frames, boxes)


def _with_camera_sway(track: LabelledSequence, phase: int) -> LabelledSequence:
    """Cameras tend to follow their subject, so a tracker that never moved would score well without this."""
    angles = phase + _SWAY_PACE * np.arange(len(track.boxes))
    shifts = (_SWAY * track.boxes[0, 2:].min() * np.c_[np.cos(angles), np.sin(angles)]).round()

    def read() -> Iterator[BgrImage]:
        for frame, shift in zip(track.frames, shifts, strict=True):
            yield cv2.warpAffine(
                frame, np.c_[np.eye(2), shift], frame.shape[1::-1], borderMode=cv2.BORDER_REPLICATE
            )

    return LabelledSequence(track.name, Source(read, len(shifts)), track.boxes + np.c_[shifts, 0 * shifts])
