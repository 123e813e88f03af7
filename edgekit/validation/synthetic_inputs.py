"""Generated inputs that replace a user's samples as probes, so that a bundle contains none of their images."""

from collections.abc import Sequence

import numpy as np

from edgekit.arrays import Array, Feeds
from edgekit.media.generated import generate_image

_IMAGE_CHANNEL_COUNTS = (1, 3, 4)
_MIN_IMAGE_SIDE = 8


def synthesize_feeds(samples: Sequence[Feeds], seed: int) -> dict[str, Array]:
    """Return inputs with the shapes and types of `samples[0]`, and the value distribution of all `samples`.

    Only each channel's mean, standard deviation and range are used. Small inputs that accompany an image,
    such as boxes or indices, are copied from `samples[0]`, because generated values would be invalid.
    """
    random = np.random.default_rng(seed)
    has_image = any(map(_may_be_image, samples[0].values()))
    feeds = {}
    for name, array in samples[0].items():
        if array.size == 0 or (has_image and not _may_be_image(array)):
            feeds[name] = array
        else:
            feeds[name] = _synthesize_array([sample[name] for sample in samples], random)
    return feeds


def _may_be_image(array: Array) -> bool:
    return sum(size >= _MIN_IMAGE_SIDE for size in array.shape) >= 2


def _synthesize_array(arrays: Sequence[Array], random: np.random.Generator) -> Array:
    shape, dtype = arrays[0].shape, arrays[0].dtype
    channel_axis = _find_channel_axis(shape)
    if channel_axis is None:
        values = np.concatenate([array.ravel() for array in arrays])
        result = _match_distribution(random.normal(size=shape), values)
    else:
        images = [np.moveaxis(array, channel_axis, -1) for array in arrays]
        batch_size, height, width, channel_count = images[0].shape
        seeds = random.integers(2**31, size=(batch_size,)).tolist()
        patterns = np.stack([generate_image(seed, width, height) for seed in seeds])
        channels = []
        for channel in range(channel_count):
            values = np.concatenate([image[..., channel].ravel() for image in images])
            channels.append(_match_distribution(patterns[..., channel % 3], values))
        result = np.stack(channels, channel_axis)
    return (result if dtype.kind == "f" else result.round()).astype(dtype)


def _find_channel_axis(shape: Sequence[int]) -> int | None:
    """Return 1 for a batch of planar images, 3 for a batch of interleaved images, and otherwise None."""
    if len(shape) != 4:
        return None
    return next((axis for axis in (1, 3) if shape[axis] in _IMAGE_CHANNEL_COUNTS), None)


def _match_distribution(pattern: Array, values: Array) -> Array:
    """Return `pattern` with the mean and standard deviation of `values`, clipped to their range."""
    standardised = (pattern - pattern.mean()) / (pattern.std() or 1)
    scaled = values.mean(dtype=np.float64) + standardised * values.std(dtype=np.float64)
    return np.asarray(np.clip(scaled, float(values.min()), float(values.max())))
