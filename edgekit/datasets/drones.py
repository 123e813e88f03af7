"""The drone benchmarks VisDrone (DET, VID, MOT and SOT) and Anti-UAV. Their pixels count from 0."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from edgekit.arrays import Array
from edgekit.datasets.labels import (
    CLASS,
    FRAME,
    IS_SCORED,
    NO_TRACK_ID,
    TRACK_ID,
    Labels,
    stack_rows,
    validate_labels,
)
from edgekit.datasets.media import Media, find_media, list_images
from edgekit.datasets.single_target import TargetLabels, mask_absent_boxes, read_boxes
from edgekit.datasets.tables import Table, read_table
from edgekit.errors import EdgekitError
from edgekit.files import read_text
from edgekit.media.frames import VIDEO_SUFFIXES, list_files

ANTI_UAV_FILE = re.compile(r"(ir|rgb)_label\.json|(infrared|visible)\.json", re.IGNORECASE)
_VISDRONE_NAMES = "ignored pedestrian people bicycle car van truck tricycle awning-tricycle bus motor others"
# The toolkit scores neither ignored regions nor the class "others".
_UNSCORED_CLASS_IDS = (0, 11)
_SOT_COLUMN_COUNT, _DET_COLUMN_COUNT, _MOT_COLUMN_COUNT = 4, 8, 10
_DET_ROW = re.compile(rb"\W*(-?\d+,){4}[01],\d+,[01],[012],?\s*$")


class _AntiUavFile(msgspec.Struct):
    gt_rect: list[list[float]]
    exist: list[int | bool] | None = None


def is_visdrone(root: Path) -> bool:
    """Return whether `root` has text files in annotations/, with sequences/ or with images/ and DET's columns."""
    paths = _list_annotation_files(root)
    if not paths or (root / "sequences").is_dir():
        return bool(paths)
    first_line = next((line for path in paths for line in path.read_bytes().splitlines()), b"")
    return (root / "images").is_dir() and _DET_ROW.match(first_line) is not None


def read_visdrone(root: Path) -> Iterator[Labels | TargetLabels]:
    """Yield the labels of each sequence in `root`, or those of all its images."""
    paths = _list_annotation_files(root)
    if not (root / "sequences").is_dir():
        media = Media(tuple(list_images(root / "images")))
        rows = [
            (media.find_frame_index(path.stem, path), NO_TRACK_ID, *values[:6])
            for path in paths
            for values in _parse_rows(read_table(path), _DET_COLUMN_COUNT)
        ]
        yield _create_labels(root / "annotations", media, stack_rows(rows))
        return
    yield from map(read_visdrone_sequence, paths)


def find_visdrone_tracks(directory: Path) -> Path | None:
    """Return the label file of the VisDrone-MOT or VisDrone-VID frames in `directory`, or None."""
    directory = directory.absolute()
    path = directory.parent.parent / "annotations" / f"{directory.name}.txt"
    is_visdrone_sequence = directory.parent.name == "sequences" and path.is_file()
    return path if is_visdrone_sequence and not _has_single_target(read_table(path)) else None


def read_visdrone_sequence(path: Path) -> Labels | TargetLabels:
    """Read annotations/NAME.txt at `path`, which labels the images in sequences/NAME/."""
    media = Media(tuple(list_images(path.parent.parent / "sequences" / path.stem)))
    if not media.images:
        raise EdgekitError(f"{path} labels sequences/{path.stem}, which is missing.", "Copy all its images.")
    table = read_table(path)
    if _has_single_target(table):
        return TargetLabels(path.stem, media, read_boxes(path, origin=0), path)
    rows = stack_rows([values[:8] for values in _parse_rows(table, _MOT_COLUMN_COUNT)])
    rows[:, FRAME] = media.match_frame_numbers(rows[:, FRAME], path)
    return _create_labels(path, media, rows)


def read_anti_uav(path: Path) -> TargetLabels:
    """Read one modality's JSON at `path`, for the video or directory of that name, or the images beside it."""
    remedy = "Give `gt_rect` one [x, y, w, h] or [] for each frame, and `exist` one flag for each."
    try:
        labels = msgspec.json.decode(read_text(path), type=_AntiUavFile)
    except msgspec.DecodeError as error:
        raise EdgekitError(f"{path} is not an Anti-UAV label file: {error}.", remedy) from error
    flags = labels.exist or [1] * len(labels.gt_rect)
    rectangles = [box if flag and box else [0] * 4 for box, flag in zip(labels.gt_rect, flags, strict=False)]
    if len(flags) != len(labels.gt_rect) or any(len(box) != 4 for box in rectangles):
        raise EdgekitError(f"{path} does not have one box and one flag for each frame.", remedy)
    directory = path.parent
    modality = directory / path.stem.partition("_")[0]
    name = directory.resolve().name
    media = find_media(modality, path) if modality.is_dir() else find_media(directory, modality)
    if modality.is_dir() or list_files(directory, VIDEO_SUFFIXES):
        name = f"{name}.{modality.name}"
    return TargetLabels(name, media, mask_absent_boxes(np.array(rectangles, float).reshape(-1, 4)), path)


def _list_annotation_files(root: Path) -> list[Path]:
    directory = root / "annotations"
    return list_files(directory, frozenset({".txt"})) if directory.is_dir() else []


def _has_single_target(table: Table) -> bool:
    return any(len(row.cells) == _SOT_COLUMN_COUNT for row in islice(table.iterate_rows(), 1))


def _parse_rows(table: Table, column_count: int) -> Iterator[list[float]]:
    remedy = "Use VisDrone's annotation files as they are published."
    if table.header:
        raise EdgekitError(f"{table.path} has a header, and VisDrone's files have none.", remedy)
    for row in table.iterate_rows():
        if len(row.cells) != column_count:
            problem = f"expected {column_count} numbers, found {len(row.cells)}"
            raise table.create_error(row.line_number, problem, remedy)
        yield table.parse_numbers(row)


def _create_labels(path: Path, media: Media, rows: Array) -> Labels:
    rows[np.isin(rows[:, CLASS], _UNSCORED_CLASS_IDS), IS_SCORED] = 0
    # Ignored regions share ids with each other and with objects.
    rows[rows[:, IS_SCORED] == 0, TRACK_ID] = NO_TRACK_ID
    return validate_labels(Labels(path, "VisDrone", media, rows, tuple(_VISDRONE_NAMES.split())))
