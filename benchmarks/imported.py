"""Latency of imported trackers against the same models in OpenCV and in a plain ONNX Runtime loop.

python -m benchmarks.imported DATA [--quantize] [NAME ...]
"""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
import onnx
import onnxruntime
import typer

import edgekit
from benchmarks.opencv_peers import OpenCvTracker
from benchmarks.timing import cycle_frames, describe_machine, measure_steps
from edgekit.arrays import Array, BgrImage, Box
from edgekit.backends.onnxrt import get_default_thread_count
from edgekit.bundle.manifest import Manifest
from edgekit.calib.pipeline import quantize as quantize_bundle
from edgekit.cli.console import print_table
from edgekit.evaluation.one_pass import require_sequences
from edgekit.export.onnx_trackers import export_tracker
from edgekit.graphs.pixels import preprocess_frames
from edgekit.sot.families.imported import ImportedSettings, ImportedTarget
from edgekit.sot.state import Result

# Each tracker's edgekit model name and ONNX file stems. The head is the last file.
TRACKERS = {
    "nanotrack_v2": ("nanotrack", ("nanotrack_backbone_sim", "nanotrack_head_sim")),
    "nanotrack_v3": ("nanotrack", ("nanotrackv3_backbone", "nanotrackv3_head")),
    "vittrack": ("vittrack", ("object_tracking_vittrack_2023sep",)),
    "fear_xs": ("onnx_tracker", ("fear_xs_template", "fear_xs_track")),
}


class PlainLoop:
    """Runs the published files in ONNX Runtime with default optimisations. It crops in OpenCV and decodes in NumPy."""

    def __init__(self, files: Sequence[Path], manifest: Manifest) -> None:
        assert isinstance(manifest.settings, ImportedSettings) and manifest.pixels
        self._settings = manifest.settings
        self._pixels = manifest.pixels
        self._head = _create_session(files[-1].read_bytes())
        self._backbone = _create_session(files[0].read_bytes()) if len(files) > 1 else None
        self._template_backbone = _create_session(_remove_static_shapes(files[0])) if len(files) > 1 else None
        self._head_inputs = sorted(self._head.get_inputs(), key=lambda head_input: head_input.shape[-1])

    def init(self, frame: BgrImage, box: Sequence[float]) -> Result:
        self._target = ImportedTarget(self._settings, frame, Box(*box))
        self._template = self._encode(
            self._template_backbone, self._target.get_init_inputs(frame)["exemplar"]
        )
        return Result(self._target.box, 1.0, False)

    def update(self, frame: BgrImage) -> Result:
        settings = self._settings
        feeds: dict[str, Any] = self._target.get_step_inputs(frame, False)
        template, search = self._head_inputs
        features = self._encode(None if search.shape[1] == 3 else self._backbone, feeds["search"])
        maps = self._head.run(None, {template.name: self._template, search.name: features})
        maps = [array[0].reshape(len(array[0]), -1) for array in maps]
        if settings.decoder == "sides":
            logits, sides = sorted(maps, key=len)
            scores = 1 / (1 + np.exp(logits[0] - logits[1] if len(logits) == 2 else -logits[0]))
            shifts, sizes = (sides[2:] - sides[:2]) / 2, sides[:2] + sides[2:]
        else:
            scores, sizes, shifts = maps[0][0], maps[1] * settings.search_size, maps[2] * settings.stride
        side = round(len(scores) ** 0.5)
        penalties = (
            _compute_penalties(sizes, feeds["shape"], settings.penalty)
            if settings.penalty
            else np.ones(len(scores))
        )
        window = np.outer(np.hanning(side), np.hanning(side)).ravel() if settings.window_influence else 0
        if settings.window == "blend":
            best = (
                penalties * scores * (1 - settings.window_influence) + window * settings.window_influence
            ).argmax()
        else:
            best = (scores * window).argmax()
        point = (np.array([best % side, best // side]) - side // 2) * settings.stride
        proposal = np.concatenate([point + shifts[:, best], sizes[:, best]])
        self._target.apply_outputs(
            {"proposal": proposal, "score": scores[best], "penalty": penalties[best]}, frame, True
        )
        return Result(self._target.box, float(scores[best]), False)

    def _encode(self, backbone: Any, crop: Any) -> Array:
        pixels = self._pixels
        if max(pixels.mean):
            image = preprocess_frames(crop.extract()[None], pixels)
        else:
            image = cv2.dnn.blobFromImage(crop.extract(), swapRB=pixels.order == "rgb")
        return image if backbone is None else backbone.run(None, {backbone.get_inputs()[0].name: image})[0]


def create_plain_loop(name: str, directory: Path) -> PlainLoop:
    model, stems = TRACKERS[name]
    files = [directory / f"{stem}.onnx" for stem in stems]
    with tempfile.TemporaryDirectory() as temporary_directory:
        return PlainLoop(files, export_tracker(model, files, Path(temporary_directory, "bundle")).manifest)


def _compute_penalties(sizes: Array, previous_size: Array, weight: float) -> Array:
    scale = np.sqrt((sizes + sizes.mean(0)).prod(0) / (previous_size + previous_size.mean()).prod())
    aspect = previous_size[0] / previous_size[1] * sizes[1] / sizes[0]
    return np.exp(-weight * (np.maximum(scale, 1 / scale) * np.maximum(aspect, 1 / aspect) - 1))


def _create_session(content: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_default_thread_count()
    # Otherwise the backbone's idle workers would spin while the head runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options)


def _remove_static_shapes(path: Path) -> bytes:
    model = onnx.load(path)
    del model.graph.value_info[:]
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.ClearField("shape")
    return model.SerializeToString()


def _create_update(tracker: Any, frames: list[BgrImage], box: Array) -> Callable[[], object]:
    tracker.init(frames[0], box.tolist())
    return cycle_frames(tracker.update, frames)


def main(
    data: Path, names: Annotated[list[str] | None, typer.Argument()] = None, quantize: bool = False
) -> None:
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    (sequence,) = require_sequences(data / "sot" / "David")
    frames = list(itertools.islice(sequence.frames, 60))
    rows = []
    for name in names or TRACKERS:
        model, stems = TRACKERS[name]
        files = [data / "peers" / f"{stem}.onnx" for stem in stems]
        settings = Path(__file__).parents[1] / "examples/fear_xs.toml" if name == "fear_xs" else None
        with tempfile.TemporaryDirectory() as temporary_directory:
            bundle = export_tracker(model, files, Path(temporary_directory, "fp32"), settings=settings)
            trackers: dict[str, Any] = {"edgekit": edgekit.load(bundle.path, "onnxruntime")}
            if quantize:
                int8 = quantize_bundle(
                    bundle.path, data / "train_clips", Path(temporary_directory, "int8")
                ).bundle
                trackers["edgekit, after quantize"] = edgekit.load(int8.path, "onnxruntime")
        trackers["plain ONNX Runtime loop"] = PlainLoop(files, bundle.manifest)
        if name == "nanotrack_v2":
            trackers["OpenCV"] = OpenCvTracker(cv2.TrackerNano, backbone=files[0], neckhead=files[1])
        if name == "vittrack":
            trackers["OpenCV"] = OpenCvTracker(cv2.TrackerVit, net=files[0])
        times = measure_steps(
            {key: _create_update(tracker, frames, sequence.boxes[0]) for key, tracker in trackers.items()}
        )
        rows += [(name, key, ms, ms / times["edgekit"]) for key, ms in times.items()]
    print(describe_machine())
    print_table(("Model", "Run by", "ms a frame", "Against edgekit"), rows)


if __name__ == "__main__":
    typer.run(main)
