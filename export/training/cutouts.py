"""Objects cut out of photographs, to be pasted into synthetic clips."""

from dataclasses import dataclass

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage, Box

# GrabCut is slow, so it runs at low resolution. A pasted object's box is that of its mask, so labels stay exact.
_OUTLINE_SIDE, _MAX_CUTOUT_SIDE = 72, 128
_MARGIN = 0.15
_MIN_FOREGROUND_FRACTION = 0.12


@dataclass(frozen=True)
class Cutout:
    """BGRA pixels, trimmed to the object."""

    pixels: Array

    @property
    def box(self) -> Box:
        return Box(0, 0, *self.pixels.shape[1::-1])


def extract_cutout(photo: BgrImage, box: Box) -> Cutout:
    """Return GrabCut's largest foreground component in `box`, or an ellipse if that is too small."""
    size = np.array([box.w, box.h])
    corner = np.array([box.x, box.y])
    low = np.maximum(corner - _MARGIN * size, 0).astype(int)
    high = np.ceil(corner + (1 + _MARGIN) * size).astype(int)
    region = photo[low[1] : high[1], low[0] : high[0]]
    resized, small = _shrink_image(region, _MAX_CUTOUT_SIDE), _shrink_image(region, _OUTLINE_SIDE)
    extent = np.array(small.shape[1::-1])
    zoom = extent / region.shape[1::-1]
    start = np.clip((corner - low) * zoom, 1, extent - 3).astype(int)
    end = np.clip((corner + size - low) * zoom, start + 2, extent - 1).astype(int)

    outline = _segment_foreground(small, (*start.tolist(), *(end - start).tolist()))
    if outline.sum() < _MIN_FOREGROUND_FRACTION * np.prod(end - start):
        outline[:] = 0
        cv2.ellipse(outline, (((start + end - 1) / 2).tolist(), (end - start).tolist(), 0), (1,), -1)
    smooth = cv2.resize(cv2.GaussianBlur(outline.astype(np.float32), (3, 3), 0), resized.shape[1::-1])
    alpha = (np.clip(3 * smooth - 1, 0, 1) * 255).astype(np.uint8)
    x, y, w, h = cv2.boundingRect(alpha)
    return Cutout(np.dstack([resized, alpha])[y : y + h, x : x + w].copy())


def _shrink_image(image: Array, longest: int) -> Array:
    size = np.array(image.shape[1::-1]) * min(longest / max(image.shape[:2]), 1)
    return cv2.resize(image, np.maximum(size, 12).astype(int).tolist(), interpolation=cv2.INTER_AREA)


def _segment_foreground(image: Array, rectangle: tuple[int, ...]) -> Array:
    labels = np.zeros(image.shape[:2], np.uint8)
    cv2.setRNGSeed(0)  # GrabCut starts from k-means.
    cv2.grabCut(image, labels, rectangle, np.zeros((1, 65)), np.zeros((1, 65)), 2, cv2.GC_INIT_WITH_RECT)
    solid = cv2.morphologyEx(labels & 1, cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    contours, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(contours, key=cv2.contourArea)[-1:]
    return cv2.drawContours(np.zeros_like(labels), largest, -1, (1,), cv2.FILLED)
