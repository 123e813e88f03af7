"""Photographs, with or without boxes, as the source of synthetic clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from edgekit.arrays import BgrImage, Box
from edgekit.export.training.cutouts import Cutout, extract_cutout
from edgekit.geometry import compute_intersection_area
from edgekit.media.frames import read_image

_SMALLEST_OBJECT = 16
_MAX_CACHED_SIDE = 640


@dataclass(frozen=True)
class Photo:
    path: Path
    boxes: tuple[Box, ...] = ()


class Stills:
    """Draws photographs and objects at random. A photograph with no box is taken to have one in its middle."""

    def __init__(self, photos: Sequence[Photo]) -> None:
        self.photos = list(photos)
        boxed = [(photo.path, box) for photo in photos for box in photo.boxes]
        self._boxed = [(path, box) for path, box in boxed if min(box.w, box.h) >= _SMALLEST_OBJECT]
        unboxed = [(photo.path, None) for photo in photos if not photo.boxes]
        # Small objects make poor cut-outs, so they are used only if there are no others.
        self._objects = [*self._boxed, *unboxed] or boxed

    def sample_photo(self, random: np.random.Generator) -> BgrImage:
        return _read_reduced_photo(self.photos[random.integers(len(self.photos))].path)[0]

    def sample_boxed_photo(self, random: np.random.Generator) -> tuple[BgrImage, Box] | None:
        return _locate_object(*self._boxed[random.integers(len(self._boxed))]) if self._boxed else None

    def sample_cutout(self, random: np.random.Generator) -> Cutout:
        return _load_cutout(*self._objects[random.integers(len(self._objects))])


@lru_cache(2500)
def _read_reduced_photo(path: Path) -> tuple[BgrImage, float]:
    photo = read_image(path)
    zoom = min(_MAX_CACHED_SIDE / max(photo.shape), 1)
    return cv2.resize(photo, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA), zoom


def _locate_object(path: Path, box: Box | None) -> tuple[BgrImage, Box]:
    photo, zoom = _read_reduced_photo(path)
    height, width = photo.shape[:2]
    middle = Box(0.08 * width, 0.08 * height, 0.84 * width, 0.84 * height)
    scaled = Box(*(value * zoom for value in box or middle))
    # Labels may follow a clip's target out of the frame.
    in_sight = compute_intersection_area(np.array(scaled), np.array([0, 0, width - 1, height - 1])) >= 4
    return photo, scaled if box and in_sight else middle


@lru_cache(8000)
def _load_cutout(path: Path, box: Box | None) -> Cutout:
    return extract_cutout(*_locate_object(path, box))
