"""Finding the labelled data in a directory: benchmark layouts and annotation tools' files. See docs/labels.md."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgekit.datasets.coco import read_box_lists, read_coco
from edgekit.datasets.cvat import read_cvat
from edgekit.datasets.dataset import Dataset, LabelledSequence
from edgekit.datasets.drones import ANTI_UAV_FILE, is_visdrone, read_anti_uav, read_visdrone
from edgekit.datasets.labels import Labels, validate_pixel_boxes
from edgekit.datasets.media import list_subdirectories
from edgekit.datasets.motchallenge import read_mot
from edgekit.datasets.single_target import TargetLabels, read_ground_truth, read_uav123
from edgekit.datasets.yolo import AUXILIARY_FILE, find_yolo_labels, is_yolo_file
from edgekit.errors import EdgekitError
from edgekit.media.frames import IMAGE_SUFFIXES, VIDEO_SUFFIXES, list_files
from edgekit.media.ordering import require_single_sequence

_MAX_SEARCH_DEPTH = 3
_GROUND_TRUTH_FILE = re.compile(r"groundtruth(_rect(\.\d+)?)?\.txt", re.IGNORECASE)
_LABEL_SUFFIXES = frozenset({".csv", ".json", ".txt", ".xml"})
_LABEL_NAME = re.compile(r"annot|label|ground.?truth|instances|boxes|(^|[_.-])gt([_.-]|$)", re.IGNORECASE)


class UnknownLayoutError(EdgekitError):
    """A file appears to hold labels, and no reader supports it."""


def find_dataset(root: Path, allow_first_box_only: bool = False) -> Dataset:
    """Read and log all data at or below `root`. A label file that cannot be used is an error.

    `allow_first_box_only` accepts single-target ground truth that has a box for the first frame alone.
    """
    if not root.exists():
        raise EdgekitError(f"{root} does not exist.", "Check the path.")
    dataset = Dataset()
    paths: list[Path] = []
    for item in _walk_directory(root, _MAX_SEARCH_DEPTH) if root.is_dir() else [root]:
        if isinstance(item, TargetLabels):
            dataset.single_targets.append(_create_sequence(item, allow_first_box_only))
        elif isinstance(item, Labels):
            dataset.labels.append(item)
        else:
            paths.append(item)
    used_paths = {
        path for item in dataset.labels for path in (item.path, item.media.video, *item.media.images)
    }
    yolo_directories = {labels.path for labels in dataset.labels if labels.normalised}
    media_paths = [path for path in paths if path.suffix.lower() not in _LABEL_SUFFIXES]
    dataset.unlabelled = [path for path in media_paths if path not in used_paths]
    media_stems = {path.stem for path in media_paths}
    for path in paths:
        is_read = path in used_paths or (path.parent in yolo_directories and path.suffix.lower() == ".txt")
        if not is_read and _is_label_file(path, media_stems):
            raise UnknownLayoutError(
                f"{path} looks like labels, but not in a layout that edgekit reads.",
                "Name the directory that holds both frames and labels, in a format from docs/labels.md. "
                "If the file is something else, move it away.",
            )
    logging.getLogger("edgekit").info("Found in %s: %s.", root, dataset)
    return dataset


def find_sequences(root: Path, allow_first_box_only: bool = False) -> list[LabelledSequence]:
    """Return the labelled sequences that `find_dataset` reads; the list is empty if there are no labels."""
    dataset = find_dataset(root, allow_first_box_only)
    if dataset.labels and not dataset.sequences:
        raise EdgekitError(
            f"No object in {dataset.labels[0].path} has an identity in two frames, so there is no track to follow.",
            "Export the labels with track ids, as MOTChallenge or CVAT for video.",
        )
    return dataset.sequences


def _walk_directory(directory: Path, depth: int) -> Iterator[TargetLabels | Labels | Path]:
    """Yield the labels at or below `directory`, and its images, videos and files with a label suffix."""
    paths = list_files(directory, _LABEL_SUFFIXES)
    if (directory / "anno").is_dir() and (directory / "data_seq").is_dir():
        yield from read_uav123(directory)
    elif is_visdrone(directory):
        yield from read_visdrone(directory)
    elif truth_paths := [path for path in paths if _GROUND_TRUTH_FILE.fullmatch(path.name)]:
        # OTB's Human4 has an empty file beside its real one.
        yield from map(
            read_ground_truth, [path for path in truth_paths if path.stat().st_size] or truth_paths
        )
    elif anti_uav_paths := [path for path in paths if ANTI_UAV_FILE.fullmatch(path.name)]:
        yield from map(read_anti_uav, anti_uav_paths)
    else:
        label_sets = [*_read_label_files(directory, paths), *find_yolo_labels(directory)]
        yield from label_sets
        yield from list_files(directory, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
        yield from paths
        for child in list_subdirectories(directory) if depth else ():
            # The files beside a label file that was read are auxiliary, such as COCO's other tasks.
            if not any(labels.path.parent == child and not labels.normalised for labels in label_sets):
                yield from _walk_directory(child, depth - 1)


def _read_label_files(directory: Path, paths: list[Path]) -> Iterator[Labels]:
    """Yield the labels for the frames of `directory`, from `paths` and from its gt/ or annotations/."""
    video_stems = {video.stem for video in list_files(directory, VIDEO_SUFFIXES)}
    for child in list_subdirectories(directory):
        if child.name.lower() in ("gt", "annotations"):
            paths = [*paths, *list_files(child, _LABEL_SUFFIXES)]
    for path in paths:
        name = path.name.lower()
        if AUXILIARY_FILE.fullmatch(name):
            continue
        if name in ("gt.txt", "gt.csv") or (path.stem in video_stems and name.endswith(".txt")):
            yield read_mot(path, directory)
        elif name == "boxes.json":
            yield read_box_lists(path)
        elif name.endswith(".xml") and b"<annotations" in path.read_bytes():
            yield from read_cvat(path, directory)
        elif name.endswith(".json") and b'"annotations"' in path.read_bytes():
            yield from read_coco(path, directory)


def _is_label_file(path: Path, media_stems: set[str]) -> bool:
    if path.suffix.lower() not in _LABEL_SUFFIXES or AUXILIARY_FILE.fullmatch(path.name):
        return False
    is_in_label_directory = path.parent.name.lower() in ("labels", "annotations", "gt")
    return bool(
        is_in_label_directory
        or _LABEL_NAME.search(path.stem)
        or path.stem in media_stems
        or is_yolo_file(path)
    )


def _create_sequence(labels: TargetLabels, allow_first_box_only: bool) -> LabelledSequence:
    media, boxes = labels.media, labels.boxes
    require_single_sequence(media.images)
    frame_count = media.count_frames(len(boxes))
    if len(boxes) != frame_count and not (allow_first_box_only and len(boxes) == 1):
        raise EdgekitError(
            f"{labels.path} has {len(boxes)} boxes for {frame_count} frames.",
            "Give one line for each frame (NaN,NaN,NaN,NaN where the target is absent). "
            "A test split with only the first box cannot be scored.",
        )
    present_indices = np.flatnonzero(~np.isnan(boxes[:, 0]))
    if not present_indices.size:
        raise EdgekitError(f"{labels.path} never shows the target.", "Give boxes with an area.")
    start = int(present_indices[0])
    validate_pixel_boxes(boxes[present_indices], [media.get_frame_size(start)], labels.path)
    frames = media.open_range(start, frame_count)
    return LabelledSequence(labels.name, frames, boxes[start:], media.images[start:], media.video, start)
