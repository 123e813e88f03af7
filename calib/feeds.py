"""Calibration and validation data for a user's own network, whose task is unknown."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.arrays import Array, BgrImage, Feeds
from edgekit.backends.graph_model import GraphModel, create_image_inputs, validate_graph_inputs
from edgekit.backends.input_checks import require_frame
from edgekit.bundle.probes import Probe
from edgekit.bundle.settings import GraphSettings
from edgekit.calib.agreement import compute_output_agreement
from edgekit.calib.calibration_set import (
    MIN_SAMPLE_COUNT,
    create_too_few_samples_error,
    interleave_sources,
    is_blank,
    parse_data_paths,
    remove_blank_samples,
    require_existing_path,
    require_source_count,
    sample_items,
)
from edgekit.calib.clips import find_video_sources
from edgekit.calib.detectors import (
    DetectorSample,
    FrameLabels,
    create_detector_scorer,
    read_labelled_frames,
    scale_labels_to_input,
)
from edgekit.detection.layout_inference import LayoutHints
from edgekit.errors import EdgekitError
from edgekit.media.frames import find_images, list_files, open_source, read_image
from edgekit.progress import Progress, iterate_with_progress

_MAX_SAMPLE_COUNT = 96
_MAX_DECODED_FRAMES = 3000
_ARRAY_SUFFIXES = frozenset({".npy", ".npz"})


@dataclass(frozen=True)
class _Sample:
    feeds: Feeds
    labels: FrameLabels | None = None


class FeedsSet:
    """A CalibrationSet of `data` for `model`. `metadata` and `detector_format` determine a detector's layout."""

    graph = "main"

    def __init__(
        self,
        data: Any,
        model: GraphModel,
        metadata: Mapping[str, str],
        random: np.random.Generator,
        progress: Progress,
        detector_format: str | None = None,
    ) -> None:
        self._progress = progress
        samples = _collect_samples(data, model.settings, random)
        samples = remove_blank_samples(samples, lambda sample: all(map(is_blank, sample.feeds.values())))
        if len(samples) < 2 * MIN_SAMPLE_COUNT:
            raise create_too_few_samples_error(f"{len(samples)} inputs", f"{2 * MIN_SAMPLE_COUNT} inputs")
        calls = [
            Probe(sample.feeds, model.run(sample.feeds))
            for sample in iterate_with_progress(samples, "Running FP32", len(samples), progress)
        ]
        split_index = len(calls) // 2
        self.calls = calls[:split_index]
        self._held_out = calls[split_index:]
        float_outputs = [call.outputs for call in self._held_out]
        self._scorer = create_detector_scorer(model, LayoutHints(metadata, detector_format), float_outputs)
        labels = [sample.labels for sample in samples[split_index:] if sample.labels]
        if self._scorer is None:
            self.metric = "output_agreement"
            baseline = "the float model's outputs"
        elif len(labels) == len(self._held_out) and self._scorer.set_labels(labels):
            self.metric = "map"
            baseline = "the labels"
        else:
            self.metric = "detection_agreement"
            baseline = "the float model's detections"
        self.summary = f"{len(self._held_out)} held-out inputs, against {baseline}"

    def require_enough_trials(self, max_drop: float) -> None:
        """Each input gives many output values, so the minimum sample count is sufficient."""

    def score_trials(self, model: Any, stage: str) -> Array:
        calls = self._held_out
        all_outputs = [
            model.run(call.inputs) for call in iterate_with_progress(calls, stage, len(calls), self._progress)
        ]
        if self._scorer:
            return np.array([self._scorer.compute_score(all_outputs)])
        scores = [
            compute_output_agreement(
                [outputs[name] for outputs in all_outputs], [call.outputs[name] for call in calls]
            )
            for name in all_outputs[0]
        ]
        return np.array([np.min(scores)])


def _collect_samples(data: Any, settings: GraphSettings, random: np.random.Generator) -> list[_Sample]:
    """Return up to _MAX_SAMPLE_COUNT samples in random order, with equal numbers from each path of `data`."""
    paths = parse_data_paths(data)
    sources = [_read_items(path, settings, random) for path in paths] if paths else [data]
    require_source_count(len(sources), _MAX_SAMPLE_COUNT)
    groups: list[list[_Sample]] = []
    for items in sources:
        groups.append(
            sample_items((_create_sample(item, settings) for item in items), _MAX_SAMPLE_COUNT, random)
        )
        # Release what can no longer be selected, so that memory does not grow with the number of paths.
        selected_ids = set(map(id, interleave_sources(groups, _MAX_SAMPLE_COUNT)))
        groups = [[sample for sample in group if id(sample) in selected_ids] for group in groups]
    # Each half of the result, calibration and validation, has to contain every source.
    return groups[0] if len(groups) == 1 else _alternate_halves([s for group in groups for s in group])


