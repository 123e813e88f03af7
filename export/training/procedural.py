"""Procedural images of overlapping textured shapes, which stand in for general data during fine-tuning.

They follow the "dead leaves" model, whose statistics resemble those of natural images (Baradad et al., 2021).
"""

from pathlib import Path

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage, Box
from edgekit.export.training.stills import Photo

_IMAGE_SIZE = 256
_BACKGROUND_SHAPE_COUNT, _OBJECT_COUNT, _DETAILS_PER_OBJECT = 150, 3, 25


def write_procedural_images(directory: Path, count: int) -> list[Photo]:
    """Write `count` images to `directory`, and return them with the boxes of their foreground objects."""
    photos = []
    for index in range(count):
        random = np.random.default_rng(index)
        image = _draw_texture(_BACKGROUND_SHAPE_COUNT, _IMAGE_SIZE, random)
        boxes = tuple(_draw_object(image, random) for _ in range(_OBJECT_COUNT))
        path = directory / f"{index}.png"
        path.write_bytes(cv2.imencode(".png", image)[1].tobytes())
        photos.append(Photo(path, boxes))
    return photos


def _sample_polygon(centre: Array, radius: float, random: np.random.Generator) -> Array:
    angles = np.sort(random.uniform(0, 2 * np.pi, random.integers(5, 14)))
    radii = radius * random.uniform(0.6, 1, (len(angles), 1)) * np.exp(random.normal(0, 0.3, 2))
    return (centre + radii * np.c_[np.cos(angles), np.sin(angles)]).astype(np.int32)


def _draw_texture(shape_count: int, size: int, random: np.random.Generator) -> BgrImage:
    """Return a square of polygons in related colours, from large to small, with smooth shading and noise."""
    base_colour = random.uniform(40, 200) + random.normal(0, 25, 3)
    contrast = random.uniform(15, 60)
    image = np.full((size, size, 3), base_colour.clip(0, 255), np.uint8)
    for radius in np.sort(size / random.uniform(2, 40, shape_count))[::-1]:
        colour = base_colour + contrast * (random.normal() + random.normal(0, 0.35, 3))
        polygon = _sample_polygon(random.uniform(0, size, 2), radius, random)
        cv2.fillPoly(image, [polygon], colour.clip(0, 255).tolist(), cv2.LINE_AA)
    shading = sum(cv2.resize(random.normal(0, 8, (side, side)), (size, size)) for side in (4, 16, 64))
    return (image + np.asarray(shading)[..., None]).clip(0, 255).astype(np.uint8)


def _draw_object(image: BgrImage, random: np.random.Generator) -> Box:
    """Paint a textured polygon on `image`, and return its box."""
    centre = random.uniform(0.25, 0.75, 2) * _IMAGE_SIZE
    mask = np.zeros(image.shape[:2], np.uint8)
    cv2.fillPoly(mask, [_sample_polygon(centre, random.uniform(20, 45), random)], (1,))
    texture = np.tile(_draw_texture(_DETAILS_PER_OBJECT, _IMAGE_SIZE // 4, random), (4, 4, 1))
    image[mask > 0] = texture[mask > 0]
    return Box(*cv2.boundingRect(mask))
