"""Photometric augmentation: lighting, blur and compression."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage

_LEVELS = np.linspace(0, 1, 256)[:, None]


def adjust_lighting(
    image: Array, exposure: float, tint: Array, gamma: float = 0.0, haze: float = 0.0
) -> Array:
    """`exposure`, `tint` and `gamma` are logarithms. An alpha channel is left as it is."""
    curves = _LEVELS ** np.exp(gamma) * np.exp(exposure + tint) * (1 - haze) + haze / 2
    table = np.hstack([curves.clip(0, 1), _LEVELS])[:, : image.shape[2]]
    return cv2.LUT(image, (table * 255).round().astype(np.uint8)[None].copy())


def apply_motion_blur(image: Array, length: float, angle: float) -> Array:
    radius = min(round(length / 2), 5)
    if radius < 1:
        return image
    x, y = round(radius * np.cos(angle)), round(radius * np.sin(angle))
    kernel = np.zeros((2 * radius + 1, 2 * radius + 1), np.float32)
    cv2.line(kernel, (radius - x, radius - y), (radius + x, radius + y), (1,))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def simulate_camera(
    frames: Sequence[BgrImage], target_side: float, random: np.random.Generator
) -> Iterator[BgrImage]:
    """Yield `frames` with one camera's blur, haze and compression, and lighting that follows a random walk."""
    grey = random.random() < 0.1
    compressed = random.random() < 0.4
    haze = _apply_with_probability(random.uniform(0, 0.5), 0.3, random)
    softness = _apply_with_probability(random.uniform(0.4, 1.2), 0.4, random)
    darkness = _apply_with_probability(random.uniform(0, 1.2), 0.15, random)
    # Exposure, gamma, and a tint for each channel.
    light = np.array([-darkness, 0, 0, 0, 0])
    volatility = random.choice([0.3, 1, 2], p=[0.4, 0.45, 0.15]) * np.array([0.15, 0.1, 0.03, 0.03, 0.03])
    for frame in frames:
        light += random.normal(0, volatility)
        frame = adjust_lighting(frame, light[0], light[2:], light[1], haze)
        if random.random() < 0.12:
            frame = apply_motion_blur(frame, random.uniform(0, 0.2) * target_side, random.uniform(0, np.pi))
        elif softness:
            frame = cv2.GaussianBlur(frame, (5, 5), softness * random.uniform(0.8, 1.25))
        if grey:
            frame = cv2.cvtColor(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
        if compressed:
            quality = (cv2.IMWRITE_JPEG_QUALITY, int(random.integers(30, 85)))
            frame = np.asarray(cv2.imdecode(cv2.imencode(".jpg", frame, quality)[1], cv2.IMREAD_COLOR))
        yield frame


def _apply_with_probability(value: float, probability: float, random: np.random.Generator) -> float:
    return value if random.random() < probability else 0.0