def _alternate_halves(samples: Sequence[_Sample]) -> list[_Sample]:
    return [*samples[1::2], *samples[::2]]


def _create_sample(item: Any, settings: GraphSettings) -> _Sample:
    if isinstance(item, DetectorSample):
        return _Sample(_convert_to_feeds(item.frame, settings), scale_labels_to_input(item, settings))
    return _Sample(_convert_to_feeds(item, settings))


def _convert_to_feeds(item: Any, settings: GraphSettings) -> Feeds:
    """Return a frame, an array or a dict of arrays as validated feeds. Copy it: a data loader may reuse buffers."""
    if not isinstance(item, Mapping):
        if settings.image and len(settings.inputs) == 1 and np.ndim(item) == 3:
            require_frame(item)
            return create_image_inputs(item, settings)
        item = {next(iter(settings.inputs)): item}
    feeds = {name: np.asarray(array).copy() for name, array in item.items()}
    for name, spec in settings.inputs.items():
        if name in feeds and feeds[name].ndim == len(spec.shape) - 1:
            feeds[name] = feeds[name][None]
        if name in feeds and feeds[name].dtype == np.float64 and spec.dtype == "float32":
            feeds[name] = feeds[name].astype(np.float32)
    validate_graph_inputs(feeds, settings)
    for name, array in feeds.items():
        if not np.isfinite(array).all():
            raise EdgekitError(
                f"A sample's `{name}` contains NaN or infinity.", "Remove or correct that sample."
            )
    return feeds


def _read_items(root: Path, settings: GraphSettings, random: np.random.Generator) -> Iterator[Any]:
    """Yield the feeds, labelled frames or frames at `root`."""
    require_existing_path(root)
    if array_paths := _find_array_files(root):
        for path in sample_items(array_paths, _MAX_SAMPLE_COUNT, random):
            yield from _read_array_file(path, settings)
        return
    takes_frames = settings.image is not None and len(settings.inputs) == 1
    labelled_frames = read_labelled_frames(root, _MAX_SAMPLE_COUNT, random)
    if takes_frames and (first := next(labelled_frames, None)):
        yield first
        yield from labelled_frames
        return
    source_paths = find_video_sources(root)
    if not takes_frames:
        raise EdgekitError(
            "This bundle's only input is not a frame, so it cannot be calibrated on videos or images.",
            "Give .npy or .npz inputs, or export it with [pixels] in --settings.",
        )
    yield from _read_frames(source_paths, random)


def _find_array_files(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root] if root.suffix.lower() in _ARRAY_SUFFIXES else []
    paths = list_files(root, _ARRAY_SUFFIXES)
    if paths and find_images(root):
        raise EdgekitError(
            f"{root} mixes arrays and images, so it is unclear which to use.", "Keep one kind in it."
        )
    return paths


def _read_frames(source_paths: Sequence[Path], random: np.random.Generator) -> Iterator[BgrImage]:
    image_paths = (image for path in source_paths if path.is_dir() for image in find_images(path))
    yield from map(read_image, sample_items(image_paths, _MAX_SAMPLE_COUNT, random))
    videos = [open_source(path) for path in source_paths if path.is_file()]
    for video in videos:
        stop = _MAX_DECODED_FRAMES // len(videos) + 1
        step = max(min(video.length or 0, _MAX_DECODED_FRAMES) // _MAX_SAMPLE_COUNT, 1)
        yield from islice(video, 0, stop, step)


def _read_array_file(path: Path, settings: GraphSettings) -> Iterable[Feeds]:
    """Return the calls in `path`: one, unless all its arrays share a first axis that is too long for one call."""
    name = next(iter(settings.inputs))
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        arrays = {name: content} if isinstance(content, np.ndarray) else dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise EdgekitError(
            f"{path} cannot be read as plain arrays.", "Save it again with numpy.save or savez."
        ) from error
    if len(arrays) == len(settings.inputs) == 1:
        arrays = dict(zip(settings.inputs, arrays.values(), strict=True))
    lengths = {len(array) if array.ndim else 0 for array in arrays.values()}
    shape = settings.get_typical_shape(name)
    if len(lengths) > 1 or name not in arrays or not shape or arrays[name].ndim < len(shape):
        return [arrays]
    (length,) = lengths
    if arrays[name].ndim > len(shape):
        return ({key: array[index] for key, array in arrays.items()} for index in range(length))
    batch_size = shape[0]
    return (
        {key: array[start : start + batch_size] for key, array in arrays.items()}
        for start in range(0, max(length - batch_size, 0) + 1, batch_size)
    )
