"""Object detection with a YOLO or RT-DETR network."""

from collections.abc import Sequence

import cv2
import numpy as np

from edgekit.arrays import Array
from edgekit.backends.input_checks import as_frame
from edgekit.backends.model import Model
from edgekit.backends.protocol import Backend
from edgekit.bundle.settings import GraphSettings
from edgekit.crops import Crop, CropBatch, Planar, Size, create_letterbox_crop, create_whole_frame_crop
from edgekit.datasets.classes import Classes
from edgekit.detection.layout_inference import LayoutHints, create_unsupported_error, infer_layout
from edgekit.errors import EdgekitError
from edgekit.frame import FrameLike
from edgekit.units import validate_score_threshold

_NMS_IOU_THRESHOLD = 0.55


class Detector(Model):
    """Detects objects of the selected classes, by default only people. Any number of threads may share one."""

    __slots__ = (
        "_class_ids",
        "_input_name",
        "_input_size",
        "_layout",
        "_min_score",
        "_settings",
        "person_class",
    )

    def __init__(
        self,
        backend: Backend,
        settings: GraphSettings,
        hints: LayoutHints,
        classes: Sequence[str | int] = (),
        person_class: int | None = None,
        min_score: float = 0.3,
    ) -> None:
        """Take ownership of `backend`, which is closed if this raises. See `load_detector` for the rest."""
        super().__init__(backend)
        self._settings = settings
        self._input_name = next(iter(settings.inputs))
        try:
            self.min_score = min_score
            self._input_size = self._get_input_size()
            # This call also allocates the runner and, on a GPU, captures its CUDA graph.
            outputs = self._batcher.run("main", create_blank_feeds(settings))
            self._layout = infer_layout(list(outputs.values()), self._input_size, hints, not settings.image)
            self.person_class = _resolve_person_class(self._layout.classes, person_class)
            self._class_ids = self._layout.classes.resolve_ids(classes or [self.person_class or 0])
        except BaseException:
            self.close()
            raise

    @property
    def min_score(self) -> float:
        """The score, from 0 to 1, below which detections are dropped."""
        return self._min_score

    @min_score.setter
    def min_score(self, value: float) -> None:
        self._min_score = validate_score_threshold("min_score", value)

    @property
    def layout(self) -> str:
        """The name of the output layout, which is a value of `detector_format`."""
        return self._layout.name

    @property
    def classes(self) -> Classes:
        """All classes of the network. `classes.name(class_id)` returns the name of one."""
        return self._layout.classes

    @property
    def class_ids(self) -> tuple[int, ...] | None:
        """The ids of the classes that are reported, or None for all."""
        return self._class_ids

    @property
    def pixel_convention(self) -> str:
        """A description of the pixel convention of the network's input."""
        if self._settings.image:
            return "pixels as its bundle's [pixels] state"
        return "BGR pixels from 0 to 255" if self._layout.takes_raw_bgr else "RGB pixels from 0 to 1"

    def detect(self, frame: FrameLike) -> tuple[Array, Array]:
        """Return [N, 4] boxes as x, y, w, h in the pixels of `frame`, and their [N] scores."""
        return self.detect_classes(frame)[:2]

    def detect_classes(self, frame: FrameLike) -> tuple[Array, Array, Array]:
        """Return the boxes and scores of `detect` for `frame`, and their [N] class ids."""
        frame = as_frame(frame, self.backend)
        self._batcher.stage_timer.start()
        layout = self._layout
        scale = np.divide(self._input_size, frame.shape[1::-1])
        image: Crop
        if layout.box_encoding == "normalised":  # RT-DETR is trained on stretched images.
            image = create_whole_frame_crop(frame, self._input_size)
        else:
            image = create_letterbox_crop(frame, self._input_size)
            scale[:] = scale.min()
        if not self._settings.image:
            dtype = self._settings.inputs[self._input_name].dtype
            image = Planar(image, dtype, 1 if layout.takes_raw_bgr else 1 / 255, rgb=not layout.takes_raw_bgr)
        if self._has_dynamic_batch:
            outputs = self._batcher.run_rows("main", [{self._input_name: image}])
        else:
            outputs = self._batcher.run("main", {self._input_name: CropBatch([image], (1, *image.shape))})
        output = next(iter(outputs.values()))[0]
        boxes, scores, classes = layout.decode_boxes(
            output, self._input_size, self._class_ids, self.min_score
        )
        indices = suppress_overlaps(boxes, scores, classes)
        self._batcher.stage_timer.finish("decision")
        return boxes[indices] / np.tile(scale, 2), scores[indices], classes[indices]

    @property
    def _has_dynamic_batch(self) -> bool:
        """With a dynamic batch axis, a GPU runs the frames of several threads in one call."""
        return isinstance(self._settings.inputs[self._input_name].shape[0], str)

    def _get_input_size(self) -> Size:
        input_size = get_image_size(self._settings)
        shape = self._settings.get_typical_shape(self._input_name)
        if input_size is None or not (shape[0] == 1 or self._has_dynamic_batch):
            raise create_unsupported_error(f"takes {', '.join(self._settings.inputs)} of shape {list(shape)}")
        return input_size


def get_image_size(settings: GraphSettings) -> Size | None:
    """Return the (width, height) of the graph's input, or None unless its only input is a 3-channel image."""
    shape = settings.get_typical_shape(next(iter(settings.inputs)))
    if len(settings.inputs) != 1 or len(shape) != 4:
        return None
    height, width, channel_count = shape[1:] if settings.image else (*shape[2:], shape[1])
    return (width, height) if channel_count == 3 else None


def create_blank_feeds(settings: GraphSettings) -> dict[str, Array]:
    """Return all-zero inputs of the typical shapes, from whose outputs the layout is inferred."""
    return {
        name: np.zeros(settings.get_typical_shape(name), spec.dtype) for name, spec in settings.inputs.items()
    }


def suppress_overlaps(boxes: Array, scores: Array, classes: Array) -> Array:
    """Apply non-maximum suppression within each class, and return the remaining indices by descending score."""
    keep_mask = np.zeros(len(scores), bool)
    # NMSBoxesBatched does this in one call, but OpenCV before 4.7 does not have it.
    for class_id in set(classes.tolist()):
        indices = np.flatnonzero(classes == class_id)
        selected = cv2.dnn.NMSBoxes(
            boxes[indices].tolist(), scores[indices].tolist(), 0.0, _NMS_IOU_THRESHOLD
        )
        keep_mask[indices[np.array(selected, int)]] = True
    indices = np.flatnonzero(keep_mask)
    return indices[np.argsort(-scores[indices], kind="stable")]


def _resolve_person_class(classes: Classes, person_class: int | None) -> int | None:
    if person_class is None:
        return classes.person_id
    if not 0 <= person_class < (classes.count or np.inf):
        upper_bound = f" to {classes.count - 1}" if classes.count else " and up"
        raise EdgekitError(f"The detector has no class {person_class}.", f"It has classes 0{upper_bound}.")
    return person_class
