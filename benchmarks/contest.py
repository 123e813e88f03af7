"""Compare the accuracy and end-to-end `update` latency of several trackers in one run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from edgekit.datasets.annotations import read_annotations
from edgekit.datasets.dataset import LabelledSequence
from edgekit.evaluation.boxes import compute_one_pass_scores
from edgekit.evaluation.mot import find_mot_sequences
from edgekit.evaluation.one_pass import require_sequences
from edgekit.export.training.tracking_data import find_tracking_data, split_validation
from edgekit.media.frames import create_image_source, require_images

# The first frames of a track are skipped, because the frame's edge truncates people who enter or leave.
_SKIPPED_FRAMES = 10
_MIN_TRACK_LENGTH = 40
_MAX_TRACK_LENGTH = 130
HEADER = ("Tracker", "ms", "AUC on sot", "Held-out DAVIS", "MOT people")


class TrackerScores(NamedTuple):
    name: str
    milliseconds: float
    sot_auc: float
    davis_auc: float
    people_auc: float


def compare_trackers(trackers: Mapping[str, Any], data: Path) -> list[TrackerScores]:
    """Return each tracker's latency, and its success AUC on three datasets in the directory `data`.

    Latency is the mean over every frame of `sot`, including frames where the target is lost. The trackers are
    interleaved by sequence.
    """
    sot_aucs, milliseconds = _evaluate_trackers(trackers, require_sequences(data / "sot"))
    davis_aucs, _ = _evaluate_trackers(trackers, _read_davis_sequences(data / "train_clips"))
    people_aucs, _ = _evaluate_trackers(trackers, _read_person_sequences(data / "mot"))
    return [
        TrackerScores(name, milliseconds[name], sot_aucs[name], davis_aucs[name], people_aucs[name])
        for name in trackers
    ]


def _evaluate_trackers(
    trackers: Mapping[str, Any], sequences: Iterable[LabelledSequence]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each tracker's mean success AUC over `sequences`, and its mean milliseconds for an `update`.

    It calls only `init` and `update`, because the third-party trackers have no other methods.
    """
    seconds = dict.fromkeys(trackers, 0.0)
    aucs = defaultdict(list)
    update_count = 0
    for sequence in sequences:
        first_frame, *later_frames = sequence.frames
        update_count += len(later_frames)
        for name, tracker in trackers.items():
            results = [tracker.init(first_frame, sequence.boxes[0].tolist())]
            start_time = perf_counter()
            results += map(tracker.update, later_frames)
            seconds[name] += perf_counter() - start_time
            track = np.array([result.box for result in results])
            aucs[name].append(compute_one_pass_scores(track, sequence.boxes)["success_auc"])
    mean_aucs = {name: fmean(aucs[name]) for name in trackers}
    milliseconds = {name: 1e3 * seconds[name] / update_count for name in trackers}
    return mean_aucs, milliseconds


def _read_davis_sequences(directory: Path) -> Iterator[LabelledSequence]:
    """Yield the clips that are held out from training, forwards and reversed."""
    for clip in split_validation(find_tracking_data([directory]))[1].clips:
        for direction in (1, -1):
            yield LabelledSequence(
                clip.name, create_image_source(clip.images[::direction]), clip.boxes[::direction]
            )


def _read_person_sequences(directory: Path) -> Iterator[LabelledSequence]:
    """Yield each person in the MOTChallenge clips as a single-target sequence, forwards and reversed."""
    for clip in find_mot_sequences(directory):
        images = require_images(clip.directory)
        rows = read_annotations(clip.ground_truth_path).rows
        for track in (rows[rows[:, 1] == person_id] for person_id in np.unique(rows[:, 1])):
            for direction in (1, -1) if len(track) >= _MIN_TRACK_LENGTH else ():
                selected = track[::direction][_SKIPPED_FRAMES:][:_MAX_TRACK_LENGTH]
                yield LabelledSequence(
                    clip.directory.name,
                    create_image_source([images[int(n)] for n in selected[:, 0]]),
                    selected[:, 2:6],
                )
