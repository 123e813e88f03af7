"""HOTA, IDF1 and MOTA on MOTChallenge sequences, computed by TrackEval."""

import contextlib
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.datasets.annotations import Annotations, read_detections
from edgekit.datasets.classes import Classes
from edgekit.datasets.drones import find_visdrone_tracks, read_visdrone_sequence
from edgekit.datasets.labels import CLASS, FRAME, Labels
from edgekit.datasets.media import list_subdirectories
from edgekit.datasets.motchallenge import find_mot_ground_truth, read_mot, read_pedestrian_annotations
from edgekit.detection.detector import Detector
from edgekit.errors import EdgekitError
from edgekit.evaluation.one_pass import compute_means
from edgekit.geometry import compute_iou
from edgekit.media.frames import Source, open_source
from edgekit.mot.multi_tracker import ReidModel
from edgekit.mot.track import Track
from edgekit.pipeline.detections import DetectionFileSource, DetectionSource, DetectorSource
from edgekit.pipeline.multi_object import MultiObjectProcessor
from edgekit.pipeline.results import TrackResult
from edgekit.pipeline.runner import process_stream
from edgekit.pipeline.sources import IterableStream
from edgekit.progress import Progress, ignore_progress

log = logging.getLogger("edgekit")

# MOT15 has a world coordinate, or -1, in the column where later sets have one of these.
_MOT17_CLASSES = range(1, 14)
_PEDESTRIAN_CLASS = 1
_PERSON = "person"
METRICS = ("hota", "idf1", "mota")


@dataclass(frozen=True)
class MotSequence:
    directory: Path
    frames: Source

    @property
    def ground_truth_path(self) -> Path:
        return find_mot_ground_truth(self.directory)

    @property
    def detections_path(self) -> Path:
        return self.directory / "det" / "det.txt"


def find_mot_sequences(root: Path, depth: int = 2) -> list[MotSequence]:
    if not root.is_dir():
        return []
    if find_mot_ground_truth(root).exists() or (root / "det" / "det.txt").exists():
        return [MotSequence(root, open_source(root))]
    children = list_subdirectories(root) if depth else []
    return [sequence for child in children for sequence in find_mot_sequences(child, depth - 1)]


def evaluate_sequences(
    reid: ReidModel | None,
    sequences: Sequence[MotSequence],
    detector: Detector | None = None,
    progress: Progress = ignore_progress,
    detect_every: int = 1,
) -> dict[str, Any]:
    """Return `hota`, `idf1` and `mota` as means over `sequences`, and each one's own under `sequences`.

    Those scores are of people, or the mean over the classes of a sequence with no people. `classes` has each
    class's scores. It tracks as `edgekit mot` does, with `reid` and `detect_every`. Without `detector`, it
    reads each sequence's det/det.txt.
    """
    _import_trackeval()  # If it is missing, fail before tracking.
    sequences = [sequence for sequence in sequences if sequence.ground_truth_path.exists()] or sequences
    inputs = [(sequence, *_read_sequence(sequence, detector)) for sequence in sequences]
    rows = []
    frame_count = 0
    total_frame_count = sum(sequence.frames.length or 0 for sequence in sequences)
    for sequence, detections, ground_truths in inputs:
        # As in `mot --model`, class 0 is people if no class has that name, unless it is labelled as another class.
        person_class = detections.person_class or 0 if _PERSON in ground_truths else detections.person_class
        processor = MultiObjectProcessor(
            detections, reid, detect_every=detect_every, person_class=person_class
        )
        stream = IterableStream(sequence.frames, sequence.frames.fps, str(sequence.directory))
        tracks = []
        for result in process_stream(stream, processor):
            tracks.append(result.tracks)
            frame_count += 1
            progress("Tracking", frame_count, total_frame_count)
        class_rows = [
            {"name": name, **score_tracks(_select_class(tracks, name, detections), ground_truth)}
            for name, ground_truth in ground_truths.items()
        ]
        person_rows = [row for row in class_rows if row["name"] == _PERSON]
        rows.append(
            {
                "name": sequence.directory.resolve().name,
                "frames": len(tracks),
                **compute_means(person_rows or class_rows, METRICS),
                "embedded": processor.tracker.embedding_count / max(processor.tracker.detection_count, 1),
                "classes": class_rows,
            }
        )
    means = compute_means(rows, METRICS)
    return {**means, "frames": frame_count, "classes": _compute_class_means(rows), "sequences": rows}


def _read_sequence(
    sequence: MotSequence, detector: Detector | None
) -> tuple[DetectionSource, dict[str, Annotations]]:
    """Return the source of detections, and by name the ground truth of each labelled class that it reports."""
    labels = _read_labels(sequence)
    _validate_sequence(sequence, Annotations(labels.path, labels.rows))
    detections: DetectionSource = (
        DetectorSource(detector)
        if detector
        else DetectionFileSource(read_detections(sequence.detections_path))
    )
    ground_truths = {}
    undetected_names = []
    for index in np.unique(labels.rows[:, CLASS]).astype(int).tolist():
        name = labels.class_names[index]
        is_person = Classes((name,)).person_id is not None
        class_id = detections.person_class or 0 if is_person else detections.classes.find_id(name)
        if class_id is None or (detections.class_ids and class_id not in detections.class_ids):
            undetected_names.append(name)
        elif is_person:
            ground_truths[_PERSON] = read_pedestrian_annotations(sequence.directory)
        else:
            rows = labels.rows[labels.rows[:, CLASS] == index]
            rows = rows[rows[:, FRAME].argsort(kind="stable")]
            rows[:, CLASS] = _PEDESTRIAN_CLASS  # TrackEval scores only this class.
            ground_truths[detections.classes.name(class_id)] = Annotations(labels.path, rows)
    if not ground_truths:
        return detections, {_PERSON: read_pedestrian_annotations(sequence.directory)}
    if undetected_names:
        log.warning(
            f"These classes of {labels.path} are not scored, because the detections do not include them: "
            f"{', '.join(undetected_names)[:200]}. --class selects the classes of --detector."
        )
    return detections, ground_truths


