"""Determining a detector's output layout: from `detector_format`, from metadata, or from its output values.

A shape alone never selects a layout, because several exporters write the same shape with different columns.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from edgekit.arrays import Array
from edgekit.bundle.store import Bundle
from edgekit.crops import Size
from edgekit.datasets.classes import COCO_CLASS_NAMES, Classes
from edgekit.detection.layouts import LAYOUTS, OutputLayout
from edgekit.errors import EdgekitError

# The strides of the standard three levels, then with P6, with P2, and with both.
_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64))
_YOLOV5_ANCHOR_COUNT = 3
# An output with more rows is a dense grid, not a top-k list.
_MAX_LIST_LENGTH = 1000
# Cell offsets, log sizes and normalised coordinates are typically below this value, and pixel coordinates above it.
_MIN_PIXEL_MAGNITUDE = 6
# Class scores that are conditional on an objectness stay high on a blank image: YOLOX-nano's median is 0.15.
_MIN_CONDITIONAL_SCORE = 0.02
# An approximated sigmoid can exceed [0, 1] by a rounding error.
_SCORE_TOLERANCE = 1e-3
_FORMAT_REMEDY = (
    f"State the layout with --detector-format (detector_format in Python), one of: {', '.join(LAYOUTS)}. "
    "For any other detector, pass its boxes with --detections."
)


class AmbiguousLayoutError(EdgekitError):
    """The output has the shape of a dense detector, and nothing determines what its columns mean."""


@dataclass(frozen=True)
class LayoutHints:
    """What is known about a detector before it runs.

    `metadata` is the ONNX file's, and `detector_format` is a key of LAYOUTS that the user stated. With
    `has_focus_stem`, the input is read only by Slice nodes, as in YOLOX and unlike in YOLOv6 or YOLOv8.
    """

    metadata: Mapping[str, str] = field(default_factory=dict)
    detector_format: str | None = None
    has_focus_stem: bool = False


def read_layout_hints(bundle: Bundle, detector_format: str | None = None) -> LayoutHints:
    """Read the hints from the `main` graph of `bundle`, and validate `detector_format`."""
    import onnx  # Imported here because trackers, which share `edgekit.loading`, start without it.

    if detector_format is not None:
        detector_format = detector_format.lower()
        if detector_format not in LAYOUTS:
            raise EdgekitError(f"There is no detector format {detector_format!r}.", _FORMAT_REMEDY)
    model = onnx.load_from_string(bundle.read(bundle.manifest.graphs["main"].variants[0].file))
    input_name = model.graph.input[0].name
    consumer_types = {node.op_type for node in model.graph.node if input_name in node.input}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return LayoutHints(metadata, detector_format, has_focus_stem=consumer_types == {"Slice"})


def infer_layout(
    outputs: Sequence[Array], input_size: Size, hints: LayoutHints, needs_pixel_convention: bool = True
) -> OutputLayout:
    """Return the layout of `outputs`, which are the network's outputs for an all-zero image.

    `input_size` is the image's (width, height). Pass `needs_pixel_convention=False` if the caller does not use
    `takes_raw_bgr`. Raise EdgekitError unless exactly one layout fits.
    """
    shape = list(outputs[0].shape)
    task = hints.metadata.get("task")
    if task not in (None, "detect", "segment", "pose", "obb"):
        raise create_unsupported_error(f"states that its task is {task}")
    if len(shape) != 3 or min(shape[1:]) < 1 or max(shape[1:]) < 5:
        raise create_unsupported_error(f"has an output of shape {shape}")
    output = _inspect_output(outputs, input_size, hints.metadata)
    name = hints.detector_format or _get_name_from_metadata(output, hints.metadata)
    name = name or _infer_name_from_values(output, hints.has_focus_stem or not needs_pixel_convention)
    layout = LAYOUTS[name]
    if layout.has_class_id or name == "rt-detr":
        return _complete_list_layout(layout, output)
    return _complete_dense_layout(layout, output)


def create_unsupported_error(detail: str) -> EdgekitError:
    return EdgekitError(
        f"This is not a detector that edgekit supports: it {detail}.",
        "Use a YOLO or RT-DETR export with batch 1, or pass your boxes with --detections.",
    )


@dataclass(frozen=True)
class _Output:
    """One image's first output, with the facts about it that do not depend on the layout."""

    array: Array
    input_size: Size
    task: str | None
    class_names: tuple[str, ...]
    mask_coefficient_count: int
    # Whether the second axis of `array` is the one that indexes cells.
    is_transposed: bool

    @property
    def rows(self) -> Array:
        """[cells, columns], if the output is a dense grid."""
        return self.array.T if self.is_transposed else self.array

    @property
    def scores(self) -> Array:
        """The columns of `rows` between the box and the mask coefficients."""
        return self.rows[:, 4 : self.rows.shape[1] - self.mask_coefficient_count]

    @property
    def anchor_count(self) -> int | None:
        return _get_anchor_count(len(self.rows), self.input_size)

    @property
    def shape_text(self) -> str:
        return str([1, *self.array.shape])


