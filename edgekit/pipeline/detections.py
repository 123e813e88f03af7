"""Where `MultiObjectProcessor` gets each frame's detections: a detector or a file."""

import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from edgekit.arrays import Array, BgrImage
from edgekit.datasets.annotations import Annotations
from edgekit.datasets.classes import COCO_CLASS_NAMES, Classes
from edgekit.detection.detector import Detector
from edgekit.errors import EdgekitError
from edgekit.media.streams import FileStream, Stream

log = logging.getLogger("edgekit")


class DetectionSource(Protocol):
    """`class_ids` lists the classes that it returns, or is None for all. `person_class` is None if none is people."""

    classes: Classes
    class_ids: tuple[int, ...] | None
    person_class: int | None

    def match_frames(self, stream: Stream) -> Sequence[int] | None:
        """Return the 0-based index to use for each frame of `stream`, or None to use the stream's own."""

    def detect(self, frame_index: int, image: BgrImage) -> tuple[Array, Array, Array]:
        """Return [N, 4] boxes as x, y, w, h in pixels, [N] scores and [N] class ids."""

    def explain_no_detections(self, min_score: float) -> str:
        """Return the likely causes of a run without any detection that scores at least `min_score`."""


class DetectorSource:
    """Runs `detector` on each frame."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self.classes = detector.classes
        self.class_ids = detector.class_ids
        self.person_class = detector.person_class

    def match_frames(self, stream: Stream) -> None:
        return None

    def detect(self, frame_index: int, image: BgrImage) -> tuple[Array, Array, Array]:
        return self._detector.detect_classes(image)

    def explain_no_detections(self, min_score: float) -> str:
        return (
            f"If objects were in view: the detector looked for {describe_classes(self)} (--class, --person-class) "
            f"with a score of at least {min_score:g} (--min-score), "
            f"and its input was {self._detector.pixel_convention}. "
            "If it was trained on other pixels, state them under [pixels] and use the bundle from: "
            "edgekit export F.onnx --settings F.toml -o BUNDLE"
        )


class DetectionFileSource:
    """The detections in `file`, limited to `classes` (names or ids) if any are given.

    Without `classes`, the eighth column is a class only if a header names it, and a file with one numeric class
    counts as people, since MOTChallenge numbers them 1. `person_class` overrides the class id of people.
    """

    def __init__(
        self, file: Annotations, classes: Sequence[str | int] = (), person_class: int | None = None
    ) -> None:
        self.file = file
        self.classes = file.classes or Classes(COCO_CLASS_NAMES)
        self.person_class = self.classes.person_id if person_class is None else person_class
        self.class_ids = self.classes.resolve_ids(classes) if classes else None
        file_class_ids = np.unique(file.rows[:, 7])
        has_valid_ids = bool((file_class_ids >= 0).all() and (file_class_ids == file_class_ids.round()).all())
        has_class_header = file.classes is not None and (len(file_class_ids) > 1 or file.has_class_names)
        self._has_classes = has_valid_ids and (has_class_header or bool(classes))
        if not self._has_classes and self.class_ids and len(self.class_ids) > 1:
            raise EdgekitError(
                f"{file.path} gives no classes, so it cannot be split into several.",
                "Put class numbers in its eighth column, or give one --class, for all its boxes.",
            )
        if not self._has_classes:
            self.class_ids = self.class_ids or (self.person_class or 0,)

    def match_frames(self, stream: Stream) -> Sequence[int] | None:
        """If the file has more frames than `stream`, match them by the numbers in the image file names."""
        if not (isinstance(stream, FileStream) and stream.length and self.file.frame_count > stream.length):
            return None
        numbers = stream.source.frame_numbers
        frame_indices = [number - 1 for number in numbers] if numbers and numbers[0] else None
        method = "by the numbers in the file names" if frame_indices else "in order"
        log.warning(
            f"{self.file.path} goes up to frame {self.file.frame_count}, but {stream.name} has {stream.length}; "
            f"they are matched {method}."
        )
        return frame_indices

    def detect(self, frame_index: int, image: BgrImage) -> tuple[Array, Array, Array]:
        boxes, scores = self.file.get_detections(frame_index, image.shape)
        if not self._has_classes:
            return boxes, scores, np.full(len(boxes), self.class_ids)
        classes = self.file.get_rows(frame_index)[:, 7]
        keep_mask = slice(None) if self.class_ids is None else np.isin(classes, self.class_ids)
        return boxes[keep_mask], scores[keep_mask], classes[keep_mask]

    def explain_no_detections(self, min_score: float) -> str:
        rows = self.file.rows
        return (
            f"{self.file.path} has boxes in frames {rows[0, 0] + 1:g} to {self.file.frame_count}, with scores up to "
            f"{rows[:, 6].max():g}. A box counts if it lies in the image, scores at least {min_score:g} "
            f"(--min-score) and is of {describe_classes(self)} (--class)."
        )


def describe_classes(source: DetectionSource) -> str:
    """Return the classes that `source` returns, as text for a message."""
    if source.class_ids is None:
        return "any class"
    return "class " + ", ".join(map(source.classes.name, source.class_ids))
