"""The output layouts of the supported detectors, and how each is decoded. See docs/detections.md."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from edgekit.arrays import Array
from edgekit.crops import Size
from edgekit.datasets.classes import Classes
from edgekit.errors import EdgekitError

# Corner coordinates that are all below this value are fractions of the image size.
_MAX_NORMALISED_COORDINATE = 2.0


@dataclass(frozen=True)
class OutputLayout:
    """The columns of a detector's output, and the pixel convention of its input.

    Each row starts with a box in `box_encoding`. With `has_class_id`, one score and a class id follow. Otherwise
    one score for each class follows, after an objectness if `has_objectness`. With `is_oriented`, the last column
    is an angle in radians. With `is_transposed`, the output is [columns, rows]. The input is BGR from 0 to 255
    with `takes_raw_bgr`, and otherwise RGB from 0 to 1.
    """

    name: str
    box_encoding: Literal["centre", "corners", "grid", "normalised"] = "centre"
    has_objectness: bool = False
    has_class_id: bool = False
    is_oriented: bool = False
    takes_raw_bgr: bool = False
    is_transposed: bool = False
    classes: Classes = field(default_factory=Classes)
    # For the "grid" encoding, [rows, 3]: each row's cell x, cell y and stride.
    cells: Array | None = field(default=None, compare=False, repr=False)

    def decode_boxes(
        self, output: Array, input_size: Size, class_ids: Sequence[int] | None, min_score: float
    ) -> tuple[Array, Array, Array]:
        """Decode the rows of one image's `output` whose score for one of `class_ids` is at least `min_score`.

        Return [N, 4] upright boxes as x, y, w, h in input pixels, [N] scores and [N] class ids. `input_size` is
        the network's (width, height), and `class_ids=None` selects all classes.
        """
        rows = (output.T if self.is_transposed else output).astype(np.float32, copy=False)
        indices, scores, classes = self._select_rows(rows, class_ids, min_score)
        boxes = rows[indices, :4]
        if self.box_encoding == "corners":
            _require_pixel_coordinates(boxes)
            return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), scores, classes
        centres, sizes = boxes[:, :2], boxes[:, 2:]
        if self.box_encoding == "normalised":
            centres, sizes = centres * input_size, sizes * input_size
        if self.cells is not None:
            cells = self.cells[indices]
            centres = (centres + cells[:, :2]) * cells[:, 2:]
            sizes = np.exp(sizes) * cells[:, 2:]
        if self.is_oriented:
            angles = rows[indices, -1:]
            sizes = sizes * np.abs(np.cos(angles)) + sizes[:, ::-1] * np.abs(np.sin(angles))
        return np.hstack([centres - sizes / 2, sizes]), scores, classes

    def _select_rows(
        self, rows: Array, class_ids: Sequence[int] | None, min_score: float
    ) -> tuple[Array, Array, Array]:
        """Return the index, score and class id of each row that reaches `min_score`."""
        if self.has_class_id:
            classes = rows[:, 5].round().astype(int)
            class_mask = True if class_ids is None else np.isin(classes, class_ids)
            indices = np.flatnonzero((rows[:, 4] >= min_score) & class_mask)
            return indices, rows[indices, 4], classes[indices]
        classes = np.array(range(self.classes.count or 0) if class_ids is None else class_ids, int)
        if self.has_objectness:
            indices = np.flatnonzero(rows[:, 4] >= min_score)
            scores = rows[indices[:, None], 5 + classes] * rows[indices, 4:5]
        else:
            indices = np.arange(len(rows))
            scores = rows.T[4 + classes].T
        max_scores = scores.max(1)
        keep_mask = max_scores >= min_score
        return indices[keep_mask], max_scores[keep_mask], classes[scores[keep_mask].argmax(1)]


# The values of `detector_format`. Orientation, classes and cells are filled in for each model.
LAYOUTS = {
    layout.name: layout
    for layout in (
        OutputLayout("yolox", "grid", has_objectness=True, takes_raw_bgr=True),
        OutputLayout("yolox-decoded", has_objectness=True, takes_raw_bgr=True),
        OutputLayout("yolov5", has_objectness=True),
        OutputLayout("yolov6", has_objectness=True),
        OutputLayout("yolov7", has_objectness=True),
        OutputLayout("ultralytics"),
        OutputLayout("ultralytics-oriented", is_oriented=True),
        OutputLayout("rt-detr", "normalised"),
        OutputLayout("end-to-end", "corners", has_class_id=True),
        OutputLayout("end-to-end-oriented", has_class_id=True, is_oriented=True),
        OutputLayout("deepstream-yolo", "corners", has_class_id=True),
        OutputLayout("deepstream-yolox", "corners", has_class_id=True, takes_raw_bgr=True),
    )
}


def _require_pixel_coordinates(corners: Array) -> None:
    # An output that is all zeros for a blank image does not show its units when the detector is loaded.
    if 0 < np.abs(corners).max(initial=0) < _MAX_NORMALISED_COORDINATE:
        raise EdgekitError(
            "The detector's boxes are fractions of the image size, and its layout has pixel coordinates.",
            "If it is an RT-DETR model, pass --detector-format rt-detr.",
        )