def _inspect_output(outputs: Sequence[Array], input_size: Size, metadata: Mapping[str, str]) -> _Output:
    array = outputs[0][0].astype(np.float32)
    task = metadata.get("task")
    # A segmentation model's second output holds its prototype masks.
    has_masks = task in (None, "segment") and len(outputs) == 2 and outputs[1].ndim == 4
    mask_coefficient_count = outputs[1].shape[1] if has_masks else 0
    first_is_grid, second_is_grid = (_get_anchor_count(size, input_size) is not None for size in array.shape)
    is_transposed = array.shape[0] <= array.shape[1] if first_is_grid == second_is_grid else second_is_grid
    return _Output(
        array, input_size, task, _parse_class_names(metadata), mask_coefficient_count, is_transposed
    )


def _get_name_from_metadata(output: _Output, metadata: Mapping[str, str]) -> str | None:
    """Return the layout that Ultralytics' metadata states, or None."""
    # The description ends with the path of the training data, which may contain any word.
    architecture = metadata.get("head") or metadata.get("description", "").partition(" trained on")[0]
    if re.search(r"(?i)rt-?detr", architecture):
        return "rt-detr"
    suffix = "-oriented" if output.task == "obb" else ""
    if metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", ""):
        return f"end-to-end{suffix}"
    if output.task and output.class_names and output.is_transposed and len(output.array) < len(output.rows):
        return f"ultralytics{suffix}"
    return None


def _infer_name_from_values(output: _Output, allows_yolox_pixels: bool) -> str:
    if output.anchor_count is None:
        return _infer_list_name(output)
    if name := _infer_dense_name(output, allows_yolox_pixels):
        return name
    raise AmbiguousLayoutError(
        f"The detector's output has shape {output.shape_text}, which several exporters write with different columns "
        "and pixel conventions. Neither its metadata nor its values determine which it is.",
        _FORMAT_REMEDY,
    )


def _infer_list_name(output: _Output) -> str:
    row_count, column_count = output.array.shape
    if row_count > _MAX_LIST_LENGTH or not _has_class_ids(output.array):
        raise EdgekitError(
            f"The detector's output has shape {output.shape_text}, and its layout cannot be inferred.",
            _FORMAT_REMEDY,
        )
    if output.task == "obb":
        return "end-to-end-oriented"
    if column_count == 7:
        raise EdgekitError(
            "The detector's output has rows of 7 numbers, and its metadata does not explain them.",
            _FORMAT_REMEDY,
        )
    return "end-to-end"


