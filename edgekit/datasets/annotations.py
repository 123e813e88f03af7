"""Tables with one box in each row: detection files and multi-object ground truth. See docs/detection-files.md."""

import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit.arrays import Array
from edgekit.datasets.classes import COCO_CLASS_NAMES, Classes, normalise_class_name
from edgekit.datasets.columns import Header, convert_to_xywh, normalise_column_name
from edgekit.datasets.labels import BOX, CLASS, FRAME, SIZE, TRACK_ID
from edgekit.datasets.tables import Table, read_table
from edgekit.errors import EdgekitError
from edgekit.units import are_boxes_normalised

_SCORE = 6
_MOT_NAMES = ("frame", "id", "x", "y", "w", "h", "score")
_MOT_REMEDY = (
    "With no header, each line is: frame, id, left, top, width, height, score, with frames counted from 1. "
    "For other columns, add a header such as frame,x1,y1,x2,y2,score. Name the column frame0 if it counts from 0."
)
_MAX_CLASS_ID = 100_000


@dataclass(frozen=True)
class Annotations:
    """Sorted `rows`, [N, 8], of frame, track id, x, y, w, h, score and class. Frames and pixels count from 0.

    A missing column is -1. `classes` is None unless a header names a class column, and `has_class_names` is
    whether such a column holds text. `normalised` boxes are fractions of the frame size.
    """

    path: Path
    rows: Array
    classes: Classes | None = None
    normalised: bool = False
    has_class_names: bool = False

    def get_rows(self, frame_index: int) -> Array:
        """Return the rows of one frame."""
        start, stop = np.searchsorted(self.rows[:, FRAME], (frame_index, frame_index + 1))
        return self.rows[start:stop]

    def get_detections(self, frame_index: int, shape: tuple[int, ...] = (1, 1)) -> tuple[Array, Array]:
        """Return one frame's boxes, [N, 4], and scores, [N]. Normalised boxes are scaled to an image of `shape`."""
        rows = self.get_rows(frame_index)
        scale = shape[1::-1] * 2 if self.normalised else 1
        return rows[:, BOX] * scale, rows[:, _SCORE]

    @property
    def frame_count(self) -> int:
        """One more than the last frame index."""
        return int(self.rows[:, FRAME].max(initial=-1)) + 1


def read_annotations(path: Path) -> Annotations:
    """Read the ground truth at `path`, whose boxes must be in pixels."""
    annotations = _parse_annotations(read_table(path))
    if annotations.normalised:
        raise EdgekitError(f"The boxes in {path} look normalised.", "Give labels in pixels.")
    return annotations


def read_detections(path: Path) -> Annotations:
    """Read the detections at `path`, with scores from 0 to 1. Missing scores are 1, and percentages are divided."""
    table = read_table(path)
    detections = _parse_annotations(table)
    scores = detections.rows[:, _SCORE]
    if not len(scores):
        raise EdgekitError(f"{path} holds no detections.", _MOT_REMEDY)
    # Without a header or MOTChallenge's id of -1, a seventh column from 10 to 100 could be a height.
    is_score_column = table.header or (detections.rows[:, TRACK_ID] == -1).all()
    if (scores == -1).all():
        scores[:] = 1
    elif is_score_column and scores.min() >= 0 and 10 < scores.max() <= 100:
        scores /= 100
    elif scores.min() < 0 or scores.max() > 1:
        raise EdgekitError(
            f"The scores in {path} run from {scores.min():g} to {scores.max():g}, which is not a probability.",
            f"Map them to between 0 and 1 (a sigmoid suits DPM's), or set them all to -1. {_MOT_REMEDY}",
        )
    return detections


def _parse_annotations(table: Table) -> Annotations:
    header = Header(table.path, table.header or _MOT_NAMES)
    if (frame_column := header.find_index("frame")) is None:
        raise header.create_error("names no frame")
    box_roles, box_columns = header.find_box()
    id_column = header.find_track_id_index()
    score_column = header.find_index("score")
    header.require_no_unknown_alias("score", ".*")
    header.require_no_unknown_alias("class", "class|cls|label|categor")
    columns = [frame_column, id_column, *box_columns, score_column, None if table.header else CLASS]
    rows, line_numbers, class_cells = _parse_rows(table, columns, header.find_indices("class"))

    normalised = are_boxes_normalised(rows[:, BOX])
    if normalised and box_roles == ("x", "y", "w", "h"):
        raise EdgekitError(
            f"The boxes in {table.path} look normalised, and x, y could be either a corner or the centre.",
            "Give pixels, or a header such as frame,cx,cy,w,h,score or frame,x1,y1,x2,y2,score.",
        )
    convert_to_xywh(rows[:, BOX], box_roles)
    frame_origin = (
        _get_frame_origin(header, header.names[frame_column], rows[:, FRAME]) if table.header else 1
    )
    rows[:, FRAME] -= frame_origin
    _validate_rows(table, rows, line_numbers, frame_origin, normalised)
    if not normalised:
        rows[:, 2:4] -= 1
    classes, has_class_names = _assign_class_ids(header, rows, class_cells)
    # A total order, so that the line order cannot change a result. The search by frame needs column-major rows.
    order = np.lexsort([rows[:, column] for column in (1, 7, 6, 5, 4, 3, 2, 0)])
    return Annotations(table.path, rows.T.take(order, 1).T, classes, normalised, has_class_names)


