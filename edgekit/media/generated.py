"""Synthetic clips, images and graph inputs, for the demo, probes and profiling."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage
from edgekit.bundle.settings import GraphSettings
from edgekit.media.frames import Source


def generate_clip(length: int, seed: int = 0, size: tuple[int, int] = (640, 480)) -> tuple[Source, Array]:
    """Return a clip of a textured disc that moves and scales over a panning background, and its [length, 4] boxes.

    `length` is the frame disc_count, `seed` selects the textures and the path, and `size` is (width, height) in pixels.
    """
    width, height = size
    rng = np.random.default_rng(seed)
    background = _render_dead_leaves(rng, width + 80, height, max_radius=90) // 2 + 50
    pattern = _render_dead_leaves(rng, 128, 128, max_radius=40)
    phase = rng.uniform(0, 2 * math.pi) + np.arange(length) / 25
    sides = np.round(80 + 14 * np.sin(0.7 * phase))
    x = np.round(width / 2 + 170 * np.cos(phase) - sides / 2)
    y = np.round(height / 2 + 110 * np.sin(1.3 * phase) - sides / 2)
    boxes = np.stack([x, y, sides, sides], 1)

    def read_frames() -> Iterator[BgrImage]:
        for index, (left, top, side, _) in enumerate(boxes.astype(int).tolist()):
            pan = round(40 + 40 * math.sin(index / 40))
            frame = background[:, pan : pan + width].copy()
            disc = cv2.circle(np.zeros((side, side), np.uint8), (side // 2, side // 2), side // 2, (1,), -1)
            target = cv2.resize(pattern, (side, side), interpolation=cv2.INTER_AREA)
            np.copyto(frame[top : top + side, left : left + side], target, where=disc[..., None] > 0)
            yield frame

    return Source(read_frames, length), boxes


def generate_image(seed: int, width: int, height: int) -> BgrImage:
    """Return a BGR image of shape [height, width, 3] that is determined by `seed`."""
    return _render_dead_leaves(np.random.default_rng(seed), width, height, max(width, height) // 4 + 1)


def _render_dead_leaves(rng: np.random.Generator, width: int, height: int, max_radius: int) -> BgrImage:
    """Render the dead leaves model: overlapping discs whose edges and spectrum resemble a photograph's."""
    image = np.full((height, width, 3), 128, np.uint8)
    disc_count = 25 * width * height // max_radius**2
    for radius in sorted(max_radius / rng.uniform(1, 14, disc_count), reverse=True):
        centre = int(rng.integers(width)), int(rng.integers(height))
        colour = np.clip(rng.uniform(20, 235) + rng.normal(0, 45, 3), 0, 255).tolist()
        cv2.circle(image, centre, round(radius), colour, -1, cv2.LINE_AA)
    return cv2.GaussianBlur(image, (0, 0), 0.7)


def generate_feeds(settings: GraphSettings, seed: int) -> dict[str, Array]:
    """Return inputs of the typical shapes in `settings`: images, float noise from `seed`, and zeros for integers."""
    rng = np.random.default_rng(seed)
    feeds = {}
    for name, spec in settings.inputs.items():
        shape = settings.get_typical_shape(name)
        if name == settings.image:
            feeds[name] = np.stack(
                [
                    _render_dead_leaves(rng, shape[2], shape[1], max(shape[1:]) // 4 + 1)
                    for _ in range(shape[0])
                ]
            )
        else:
            feeds[name] = (rng.random(shape) * (np.dtype(spec.dtype).kind == "f")).astype(spec.dtype)
    return feeds
