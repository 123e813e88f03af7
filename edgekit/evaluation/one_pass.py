"""One-pass evaluation: start on the first true box and never reset."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.arrays import Array, BgrImage
from edgekit.datasets.dataset import LabelledSequence
from edgekit.datasets.discovery import find_sequences
from edgekit.errors import EdgekitError
from edgekit.evaluation.boxes import compute_one_pass_scores, compute_presence_rates
from edgekit.pipeline.results import TrackResult
from edgekit.pipeline.runner import process_stream
from edgekit.pipeline.sources import IterableStream
from edgekit.pipeline.targets import TargetProcessor
from edgekit.progress import Progress, ignore_progress
from edgekit.sot.tracker import Tracker


def require_sequences(root: Path) -> list[LabelledSequence]:
    if sequences := find_sequences(root):
        return sequences
    raise EdgekitError(
        f"There is no labelled sequence in {root}.",
        "Name a directory in the OTB, VOT, UAV123, GOT-10k or LaSOT layout, such as NAME/img/*.jpg "
        "with NAME/groundtruth_rect.txt.",
    )


def track_target(tracker: Tracker, frames: Iterable[BgrImage], box: Iterable[float]) -> Iterator[TrackResult]:
    """Yield the result for each of the evenly spaced `frames`, starting on `box` (x, y, w, h in pixels)."""
    processor = TargetProcessor(tracker, [tuple(box)], use_timestamps=False)
    for result in process_stream(IterableStream(frames), processor):
        yield result.tracks[0]


def evaluate_tracker(
    tracker: Tracker, sequences: list[LabelledSequence], progress: Progress = ignore_progress
) -> dict[str, Any]:
    """Return `success_auc` and `precision` as means over sequences, and each one's own under `sequences`.

    If the labels mark any frame as absent, there are true-positive and true-negative rates too, over all frames.
    """
    true_boxes = np.concatenate([sequence.boxes for sequence in sequences])
    labelled_mask = np.concatenate([_get_labelled_mask(sequence) for sequence in sequences])
    has_absence = np.isnan(true_boxes[labelled_mask]).any()
    rows: list[dict[str, Any]] = []
    results: list[TrackResult] = []
    for sequence in sequences:
        start_index = len(results)
        try:
            for result in track_target(tracker, sequence.frames, sequence.boxes[0]):
                results.append(result)
                progress("Tracking", len(results), len(true_boxes))
        except EdgekitError as error:
            raise EdgekitError(f"In the sequence {sequence.name}: {error.cause}", error.remedy) from error
        boxes = np.array([result.box for result in results[start_index:]])
        row = {"name": sequence.name, "frames": len(boxes), **compute_one_pass_scores(boxes, sequence.boxes)}
        if has_absence:
            row |= _compute_presence_rates(
                results[start_index:], sequence.boxes, _get_labelled_mask(sequence)
            )
        rows.append(row)
    rates = _compute_presence_rates(results, true_boxes, labelled_mask) if has_absence else {}
    return {
        **compute_means(rows, ("success_auc", "precision")),
        **rates,
        "frames": len(results),
        "sequences": rows,
    }


def _get_labelled_mask(sequence: LabelledSequence) -> Array:
    """Return the mask of frames that are labelled, with a box or as absent."""
    return ~np.isnan(sequence.boxes[:, 0]) | (not sequence.sparse)


def _compute_presence_rates(
    results: list[TrackResult], true_boxes: Array, labelled_mask: Array
) -> dict[str, float | None]:
    boxes = np.array([result.box for result in results])
    lost = np.array([result.lost for result in results])
    return compute_presence_rates(boxes[labelled_mask], lost[labelled_mask], true_boxes[labelled_mask])


def compute_means(rows: list[dict[str, Any]], names: Iterable[str]) -> dict[str, float]:
    """Return the mean over `rows` of each field in `names`."""
    return {name: float(np.mean([row[name] for row in rows])) for name in names}