def _infer_dense_name(output: _Output, allows_yolox_pixels: bool) -> str | None:
    """Return the only layout that fits an output with one row for each cell or anchor, or None."""
    rows, scores = output.rows, output.scores
    if scores.size == 0:
        return None
    encoding = _classify_boxes(rows[:, :4])
    if encoding == "corners":
        return None  # DeepStream-Yolo, whose pixel convention is that of the model that it wraps.
    if output.anchor_count == _YOLOV5_ANCHOR_COUNT:
        # A YOLOv5 model with one class can saturate its class score at 1, which is no class id.
        has_class_ids = rows.shape[1] == 6 and _has_class_ids(rows) and (rows[:, 5] != 1).any()
        return None if has_class_ids or output.is_transposed else "yolov5"
    if encoding in ("small", None) and not output.is_transposed:
        return "yolox" if _are_scores(scores).all() and not _are_normalised_centres(output) else None
    if (scores[:, 0] == 1).all():
        return "yolov6"  # It has no objectness, and fills that column with ones.
    if _has_objectness(output):
        return "yolox-decoded" if allows_yolox_pixels and not output.is_transposed else None
    if output.task == "obb":
        return "ultralytics-oriented"
    if output.task is None and _count_leading_scores(scores) == scores.shape[1] - 1:
        return None  # The last column may be an angle.
    return "ultralytics" if output.is_transposed or len(output.class_names) == scores.shape[1] else None


def _complete_list_layout(layout: OutputLayout, output: _Output) -> OutputLayout:
    """Add the classes to a layout that has no cell axis. Key points or mask coefficients may follow the class id."""
    rows = output.array
    if layout.name == "rt-detr":
        layout = replace(layout, has_class_id=rows.shape[1] == 6 and _has_class_ids(rows))
    _require_box_encoding(layout, rows, output)
    if not layout.has_class_id:
        return replace(layout, classes=_create_classes(output.class_names, rows.shape[1] - 4))
    if not _has_class_ids(rows):
        raise _create_mismatch_error(layout, output, "columns 4 and 5 are not a score and a class id")
    if layout.is_oriented and rows.shape[1] != 7:
        raise _create_mismatch_error(layout, output, "an oriented row has 7 columns")
    return replace(layout, classes=_create_classes(output.class_names, None))


def _complete_dense_layout(layout: OutputLayout, output: _Output) -> OutputLayout:
    """Add the orientation, the classes and the cells to a layout with one score for each class."""
    # Ultralytics' own output needs no check, and at a small input size its boxes can resemble corners.
    if not (output.task and output.is_transposed and layout.name.startswith("ultralytics")):
        _require_box_encoding(layout, output.rows, output)
    scores = output.scores[:, :-1] if layout.is_oriented else output.scores
    score_count = _count_leading_scores(scores)
    if score_count == 0 or (layout.has_objectness and score_count < scores.shape[1]):
        raise _create_mismatch_error(layout, output, "its scores are not between 0 and 1")
    class_count = score_count - layout.has_objectness
    if output.task in ("pose", "segment") and 0 < len(output.class_names) <= class_count:
        class_count = len(output.class_names)
    cells = _find_cells(len(output.rows), output.input_size) if layout.box_encoding == "grid" else None
    if layout.box_encoding == "grid" and cells is None:
        raise _create_mismatch_error(layout, output, "it does not have one row for each grid cell")
    classes = _create_classes(output.class_names, class_count)
    return replace(layout, is_transposed=output.is_transposed, classes=classes, cells=cells)


def _require_box_encoding(layout: OutputLayout, rows: Array, output: _Output) -> None:
    if rows.shape[1] < 5:
        raise _create_mismatch_error(layout, output, "it has no score column")
    actual = _classify_boxes(rows[:, :4])
    expected = "small" if layout.box_encoding in ("grid", "normalised") else layout.box_encoding
    # A short list of large boxes can satisfy w > x and h > y by chance.
    if actual in (None, expected) or (actual == "corners" and layout.name == "end-to-end-oriented"):
        return
    descriptions = {
        "small": "fractions of the image size or cell offsets",
        "corners": "corners in pixels",
        "centre": "centres and sizes in pixels",
    }
    raise _create_mismatch_error(layout, output, f"its boxes are {descriptions[str(actual)]}")


def _create_mismatch_error(layout: OutputLayout, output: _Output, reason: str) -> EdgekitError:
    return EdgekitError(
        f"The detector's output of shape {output.shape_text} does not have the {layout.name} layout: {reason}.",
        _FORMAT_REMEDY,
    )


