"""Reading labelled images from disk as fixed-size records, in worker processes."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from edgekit.arrays import Array, BgrImage
from edgekit.datasets.discovery import find_sequences
from edgekit.errors import EdgekitError
from edgekit.files import read_text
from edgekit.media.frames import read_image
from edgekit.sot.families.target import compute_context_side

IMAGE_SIZE, OBJECTS_PER_IMAGE = 256, 6
# Limits on a usable box, as fractions of the image's area and of its side.
_MIN_AREA, _MAX_AREA, _MIN_SIDE = 0.011, 0.6, 0.04
# Sampling weights. The COCO classes are vehicles, animals and balls; people are frequent enough without one.
_MOVING_CLASSES, _MOVING_CLASS_WEIGHT = (*range(1, 9), *range(14, 24), 32), 3.0
_PERSON_CLASS, _PERSON_WEIGHT = 0, 1.5
_TRUNCATED_WEIGHT = 0.3
_CLIP_CLASS = -1
# A square image is assumed to have been stretched from one of these ratios of width to height.
_ORIGINAL_ASPECT_RATIOS = (4 / 3, 4 / 3, 3 / 2, 3 / 4)
_MAX_FRAMES_PER_CLIP = 48
# The side of the region that is cropped from a clip's frame, in multiples of the target's context.
_CLIP_REGION_SCALE = 3.0


class ImageRecord(NamedTuple):
    """One image, or a batch of them along a first dimension.

    `image` is BGR uint8 [IMAGE_SIZE, IMAGE_SIZE, 3], and `aspect_ratio` is its true width over its height.
    `boxes` are [OBJECTS_PER_IMAGE, (centre x, centre y, half width, half height)], with the image's edges at -1 and
    1. `weights` are their sampling weights, 0 for padding. The record is view `view_index` of `view_count`
    consecutive records of one object. `has_context` is false if the image is cropped to its box.
    """

    image: Tensor
    aspect_ratio: Tensor
    boxes: Tensor
    classes: Tensor
    weights: Tensor
    view_index: Tensor
    view_count: Tensor
    has_context: Tensor


def create_record(
    image: BgrImage,
    aspect_ratio: float,
    rows: Array,
    view: tuple[int, int] = (0, 1),
    has_context: bool = True,
) -> ImageRecord:
    """`rows` are [objects, (class, x, y, w, h, weight)] with YOLO's normalised box. `view` is (index, count)."""
    padded = np.tile(np.array([0, 0.5, 0.5, 0.5, 0.5, 0], np.float32), (OBJECTS_PER_IMAGE, 1))
    padded[: len(rows)] = rows
    fields = (
        cv2.resize(image, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA),
        np.float32(aspect_ratio),
        np.c_[2 * padded[:, 1:3] - 1, padded[:, 3:5]],
        padded[:, 0].copy(),
        padded[:, 5].copy(),
        *view,
        has_context,
    )
    return ImageRecord(*(default_collate([field])[0].clone() for field in fields))


class YoloImages(Dataset[ImageRecord]):
    """The first `max_images` of `root`/images, in name order, with the boxes in `root`/labels."""

    def __init__(self, root: Path, max_images: int | None) -> None:
        self._root = root
        names = sorted(path.name for path in (root / "images").glob("*.jpg"))[:max_images]
        if not names:
            raise EdgekitError(
                f"There is no JPEG image in {root / 'images'}.",
                "Pass a directory with images/NAME.jpg and YOLO labels in labels/NAME.txt.",
            )
        self._names = np.array(names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> ImageRecord:
        path = self._root / "images" / self._names[index]
        image = read_image(path)
        height, width = image.shape[:2]
        aspect_ratio = width / height
        if width == height:
            aspect_ratio = _ORIGINAL_ASPECT_RATIOS[index % len(_ORIGINAL_ASPECT_RATIOS)]
        label_path = self._root / "labels" / f"{path.stem}.txt"
        values = read_text(label_path).split() if label_path.exists() else []
        labels = np.array(values, np.float32).reshape(-1, 5)
        weights = _compute_sampling_weights(labels)
        selected = np.argsort(-weights, kind="stable")[: min(OBJECTS_PER_IMAGE, np.count_nonzero(weights))]
        return create_record(image, aspect_ratio, np.c_[labels, weights][selected])


def _compute_sampling_weights(labels: Array) -> Array:
    classes, centres, sizes = labels[:, 0], labels[:, 1:3], labels[:, 3:]
    areas = sizes.prod(1)
    is_usable = (areas >= _MIN_AREA) & (areas <= _MAX_AREA) & (sizes.min(1) >= _MIN_SIDE)
    is_truncated = (np.abs(centres - 0.5) + sizes / 2 > 0.495).any(1)
    class_weights = np.select(
        [np.isin(classes, _MOVING_CLASSES), classes == _PERSON_CLASS],
        [_MOVING_CLASS_WEIGHT, _PERSON_WEIGHT],
        1,
    )
    return is_usable * class_weights * np.where(is_truncated, _TRUNCATED_WEIGHT, 1)


def stream_batches(
    images: YoloImages, batch_size: int, first_batch: int, seed: int, worker_count: int
) -> Iterator[ImageRecord]:
    """Yield batches without end, reshuffled in each epoch. The order depends on `seed` alone."""
    epochs = (np.random.default_rng([seed, epoch]).permutation(len(images)) for epoch in itertools.count())
    indices = itertools.islice(
        map(int, itertools.chain.from_iterable(epochs)), first_batch * batch_size, None
    )
    return iter(DataLoader(images, batch_size, sampler=indices, num_workers=worker_count))


def read_clip_records(roots: Sequence[Path]) -> list[ImageRecord]:
    """Return the region around the target in the frames of each labelled sequence. Each sequence has weight 1."""
    records = []
    for sequence in itertools.chain.from_iterable(map(find_sequences, roots)):
        indices = np.flatnonzero(sequence.boxes[:, 2] > 0)[:_MAX_FRAMES_PER_CLIP]
        for view_index, index in enumerate(indices):
            frame = read_image(sequence.images[index])
            box = sequence.boxes[index]
            centre = box[:2] + box[2:] / 2
            radius = _CLIP_REGION_SCALE * compute_context_side(*box[2:]) / 2
            left, top = np.maximum(centre - radius, 0).astype(int)
            right, bottom = np.ceil(centre + radius).astype(int)
            region = frame[top:bottom, left:right]
            size = np.array(region.shape[1::-1])
            row = [_CLIP_CLASS, *(centre - (left, top)) / size, *box[2:] / size, 1 / len(indices)]
            records.append(
                create_record(region, size[0] / size[1], np.array([row]), (view_index, len(indices)))
            )
    return records


def read_person_records(root: Path) -> list[ImageRecord]:
    """Return Market-1501 images as views of each identity. Each image has weight 1."""
    records = []
    row = np.array([[_PERSON_CLASS, 0.5, 0.5, 0.8, 0.94, 1]])
    for _, group in itertools.groupby(sorted(root.rglob("*.jpg")), lambda path: path.name.partition("_")[0]):
        paths = list(group)
        for view_index, path in enumerate(paths):
            image = read_image(path)
            aspect_ratio = image.shape[1] / image.shape[0]
            records.append(
                create_record(image, aspect_ratio, row, (view_index, len(paths)), has_context=False)
            )
    return records
