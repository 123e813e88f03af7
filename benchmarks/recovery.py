"""Loss detection, re-detection and their latency, when the target is removed from the image for some frames.

python -m benchmarks.recovery TRACKER_BUNDLE SEQUENCES
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np
import typer

import edgekit
from benchmarks.timing import describe_machine
from edgekit.arrays import Array, BgrImage
from edgekit.cli.console import print_table
from edgekit.datasets.dataset import LabelledSequence
from edgekit.evaluation.boxes import compute_presence_rates
from edgekit.evaluation.one_pass import require_sequences
from edgekit.sot.tracker import Tracker

ABSENT_FRAMES = range(20, 45)
FRAME_COUNT = 80
# The number of frames after the target's return that are excluded from the true-positive rate.
GRACE_FRAMES = 5


def occlude_target(frame: BgrImage, box: Array, other_scene: BgrImage) -> BgrImage:
    """Return a copy of `frame` with `box` covered by a patch of `other_scene`."""
    left, top = np.maximum(box[:2] - 0.1 * box[2:], 0).astype(int)
    right, bottom = (box[:2] + 1.1 * box[2:]).astype(int)
    covered = frame.copy()
    covered[top:bottom, left:right] = other_scene[top:bottom, left:right]
    return covered


def pan_camera(frame: BgrImage, box: Array, other_scene: BgrImage) -> BgrImage:
    """Shift `frame` horizontally until `box` is out of view, and fill the remainder from `other_scene`."""
    width = frame.shape[1]
    start = width + int(np.clip(box[0] + 1.1 * box[2], 0, width))
    if box[0] > width / 2:
        start = int(np.clip(box[0] - 0.1 * box[2], 0, width))
    return np.hstack([other_scene, frame, other_scene])[:, start : start + width].copy()


SCENARIOS: dict[str, Callable[[BgrImage, Array, BgrImage], BgrImage]] = {
    "occluded": occlude_target,
    "camera turned away": pan_camera,
    "another scene": lambda frame, box, other_scene: other_scene,
    "lens covered": lambda frame, box, other_scene: np.full_like(frame, 10),
}


def measure_recovery(tracker: Tracker, frames: list[BgrImage], ground_truth: Array) -> list[float]:
    """Return the true-negative rate, the true-positive rate after the return, and ms a frame visible and lost."""
    results = [tracker.init(frames[0], ground_truth[0])]
    milliseconds = [np.nan]
    for frame in frames[1:]:
        start_time = perf_counter()
        results.append(tracker.update(frame))
        milliseconds.append(1e3 * (perf_counter() - start_time))
    track = np.array([result.box for result in results])
    lost = np.array([result.lost for result in results])
    after_return = slice(ABSENT_FRAMES.stop + GRACE_FRAMES, None)
    true_positive_rate = (
        compute_presence_rates(track[after_return], lost[after_return], ground_truth[after_return])[
            "true_positive_rate"
        ]
        or 0.0
    )
    lost_ms = np.array(milliseconds)[lost].mean() if lost.any() else np.nan
    return [
        lost[ABSENT_FRAMES].mean(),
        true_positive_rate,
        np.mean(milliseconds[1 : ABSENT_FRAMES.start]),
        lost_ms,
    ]


def measure_scenarios(tracker: Tracker, sequences: list[LabelledSequence]) -> dict[str, list[float]]:
    """Return `measure_recovery`'s metrics for each scenario, averaged over the sequences that are long enough."""
    clips = [clip for clip in sequences if len(clip.boxes) > ABSENT_FRAMES.stop + GRACE_FRAMES]
    clips = [clip for clip in clips if not np.isnan(clip.boxes[:FRAME_COUNT]).any()]
    metrics = defaultdict(list)
    for clip, other_clip in zip(clips, [*clips[1:], *clips[:1]], strict=True):
        frames = list(islice(clip.frames, FRAME_COUNT))
        other_scene = cv2.resize(next(iter(other_clip.frames)), frames[0].shape[1::-1])
        for name, hide_target in SCENARIOS.items():
            modified_frames = list(frames)
            for index in ABSENT_FRAMES:
                modified_frames[index] = hide_target(frames[index], clip.boxes[index], other_scene)
            metrics[name].append(measure_recovery(tracker, modified_frames, clip.boxes[:FRAME_COUNT]))
    return {name: np.nanmean(rows, 0).tolist() for name, rows in metrics.items()}


def main(bundle: Path, sequences: Path) -> None:
    with edgekit.load(bundle) as tracker:
        metrics = measure_scenarios(tracker, require_sequences(sequences))
    print(describe_machine())
    header = "Scenario", "Lost while absent", "Found after the return", "ms while visible", "ms while lost"
    print_table(header, ((name, *row) for name, row in metrics.items()))


if __name__ == "__main__":
    typer.run(main)