def _classify_boxes(boxes: Array) -> Literal["small", "corners", "centre"] | None:
    """Return the encoding that the [N, 4] `boxes` show, or None if they are inconclusive."""
    boxes = boxes[boxes.any(1)]  # Unused rows are padded with zeros.
    if len(boxes) == 0:
        return None
    if np.median(np.abs(boxes).max(1)) < _MIN_PIXEL_MAGNITUDE:
        return "small"
    ordered_fraction = (boxes[:, 2:] > boxes[:, :2]).all(1).mean()
    return "corners" if ordered_fraction > 0.9 else "centre"


def _are_normalised_centres(output: _Output) -> bool:
    """Return whether the first two columns follow the cell positions as fractions of the input size."""
    cells = _find_cells(len(output.rows), output.input_size)
    assert cells is not None
    positions = (cells[:, :2] + 0.5) * cells[:, 2:] / output.input_size
    return bool(np.median(np.abs(output.rows[:, :2] - positions)) < 0.1)


def _has_objectness(output: _Output) -> bool:
    scores = output.scores
    if scores.shape[1] < 2 or not _are_scores(scores).all():
        return False
    if output.class_names:
        return output.task is None and len(output.class_names) == scores.shape[1] - 1
    # Without an objectness, such class scores would be detections all over a blank image.
    median_class_score = np.median(scores[:, 1:].max(1))
    return bool(median_class_score > max(_MIN_CONDITIONAL_SCORE, 10 * np.median(scores[:, 0])))


def _are_scores(columns: Array) -> Array:
    return np.asarray((np.abs(columns - 0.5) <= 0.5 + _SCORE_TOLERANCE).all(0))


def _count_leading_scores(columns: Array) -> int:
    return int(np.logical_and.accumulate(_are_scores(columns)).sum())


def _has_class_ids(rows: Array) -> bool:
    """Return whether column 4 of `rows` is a score and column 5 an integer."""
    if rows.shape[1] < 6:
        return False
    return bool((rows[:, 4] <= 1 + _SCORE_TOLERANCE).all() and (rows[:, 5] == rows[:, 5].round()).all())


def _count_cells(input_size: Size, strides: Sequence[int]) -> int:
    width, height = input_size
    return sum((width // stride) * (height // stride) for stride in strides)


def _get_anchor_count(row_count: int, input_size: Size) -> int | None:
    """Return the number of rows for each grid cell, or None if `row_count` fits no feature pyramid."""
    cell_counts = [_count_cells(input_size, strides) for strides in _STRIDE_SETS]
    return next((count for count in (1, _YOLOV5_ANCHOR_COUNT) if row_count / count in cell_counts), None)


def _find_cells(row_count: int, input_size: Size) -> Array | None:
    """Return the x, y and stride of each cell of the feature pyramid that has `row_count` cells, or None."""
    width, height = input_size
    for strides in _STRIDE_SETS:
        if _count_cells(input_size, strides) == row_count:
            cells = [(x, y, s) for s in strides for y in range(height // s) for x in range(width // s)]
            return np.array(cells, np.float32)
    return None


def _create_classes(names: tuple[str, ...], count: int | None) -> Classes:
    """Unnamed classes get COCO's names if `count` is 80 or unknown."""
    if count is not None and (count < 1 or (names and len(names) != count)):
        raise EdgekitError(
            f"The detector has scores for {max(count, 0)} classes, and its metadata names {len(names)}.",
            _FORMAT_REMEDY,
        )
    if names:
        return Classes(names, len(names))
    return Classes(COCO_CLASS_NAMES if count in (None, len(COCO_CLASS_NAMES)) else (), count)


def _parse_class_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Parse `names`, a Python or JSON literal: a list, or a dict by class id."""
    try:
        names = ast.literal_eval(metadata.get("names", "[]"))
        if isinstance(names, dict):
            names_by_id = {int(class_id): name for class_id, name in names.items()}
            names = [names_by_id[class_id] for class_id in range(len(names))]
        return tuple(map(str, names))
    except (KeyError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise create_unsupported_error("has class names in its metadata that cannot be read") from error
