"""Calibration and validation data for a re-identification model: crops of people."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.arrays import Array, BgrImage
from edgekit.backends.input_checks import compute_pixel_bounds, require_frame
from edgekit.bundle.probes import Probe
from edgekit.bundle.settings import ReidSettings
from edgekit.calib.calibration_set import (
    MIN_SAMPLE_COUNT,
    create_too_few_samples_error,
    interleave_sources,
    is_blank,
    parse_data_paths,
    remove_blank_samples,
    require_existing_path,
    sample_items,
)
from edgekit.datasets.annotations import read_annotations
from edgekit.datasets.media import list_subdirectories
from edgekit.errors import EdgekitError
from edgekit.evaluation.market import ReidLabels, parse_label, rank_matches, rank_queries
from edgekit.evaluation.mot import find_mot_sequences
from edgekit.media.frames import IMAGE_SUFFIXES, list_files, read_image
from edgekit.progress import Progress, iterate_with_progress
from edgekit.reid.embedder import Embedder, extract_crops, resize_crop_into

_MAX_CALIBRATION_CROPS = 192
_MAX_VALIDATION_CROPS = 640
_MAX_CROP_COUNT = _MAX_CALIBRATION_CROPS + _MAX_VALIDATION_CROPS
_CHUNK_SIZE = 32
_MIN_QUERY_COUNT = 50
# Without labels, this many of the float model's nearest neighbours are matches, and the next ones are ignored.
_MATCH_COUNT = 3
_IGNORED_COUNT = 7


@dataclass(frozen=True)
class _PersonImage:
    """`label` is (identity, camera), if known."""

    read: Callable[[], BgrImage]
    label: tuple[int, int] | None = None


class ReidSet:
    """A CalibrationSet of `data`. `embedder` stores each graph's latest call in `latest_calls`."""

    graph = "embed"

    def __init__(
        self,
        data: Any,
        embedder: Embedder,
        latest_calls: dict[str, Probe],
        random: np.random.Generator,
        progress: Progress,
    ) -> None:
        self._progress = progress
        calibration_images, validation_images = _collect_images(data, embedder.settings, random)
        images = calibration_images + validation_images
        samples = [
            (_resize_crop(image.read(), embedder.settings), image.label)
            for image in iterate_with_progress(images, "Reading crops", len(images), progress)
        ]
        calibration, validation = (
            remove_blank_samples(part, lambda sample: is_blank(sample[0]))
            for part in (samples[: len(calibration_images)], samples[len(calibration_images) :])
        )
        if len(calibration) < MIN_SAMPLE_COUNT or len(validation) < 2 * MIN_SAMPLE_COUNT:
            raise create_too_few_samples_error(
                f"{len(samples)} crops", f"{4 * MIN_SAMPLE_COUNT} crops of people"
            )
        self.calls: list[Probe] = []
        batch_size = embedder.backend.get_max_batch_size("embed")
        for start in range(0, len(calibration), batch_size):
            embedder.embed_crops([crop for crop, _ in calibration[start : start + batch_size]])
            self.calls.append(latest_calls["embed"])
        self._crops = [crop for crop, _ in validation]
        self._float_embeddings = self._embed_crops(embedder, "Scoring FP32")
        labels = [label for _, label in validation if label]
        self._labels = ReidLabels(*np.array(labels).T) if len(labels) == len(validation) else None
        if self._labels and len(self._compute_average_precisions(self._float_embeddings)) >= _MIN_QUERY_COUNT:
            self.metric = "map"
            self.summary = f"{len(validation)} crops of held-out people, against the labels"
        else:
            self._labels = None
            self.metric = "retrieval_agreement"
            self.summary = f"{len(validation)} held-out crops, against the float model's order"

    def require_enough_trials(self, max_drop: float) -> None:
        """Each crop is ranked against all others, so the minimum sample count is sufficient."""

    def score_trials(self, model: Any, stage: str) -> Array:
        return self._compute_average_precisions(self._embed_crops(model, stage))

    def _embed_crops(self, model: Embedder, stage: str) -> Array:
        starts = range(0, len(self._crops), _CHUNK_SIZE)
        return np.concatenate(
            [
                model.embed_crops(self._crops[start : start + _CHUNK_SIZE])
                for start in iterate_with_progress(starts, stage, len(starts), self._progress)
            ]
        )

    def _compute_average_precisions(self, embeddings: Array) -> Array:
        if self._labels:
            return rank_queries(embeddings, self._labels, embeddings, self._labels)[1]
        precisions = []
        for index, order in enumerate(np.argsort(-self._float_embeddings @ self._float_embeddings.T, axis=1)):
            neighbours = order[order != index]
            matches = neighbours[:_MATCH_COUNT]
            gallery = np.concatenate([neighbours[_MATCH_COUNT + _IGNORED_COUNT :], matches])
            precisions.append(
                rank_matches(embeddings[gallery] @ embeddings[index], np.isin(gallery, matches))[1]
            )
        return np.array(precisions)


