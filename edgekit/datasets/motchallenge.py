"""MOTChallenge ground truth, including CVAT's export with its gt/labels.txt."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgekit.datasets.annotations import Annotations, read_annotations
from edgekit.datasets.classes import Classes, normalise_class_name, read_class_names
from edgekit.datasets.drones import find_visdrone_tracks, read_visdrone_sequence
from edgekit.datasets.labels import CLASS, FRAME, Labels, validate_labels
from edgekit.datasets.media import find_media
from edgekit.errors import EdgekitError
from edgekit.files import read_text

# MOT17's class ids. TrackEval scores pedestrians, and ignores tracks on the four distractor classes.
_PEDESTRIAN_ID, _OTHER_CLASS_ID = 1, 3
_DISTRACTOR_IDS = {"person on vehicle": 2, "static person": 7, "distractor": 8, "reflection": 12}


def read_mot(path: Path, directory: Path) -> Labels:
    """Read the ground truth at `path` for the frames in `directory`. Without class names, every box is a person."""
    labels = _read_labels(path, directory)
    if not labels.class_names:
        labels.rows[:, CLASS] = 0
    return replace(labels, class_names=labels.class_names or ("person",))


def find_mot_ground_truth(directory: Path) -> Path:
    """Return the ground truth's path for the sequence in `directory`: VisDrone's file, or else gt/gt.txt."""
    return find_visdrone_tracks(directory) or directory / "gt" / "gt.txt"


def read_pedestrian_annotations(directory: Path) -> Annotations:
    """Read the ground truth of the sequence in `directory` for TrackEval, with named classes as MOT17's ids."""
    visdrone_path = find_visdrone_tracks(directory)
    labels = (
        read_visdrone_sequence(visdrone_path)
        if visdrone_path
        else _read_labels(directory / "gt" / "gt.txt", directory)
    )
    assert isinstance(labels, Labels)
    rows = np.asfortranarray(labels.rows[labels.rows[:, FRAME].argsort(kind="stable")])
    if names := labels.class_names:
        class_ids = [_get_mot17_id(name) for name in names] if len(names) > 1 else [_PEDESTRIAN_ID]
        if _PEDESTRIAN_ID not in class_ids:
            raise EdgekitError(
                f"None of the classes of {labels.path} is person: they are {', '.join(names)[:200]}.",
                "Name the class to be scored person.",
            )
        rows[:, CLASS] = np.take(class_ids, rows[:, CLASS].astype(int))
    return Annotations(labels.path, rows)


def _get_mot17_id(class_name: str) -> int:
    if Classes((class_name,)).person_id is not None:
        return _PEDESTRIAN_ID
    return _DISTRACTOR_IDS.get(normalise_class_name(class_name), _OTHER_CLASS_ID)


def _read_labels(path: Path, directory: Path) -> Labels:
    """Without class names, the class column is the file's own."""
    media = find_media(directory, path)
    annotations = read_annotations(path)
    rows = annotations.rows
    class_names: tuple[str, ...] = ()
    names_path = path.with_name("labels.txt")
    if annotations.classes and annotations.has_class_names:
        class_names = annotations.classes.names
    elif names_path.is_file() and (rows[:, CLASS] > 0).any():
        # CVAT counts classes from 1, and pixels from 0.
        class_names = read_class_names(names_path)
        rows[:, CLASS] -= 1
        rows[:, 2:4] += 1
    rows[:, FRAME] = media.match_frame_numbers(rows[:, FRAME] + 1, path)
    if (info_path := directory / "seqinfo.ini").is_file():
        sides = dict(re.findall(r"(?m)^\s*im(width|height)\s*=\s*(\d+)", read_text(info_path).lower()))
        media.require_frame_size(0, (int(sides.get("width", 0)), int(sides.get("height", 0))), info_path)
    return validate_labels(Labels(path, "MOTChallenge", media, rows, class_names))
