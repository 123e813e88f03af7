"""Fits `MotThresholds`, leaving one clip out at a time, and measures what each rule gains.

python -m benchmarks.fit_mot OSNET_BUNDLE DETECTOR.onnx CACHE_DIRECTORY MOT_SEQUENCES...

A clip's objective is its mean HOTA with its published detections and with the detector's, each also with staged
absences, without which never recovering an id would score well. Each threshold is varied alone around its default,
and the best values are combined. The defaults were chosen with every clip in view, so the held-out scores show how
much a refit overfits, and are optimistic for new video.
"""

from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import numpy as np
import typer

import edgekit
from benchmarks import mot_replay
from benchmarks.mot_replay import RecordedReidModel, Recording
from edgekit.arrays import Array
from edgekit.cli.console import print_table
from edgekit.evaluation.mot import MotSequence, find_mot_sequences, score_tracks
from edgekit.mot.multi_tracker import MultiTracker
from edgekit.mot.thresholds import MotThresholds
from edgekit.mot.track import Track

DEFAULTS = MotThresholds()
# The alternatives to each default. A value of 0, inf or 1e6, a crop height of 1 or a weight of 1 disables a rule.
ALTERNATIVES = {
    "new_track_cost": (9, 11),
    "cost_per_similarity": (10, 18),
    "neutral_similarity": (0.33, 0.47),
    "stranger_prior_count": (1, 1e6),
    "recovery_similarity": (0.2, 0.34),
    "candidate_cost": (0,),
    "absence_cost": (0,),
    "camera_motion_cost": (0, 2),
    "full_crop_height": (1, 140),
    "exit_distance": (0.1, inf),
    "confirmation_evidence": (1.0, 2.0),
    "covered_evidence_weight": (1,),
    "coasting_evidence": (0, 8),
    "coasting_seconds": (0,),
    "occluded_coasting_seconds": (0,),
}
# A smaller gain in mean HOTA, in points, is noise and does not replace a default.
MIN_GAIN = 0.1


@dataclass(frozen=True)
class RecordedSequence:
    """`recordings` has the published detections and the detector's. `staged` has those with any absences."""

    name: str
    recordings: list[Recording]
    staged: list[tuple[Recording, dict[int, range]]]


def load_clip(
    sequence: MotSequence, bundle: Path, detector_path: Path, cache_directory: Path
) -> RecordedSequence:
    """Record `sequence` unless `cache_directory` has it. Use another directory for other models."""
    name = sequence.directory.name
    published_path = cache_directory / f"{name}.published.npz"
    detected_path = cache_directory / f"{name}.detector.npz"
    if not detected_path.exists():
        with edgekit.load(bundle) as reid, edgekit.load_detector(detector_path) as detector:
            mot_replay.record_sequence(sequence, reid, None, published_path)
            mot_replay.record_sequence(sequence, reid, detector, detected_path)
    recordings = [mot_replay.load_recording(sequence, path) for path in (published_path, detected_path)]
    staged = [mot_replay.stage_absences(recording) for recording in recordings]
    return RecordedSequence(
        name, recordings, [(recording, absences) for recording, absences in staged if absences]
    )


def track_recording(
    recording: Recording, thresholds: MotThresholds, use_reid: bool = True
) -> list[list[Track]]:
    tracker = MultiTracker(RecordedReidModel() if use_reid else None, compensate_camera=False)
    tracker._thresholds = thresholds
    return list(mot_replay.replay_recording(recording, tracker))


def compute_hota(recording: Recording, thresholds: MotThresholds, use_reid: bool = True) -> float:
    """Return HOTA in points, from 0 to 100."""
    return (
        100 * score_tracks(track_recording(recording, thresholds, use_reid), recording.ground_truth)["hota"]
    )


def compute_objective(clip: RecordedSequence, thresholds: MotThresholds) -> float:
    recordings = clip.recordings + [recording for recording, _ in clip.staged]
    return float(np.mean([compute_hota(recording, thresholds) for recording in recordings]))


def measure_gains(clips: list[RecordedSequence]) -> dict[tuple[str, float], Array]:
    """Return, for each threshold's name and alternative value, the change in each clip's objective."""
    default_scores = np.array([compute_objective(clip, DEFAULTS) for clip in clips])
    gains = {}
    for name, values in ALTERNATIVES.items():
        for value in values:
            thresholds = replace(DEFAULTS, **{name: value})
            gains[name, value] = [compute_objective(clip, thresholds) for clip in clips] - default_scores
            print(
                f"{name}={value:g}: {gains[name, value].mean():+.2f}", gains[name, value].round(1), flush=True
            )
    return gains


def select_changes(gains: dict[tuple[str, float], Array], training_mask: Array) -> dict[str, float]:
    """Return the best value of each threshold that gains `MIN_GAIN` on the clips in `training_mask`."""
    mean_gains = {key: clip_gains[training_mask].mean() for key, clip_gains in gains.items()}
    ascending_keys = sorted(mean_gains, key=mean_gains.__getitem__)
    return dict(key for key in ascending_keys if mean_gains[key] >= MIN_GAIN)


def describe_recoveries(clip: RecordedSequence) -> str:
    recoveries = []
    for recording, absences in clip.staged:
        recoveries += mot_replay.list_recoveries(recording, absences, track_recording(recording, DEFAULTS))
    return f"{sum(recoveries)} of {len(recoveries)}"


def main(bundle: Path, detector: Path, cache_directory: Path, sequence_directories: list[Path]) -> None:
    cache_directory.mkdir(parents=True, exist_ok=True)
    sequences = [sequence for directory in sequence_directories for sequence in find_mot_sequences(directory)]
    clips = [load_clip(sequence, bundle, detector, cache_directory) for sequence in sequences]
    print("The change in the objective, as a mean and for each of", [clip.name for clip in clips])
    gains = measure_gains(clips)
    print("Fitted on all clips:", select_changes(gains, np.ones(len(clips), bool)) or "the defaults")
    rows = []
    for index, clip in enumerate(clips):
        changes = select_changes(gains, np.arange(len(clips)) != index)
        print(f"Fitted without {clip.name}:", changes or "the defaults")
        for source, recording in zip(("published", "detector"), clip.recordings, strict=True):
            motion_hota = compute_hota(recording, DEFAULTS, use_reid=False)
            held_out_hota = compute_hota(recording, replace(DEFAULTS, **changes))
            rows.append((clip.name, source, motion_hota, compute_hota(recording, DEFAULTS), held_out_hota))
    print_table(("HOTA", "Detections", "Motion only", "Defaults", "Held out"), rows, digits=1)
    print_table(
        ("Clip", "Ids recovered after 5 s"),
        [(clip.name, describe_recoveries(clip)) for clip in clips],
    )


if __name__ == "__main__":
    typer.run(main)