def _resize_crop(crop: BgrImage, settings: ReidSettings) -> BgrImage:
    require_frame(crop)
    resized = np.empty((settings.height, settings.width, 3), np.uint8)
    resize_crop_into(resized, crop, settings)
    return resized


def _collect_images(
    data: Any, settings: ReidSettings, random: np.random.Generator
) -> tuple[list[_PersonImage], list[_PersonImage]]:
    """Return the calibration images and the validation images, with equal numbers from each path of `data`."""
    paths = parse_data_paths(data)
    if paths is None:
        crops = sample_items((_resize_crop(crop, settings) for crop in data), _MAX_CROP_COUNT, random)
        return _split_images([_PersonImage(crop.copy) for crop in crops], random)
    splits = [
        _split_images(
            [_qualify_identity(image, index, len(paths)) for image in _find_images(path, random)], random
        )
        for index, path in enumerate(paths)
    ]
    return (
        interleave_sources([calibration for calibration, _ in splits], _MAX_CALIBRATION_CROPS),
        interleave_sources([validation for _, validation in splits], _MAX_VALIDATION_CROPS),
    )


def _qualify_identity(image: _PersonImage, source_index: int, source_count: int) -> _PersonImage:
    """Make the identity unique across sources, because each data set numbers its own from 1."""
    if image.label is None:
        return image
    identity, camera = image.label
    return replace(image, label=(identity * source_count + source_index, camera))


def _split_images(
    images: list[_PersonImage], random: np.random.Generator
) -> tuple[list[_PersonImage], list[_PersonImage]]:
    """Return the calibration images and the validation images. No known identity is in both."""
    groups: dict[int, list[_PersonImage]] = {}
    for index, image in enumerate(images):
        groups.setdefault(image.label[0] if image.label else -index - 1, []).append(image)
    shuffled = [
        group[:: len(group) // 16 + 1] for group in sample_items(groups.values(), len(groups), random)
    ]
    if len(shuffled) < 4 < len(images):
        return _split_images([_PersonImage(image.read) for image in images], random)
    split_index = len(shuffled) * 2 // 3
    validation = [image for group in shuffled[:split_index] for image in group][:_MAX_VALIDATION_CROPS]
    calibration = (image for group in shuffled[split_index:] for image in group)
    return sample_items(calibration, _MAX_CALIBRATION_CROPS, random), validation


def _find_images(root: Path, random: np.random.Generator) -> list[_PersonImage]:
    require_existing_path(root)
    if sequences := find_mot_sequences(root):
        count = _MAX_CROP_COUNT // len(sequences) + 1
        images = []
        for sequence in sequences:
            boxes_path = (
                sequence.detections_path if sequence.detections_path.exists() else sequence.ground_truth_path
            )
            images += [
                _PersonImage(crop.copy) for crop in _extract_crops(sequence.frames, boxes_path, count, random)
            ]
        return images
    paths = list(_walk_image_files(root)) if root.is_dir() else []
    if not paths:
        raise EdgekitError(
            f"There are no images of people in {root}.",
            "Give a directory of crops, one person in each, or a MOTChallenge sequence with img1/ and det/det.txt.",
        )
    labels = [parse_label(path) for path in paths]
    # Market-1501's junk (-1) and distractors (0) are not identities.
    labelled = [
        _PersonImage(partial(read_image, path), label)
        for path, label in zip(paths, labels, strict=True)
        if label and label[0] > 0
    ]
    if 2 * len(labelled) > len(paths):
        return labelled
    return [_PersonImage(partial(read_image, path)) for path in paths]


def _walk_image_files(directory: Path, depth: int = 2) -> Iterator[Path]:
    yield from list_files(directory, IMAGE_SUFFIXES)
    for child in list_subdirectories(directory) if depth else ():
        yield from _walk_image_files(child, depth - 1)


def _extract_crops(
    frames: Iterable[BgrImage], boxes_path: Path, count: int, random: np.random.Generator
) -> Iterator[BgrImage]:
    """Yield the crops of up to `count` random boxes of the MOTChallenge file at `boxes_path`."""
    rows = read_annotations(boxes_path).rows
    rows = rows[random.permutation(len(rows))[:count]]
    for index, frame in enumerate(frames):
        boxes = rows[rows[:, 0] == index, 2:6]
        yield from (
            crop.copy() for crop in extract_crops(frame, boxes[compute_pixel_bounds(boxes, frame)[1]])
        )