def _parse_rows(
    table: Table, columns: list[int | None], class_columns: list[int]
) -> tuple[Array, Array, list[tuple[str, ...]]]:
    """Return the rows, their line numbers, and the distinct cells of `class_columns`, which `CLASS` then indexes."""
    values = array.array("d")  # An hour of detections is millions of rows.
    class_indices: dict[tuple[str, ...], int] = {}
    column_count = 0
    # A missing column reads the "-1" that is appended to each row.
    indices = [-1 if column is None else column for column in columns]
    for row in table.iterate_rows():
        column_count = column_count or len(table.header) or max(len(row.cells), len(_MOT_NAMES))
        if len(row.cells) != column_count:
            problem = f"expected {column_count} numbers, found {len(row.cells)}"
            raise table.create_error(row.line_number, problem, _MOT_REMEDY)
        row.cells.append("-1")
        if not row.cells[indices[2]] and not any(row.cells[index] for index in indices[BOX]):
            continue  # A frame without boxes.
        values.extend(table.parse_numbers(row, indices))
        if class_columns:
            values[-1] = class_indices.setdefault(
                tuple(row.cells[i] for i in class_columns), len(class_indices)
            )
        values.append(row.line_number)
    parsed = np.frombuffer(values).reshape(-1, 9)
    parsed[np.isnan(parsed[:, TRACK_ID]), TRACK_ID] = -1
    if np.isnan(parsed[:, _SCORE]).all():
        parsed[:, _SCORE] = -1
    return parsed[:, :8], parsed[:, 8], list(class_indices)


def _get_frame_origin(header: Header, name: str, frames: Array) -> int:
    """Return the first frame's number. A frame_index counts from 0 in Python programs, but from 1 in VisDrone."""
    key = normalise_column_name(name)
    if key.startswith("frame0") or (0 in frames and not key.startswith("frame1")):
        return 0
    if key in ("frameidx", "frameindex"):
        raise header.create_error(
            f"does not state whether {name!r} counts from 0 or from 1",
            "Rename that column frame0 if it counts from 0, or frame if it counts from 1.",
        )
    return 1


def _validate_rows(
    table: Table, rows: Array, line_numbers: Array, frame_origin: int, normalised: bool
) -> None:
    frames = rows[:, FRAME]
    invalid_masks = {
        "a value is not finite, or is missing": ~np.isfinite(rows).all(1),
        f"the frame is not a whole number from {frame_origin} up": (frames < 0) | (frames != frames.round()),
        "the box has a negative size": (rows[:, SIZE] < 0).any(1),
        "the id is not a whole number": rows[:, TRACK_ID] != rows[:, TRACK_ID].round(),
        "no box is more than one pixel high": np.full(len(rows), not normalised and (rows[:, 5] <= 1).all()),
    }
    for problem, mask in invalid_masks.items():
        if mask.any():
            raise table.create_error(int(line_numbers[mask.argmax()]), problem, _MOT_REMEDY)


def _assign_class_ids(
    header: Header, rows: Array, class_cells: list[tuple[str, ...]]
) -> tuple[Classes | None, bool]:
    """Write class ids to `rows`. Return the classes, and whether the file names them.

    The ids are the file's own; without those, COCO's if it has every name, or else alphabetical.
    """
    columns = [column for column in zip(*class_cells, strict=True) if any(column)]
    id_columns = [column for column in columns if all(map(_is_class_id, column))]
    labels = next((column for column in columns if column not in id_columns), ())
    if "" in labels:
        raise header.create_error("names a class column that is empty in some rows", "Give each row a class.")
    keys = [normalise_class_name(label) for label in labels]
    if id_columns:
        class_ids = [int(float(cell.replace(",", "."))) for cell in id_columns[0]]
    elif labels:
        known_names = COCO_CLASS_NAMES if set(keys) <= set(COCO_CLASS_NAMES) else sorted(set(keys))
        class_ids = [known_names.index(key) for key in keys]
    else:
        rows[:, CLASS] = -1 if class_cells else rows[:, CLASS]
        return None, False
    rows[:, CLASS] = np.array(class_ids)[rows[:, CLASS].astype(int)]
    if not labels or (not id_columns and set(keys) <= set(COCO_CLASS_NAMES)):
        return Classes(COCO_CLASS_NAMES), bool(labels)
    names = dict(sorted(zip(class_ids, labels, strict=True)))
    if not len(set(zip(class_ids, keys, strict=True))) == len(names) == len(set(keys)):
        raise header.create_error(
            "names class ids and class names that do not correspond", "Remove one column."
        )
    return Classes(tuple(names.get(index, str(index)) for index in range(max(names) + 1))), True


def _is_class_id(cell: str) -> bool:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return False
    return number.is_integer() and -1 <= number <= _MAX_CLASS_ID
