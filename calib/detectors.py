"""Scoring a detector by its detections: by mAP if the data has labels, and otherwise against the float model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from edgekit.arrays import BgrImage, Feeds
from edgekit.backends.graph_model import GraphModel
from edgekit.bundle.settings import GraphSettings
from edgekit.calib.calibration_set import log, sample_items
from edgekit.crops import Size
from edgekit.datasets.discovery import UnknownLayoutError, find_dataset
from edgekit.datasets.labels import BOX, CLASS, IS_SCORED
from edgekit.detection.detector import create_blank_feeds, get_image_size, suppress_overlaps
from edgekit.detection.layout_inference import (
    AmbiguousLayoutError,
    LayoutHints,
    create_unsupported_error,
    infer_layout,
)
from edgekit.detection.layouts import OutputLayout
from edgekit.errors import EdgekitError
from edgekit.evaluation.detection import (
    ImageDetections,
    compute_detection_agreement,
    compute_mean_average_precision,
)

# The default threshold of `mot`.
_MIN_SCORE = 0.3
# Boxes are decoded down to this score, so that a box whose score crosses _MIN_SCORE still has a match.
_MIN_DECODED_SCORE = 0.1
_MIN_DETECTION_COUNT = 20


@dataclass(frozen=True)
class FrameLabels:
    """One frame's labelled boxes. Their classes index `class_names` or, if that is empty, the detector's classes."""

    detections: ImageDetections
    class_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class DetectorSample:
    frame: BgrImage
    labels: FrameLabels


class DetectorScorer:
    """Scores a detector's outputs on the held-out inputs, for which the float model gave `float_outputs`."""

    def __init__(self, layout: OutputLayout, input_size: Size, float_outputs: Sequence[Feeds]) -> None:
        self._layout = layout
        self._input_size = input_size
        self.reference = [self._decode_detections(outputs) for outputs in float_outputs]
        self._labels: list[ImageDetections] | None = None

    def set_labels(self, frame_labels: Sequence[FrameLabels]) -> bool:
        """Score by mAP against `frame_labels`, which has one entry for each held-out input, in input pixels.

        Classes are matched by name, and those that the detector lacks are dropped. Return whether any label remains.
        """
        matched = []
        for labels in frame_labels:
            boxes, scores, classes = labels.detections
            classes = self._layout.classes.match_labels(classes, labels.class_names)
            mask = classes >= 0
            matched.append(ImageDetections(boxes[mask], scores[mask], classes[mask]))
        if not any(labels.scores.any() for labels in matched):
            log.warning(
                "No label has the name of one of the detector's classes, so INT8 is scored against the float model."
            )
            return False
        self._labels = matched
        return True

    def compute_score(self, all_outputs: Sequence[Feeds]) -> float:
        detections = [self._decode_detections(outputs) for outputs in all_outputs]
        if self._labels is None:
            return compute_detection_agreement(detections, self.reference, _MIN_SCORE)
        # Without the threshold, scaling all scores down would leave the mAP unchanged.
        reported = [
            ImageDetections(*(column[image.scores >= _MIN_SCORE] for column in image)) for image in detections
        ]
        return compute_mean_average_precision(reported, self._labels)

    def _decode_detections(self, outputs: Feeds) -> ImageDetections:
        output = np.nan_to_num(next(iter(outputs.values()))[0])
        boxes, scores, classes = self._layout.decode_boxes(output, self._input_size, None, _MIN_DECODED_SCORE)
        indices = suppress_overlaps(boxes, scores, classes)
        return ImageDetections(boxes[indices], scores[indices], classes[indices])


def create_detector_scorer(
    model: GraphModel, hints: LayoutHints, float_outputs: Sequence[Feeds]
) -> DetectorScorer | None:
    """Return a scorer if the layout of `model` is certain and `float_outputs` hold enough detections, or None."""
    try:
        input_size = get_image_size(model.settings)
        if input_size is None:
            raise create_unsupported_error("does not take one image")
        blank_outputs = list(model.run(create_blank_feeds(model.settings)).values())
        layout = infer_layout(blank_outputs, input_size, hints, needs_pixel_convention=False)
        scorer = DetectorScorer(layout, input_size, float_outputs)
    except EdgekitError as error:
        if hints.detector_format:
            raise
        if isinstance(error, AmbiguousLayoutError):
            log.warning(
                "%s INT8 is scored by its raw outputs; --detector-format scores its detections.", error.cause
            )
        return None
    detection_count = sum(int((image.scores >= _MIN_SCORE).sum()) for image in scorer.reference)
    if detection_count < _MIN_DETECTION_COUNT:
        log.warning(
            "This detector finds only %d objects in the held-out data, so it is scored by its raw outputs. "
            "Data that contains its classes, and the correct [pixels], give a better check.",
            detection_count,
        )
        return None
    return scorer


def scale_labels_to_input(item: DetectorSample, settings: GraphSettings) -> FrameLabels:
    """Return the labels of `item` in the pixels of the network's input."""
    _, height, width, _ = settings.get_typical_shape(next(iter(settings.inputs)))
    scale = np.divide((width, height), item.frame.shape[1::-1])
    if settings.letterbox:
        scale[:] = scale.min()
    detections = item.labels.detections
    return FrameLabels(
        detections._replace(boxes=detections.boxes * np.tile(scale, 2)), item.labels.class_names
    )


def read_labelled_frames(root: Path, count: int, random: np.random.Generator) -> Iterator[DetectorSample]:
    """Yield up to `count` frames of the data sets in `root` that label every object, unlike single-target sets."""
    try:
        label_sets = [labels for labels in find_dataset(root).labels if labels.format != "boxes.json"]
    except UnknownLayoutError as error:
        # The network may not be a detector, and the labels may be those of its own task.
        log.warning("%s INT8 is scored against the float model.", error.cause)
        return
    frame_keys = [
        (set_index, frame_index)
        for set_index, labels in enumerate(label_sets)
        for frame_index in (labels.frame_indices if labels.media.video else range(len(labels.media.images)))
    ]
    selected_keys = sorted(sample_items(frame_keys, count, random))
    for set_index, keys in groupby(selected_keys, key=lambda key: key[0]):
        labels = label_sets[set_index]
        for frame_index, frame in labels.media.read_frames([frame_index for _, frame_index in keys]):
            rows = labels.get_rows(frame_index)
            detections = ImageDetections(rows[:, BOX], rows[:, IS_SCORED] != 0, rows[:, CLASS].astype(int))
            yield DetectorSample(frame, FrameLabels(detections, labels.class_names))