def _read_labels(sequence: MotSequence) -> Labels:
    visdrone_path = find_visdrone_tracks(sequence.directory)
    if visdrone_path is None:
        return read_mot(sequence.ground_truth_path, sequence.directory)
    labels = read_visdrone_sequence(visdrone_path)
    assert isinstance(labels, Labels)
    return labels


def _compute_class_means(sequence_rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each class's mean scores over the sequences in which it is labelled."""
    rows_by_name: dict[str, list[dict[str, Any]]] = {}
    for sequence_row in sequence_rows:
        for class_row in sequence_row["classes"]:
            rows_by_name.setdefault(class_row["name"], []).append(class_row)
    return [{"name": name, **compute_means(rows, METRICS)} for name, rows in sorted(rows_by_name.items())]


def _validate_sequence(sequence: MotSequence, ground_truth: Annotations) -> None:
    source = sequence.frames
    if source.fps is None:
        raise EdgekitError(
            f"Nothing gives the frame rate of {sequence.directory}.",
            "Add a seqinfo.ini there with a line such as frameRate=30.",
        )
    if ground_truth.frame_count > (source.length or 0):
        raise EdgekitError(
            f"{ground_truth.path} goes up to frame {ground_truth.frame_count}, but there are {source.length} frames.",
            "Check that the two belong together, and cut the file if the video was cut.",
        )


def _select_class(
    tracks: Sequence[Sequence[TrackResult]], name: str, detections: DetectionSource
) -> Sequence[Sequence[TrackResult]]:
    """Return each frame's tracks of the class called `name`.

    Labels without class names count as people, so they are scored against all tracks if no class is people.
    """
    class_id = detections.person_class if name == _PERSON else detections.classes.find_id(name)
    if class_id is None:
        return tracks
    return [[track for track in frame_tracks if track.class_id == class_id] for frame_tracks in tracks]


def score_tracks(tracks: Sequence[Sequence[Track | TrackResult]], truth: Annotations) -> dict[str, float]:
    """Return `hota`, `idf1` and `mota` of `tracks`, which has one list for each frame, against `truth`."""
    trackeval = _import_trackeval()
    rows = truth.rows.copy()
    ignored = rows[:, 6] == 0
    # TrackEval indexes by id, and requires unique ids within a frame, even for ignored rows.
    rows[:, 1] = np.where(
        ignored, len(rows) + np.arange(len(rows)), np.unique(rows[:, 1], return_inverse=True)[1]
    )
    labels = [Annotations(truth.path, rows).get_rows(index) for index in range(len(tracks))]
    boxes = [np.array([track.box for track in frame_tracks]).reshape(-1, 4) for frame_tracks in tracks]
    raw_data = {
        "seq": str(truth.path),
        "num_timesteps": len(tracks),
        "gt_ids": [frame[:, 1].astype(int) for frame in labels],
        "gt_dets": [frame[:, 2:6] for frame in labels],
        "gt_classes": [frame[:, 7].astype(int) for frame in labels],
        "gt_extras": [{"zero_marked": frame[:, 6]} for frame in labels],
        "tracker_ids": [np.array([track.id for track in frame_tracks], int) for frame_tracks in tracks],
        "tracker_dets": boxes,
        "tracker_classes": [np.ones(len(frame_tracks)) for frame_tracks in tracks],
        "tracker_confidences": [np.ones(len(frame_tracks)) for frame_tracks in tracks],
        "similarity_scores": [compute_iou(a[:, None, 2:6], b) for a, b in zip(labels, boxes, strict=True)],
    }
    has_classes = np.isin(rows[:, 7], _MOT17_CLASSES).all()
    dataset = trackeval.datasets.MotChallenge2DBox(
        {
            "BENCHMARK": "MOT17" if has_classes else "MOT15",
            "SEQ_INFO": {str(truth.path): len(tracks)},
            "GT_LOC_FORMAT": "{seq}",
            "TRACKERS_TO_EVAL": [],
            "PRINT_CONFIG": False,
        }
    )
    try:
        data = dataset.get_preprocessed_seq_data(raw_data, "pedestrian")
    except trackeval.utils.TrackEvalException as error:
        cause = str(error).partition(", ids:")[0] + ")."
        raise EdgekitError(cause, "Give each person an id of their own.") from error
    metric_classes = trackeval.metrics.HOTA, trackeval.metrics.Identity, trackeval.metrics.CLEAR
    hota, identity, clear = (
        metric_class({"PRINT_CONFIG": False}).eval_sequence(data) for metric_class in metric_classes
    )
    return {
        "hota": float(np.mean(hota["HOTA"])),
        "idf1": float(identity["IDF1"]),
        "mota": float(clear["MOTA"]),
    }


def _import_trackeval() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints on import.
        import trackeval
    return trackeval
