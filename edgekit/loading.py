"""Loading a model from a path."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekit.backends.graph_model import GraphModel
from edgekit.backends.protocol import Backend
from edgekit.bundle.settings import GraphSettings, Settings, Task
from edgekit.bundle.store import Bundle, open_bundle
from edgekit.detection.detector import Detector
from edgekit.detection.layout_inference import read_layout_hints
from edgekit.reid.embedder import Embedder
from edgekit.sot.tracker import Tracker
from edgekit.validation.selection import open_backend

_MODEL_CLASSES: dict[Task, Callable[[Backend, Any], Any]] = {
    "tracking": Tracker,
    "reid": Embedder,
    "graph": GraphModel,
}

if TYPE_CHECKING:

    class AnyModel(Tracker, Embedder, GraphModel):  # type: ignore[misc]
        """The class depends on the bundle, so type checkers are given the methods of all three."""


def load(path: str | os.PathLike[str], backend: str = "auto", threads: int | None = None) -> "AnyModel":
    """Open a bundle as a Tracker, an Embedder or a GraphModel. Use it in a `with` block, or call `close`.

    `path` may be "edgetrack", the tracker that is included. `backend` is "auto", "onnxruntime" or "tensorrt";
    `threads` limits the CPU threads of ONNX Runtime.
    """
    bundle = open_bundle(path)
    if bundle.manifest.weights.random:
        warnings.warn(f"{path} has random weights: its results mean nothing.", stacklevel=2)
    return load_model(bundle, backend, threads)


def load_detector(
    path: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    threads: int | None = None,
    *,
    classes: Sequence[str | int] = (),
    person_class: int | None = None,
    min_score: float = 0.3,
    detector_format: str | None = None,
) -> Detector:
    """Open a YOLO or RT-DETR detector from `path`: an ONNX file, or a bundle exported from one.

    `path=None` selects YOLOX-nano, which is downloaded once. `backend` and `threads` are as in `load`. `classes`
    are the names or ids to report, or "all"; the default is the person class, whose id `person_class` overrides.
    Detections that score below `min_score` are dropped. `detector_format` names the output layout and pixel
    convention, for a file that does not determine them: see docs/detections.md.
    """
    from edgekit.detection.default_detector import get_default_detector_path
    from edgekit.detection.onnx_file import create_bundle_from_onnx

    path = get_default_detector_path() if path is None else Path(path)
    bundle = (
        open_bundle(path).require_task("graph", "a detector")
        if path.is_dir()
        else create_bundle_from_onnx(path)
    )
    settings = bundle.manifest.settings
    assert isinstance(settings, GraphSettings)
    hints = read_layout_hints(bundle, detector_format)
    classes = [classes] if isinstance(classes, str | int) else classes
    return Detector(open_backend(bundle, backend, threads), settings, hints, classes, person_class, min_score)


def load_model(bundle: Bundle, backend: str = "auto", threads: int | None = None) -> Any:
    """Open `backend` on `bundle`, and return the model for the bundle's task, warmed up."""
    model = create_model(open_backend(bundle, backend, threads), bundle.manifest.settings)
    model.warm_up()
    return model


def create_model(backend: Backend, settings: Settings) -> Any:
    """Return the model for `settings.task`, running on `backend`."""
    return _MODEL_CLASSES[settings.task](backend, settings)
