"""Short training clips, sampled from real sequences or synthesised from stills."""

from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from edgekit.arrays import Box
from edgekit.datasets.dataset import LabelledSequence
from edgekit.export.training.augmentation import simulate_camera
from edgekit.export.training.stills import Photo, Stills
from edgekit.export.training.synthetic import LabelledFrame, generate_clip
from edgekit.export.training.tracking_data import TrackingData
from edgekit.media.frames import read_image
from edgekit.sot.families.target import compute_context_side

_LONGEST_SPAN = 100
# One in this many frames of a real clip is also used as a still.
_STILL_EVERY = 10
# A real frame is cached as a crop of `_REACH` context sides around the target, of at most `_CONTEXT_PIXELS` each.
_REACH, _CONTEXT_PIXELS = 2.5, 127


class Clips:
    """Samples real clips by their frame count, up to `max_real_fraction`, and otherwise synthetic ones."""

    def __init__(self, source_data: TrackingData, max_real_fraction: float) -> None:
        self._clips = source_data.clips
        frames = [
            Photo(clip.images[index], (Box(*clip.boxes[index].tolist()),))
            for clip in source_data.clips
            for index in get_visible_indices(clip)[::_STILL_EVERY]
        ]
        self.stills = Stills([*source_data.photos, *frames])
        real = sum(len(clip.images) for clip in source_data.clips)
        self._real_fraction = min(real / (real + 1.5 * len(source_data.photos)), max_real_fraction)

    def sample_clip(self, length: int, random: np.random.Generator) -> list[LabelledFrame]:
        """The target is in the first frame. Each frame has coordinates of its own."""
        is_real = random.random() < self._real_fraction
        return self.sample_real(length, random) if is_real else generate_clip(self.stills, length, random)

    def sample_real(self, length: int, random: np.random.Generator) -> list[LabelledFrame]:
        clip = self._clips[random.integers(len(self._clips))]
        visible = get_visible_indices(clip)
        first = random.choice(visible)
        near = visible[np.abs(visible - first) <= _LONGEST_SPAN]
        later = random.choice(near, length - 1, replace=len(near) < length)
        order = [first, *later[np.argsort(np.abs(later - first))]]
        samples = [
            _read_target_region(clip.images[index], Box(*clip.boxes[index].tolist())) for index in order
        ]
        if random.random() < 0.5:
            samples = [
                LabelledFrame(cv2.flip(frame, 1), box._replace(x=frame.shape[1] - box.x - box.w))
                for frame, box, _ in samples
            ]
        frames = simulate_camera([sample.frame for sample in samples], min(samples[0].box[2:]), random)
        return [LabelledFrame(frame, sample.box) for frame, sample in zip(frames, samples, strict=True)]


def get_visible_indices(clip: LabelledSequence) -> np.ndarray:
    """Return the indices of the frames in which the target is present."""
    return np.flatnonzero(clip.boxes[:, 2] > 0)


@lru_cache(2000)
def _read_target_region(path: Path, box: Box) -> LabelledFrame:
    frame = read_image(path)
    context = compute_context_side(box.w, box.h)
    middle = np.array(box.centre)
    extent = np.array(frame.shape[1::-1])
    low = np.clip(middle - _REACH * context, 0, extent - 1).astype(int)
    high = np.clip(middle + _REACH * context, low + 1, extent).astype(int)
    size = np.ceil((high - low) * min(_CONTEXT_PIXELS / context, 1)).astype(int)
    region = cv2.resize(
        frame[low[1] : high[1], low[0] : high[0]], size.tolist(), interpolation=cv2.INTER_AREA
    )
    zoom = size / (high - low)
    return LabelledFrame(region, Box(*(box[:2] - low) * zoom, *box[2:] * zoom))
