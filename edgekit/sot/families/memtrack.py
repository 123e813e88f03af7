"""MemTrack's host side: the crop geometry and the box update. Its memory is graph state, on the device."""

import math
from collections.abc import Sequence

import numpy as np

from edgekit.arrays import Array, Box, Feeds
from edgekit.crops import BLACK, Crop, FrameMean, Point, Row, Warp
from edgekit.frame import FrameLike, to_frame
from edgekit.records import Fraction
from edgekit.sot.families.target import ScaleStep, Target, TrackerSettings, clamp, compute_scale_factors

_TEMPLATE_SIZE, _SEARCH_SIZE = 127, 255


class MemTrackSettings(TrackerSettings, frozen=True, tag="memtrack"):
    """The defaults are the authors', except that crops are rounded to uint8. `float_crops` matches the authors."""

    scale_step: ScaleStep = 1.05
    scale_rate: Fraction = 0.6
    scale_penalty: Fraction = 0.97
    window_influence: Fraction = 0.15
    float_crops: bool = False

    @property
    def scales(self) -> tuple[float, float, float]:
        return compute_scale_factors(self.scale_step)


class MemTrackTarget(Target):
    def __init__(self, settings: MemTrackSettings, frame: FrameLike, box: Box) -> None:
        super().__init__(frame, box)
        self._settings = settings
        self._view = self._extract_view(frame)

    def get_init_inputs(self, frame: FrameLike) -> Row:
        return {"exemplar": self._view}

    def get_step_inputs(self, frame: FrameLike, learn: bool) -> Row:
        search = self._create_crops(frame, self._compute_search_sides(), _SEARCH_SIZE)
        return {"search": search, "view": self._view, "learn": learn}

    def apply_outputs(self, outputs: Feeds, frame: FrameLike, is_visible: bool) -> None:
        settings = self._settings
        scale_index = int(outputs["scale"])
        side = self._compute_search_sides()[scale_index]
        shift_x, shift_y = (value * side / _SEARCH_SIZE for value in outputs["shift"].tolist())
        # The authors clamp nothing. No real track reaches these limits, which keep a diverging one finite.
        width, height = self.frame_size
        x, y = self.centre
        self.centre = clamp(x + shift_x, -width, 2 * width), clamp(y + shift_y, -height, 2 * height)
        growth = 1 - settings.scale_rate + settings.scale_rate * settings.scales[scale_index]
        w, h = self.size
        self.size = clamp(w * growth, 1, 2 * width), clamp(h * growth, 1, 2 * height)
        if is_visible:
            self._view = self._extract_view(frame)

    def _extract_view(self, frame: FrameLike) -> Array:
        """Extract the pixels now: they are an input of the next step, when the caller may have overwritten `frame`."""
        return self._create_crops(frame, [self.context], _TEMPLATE_SIZE)[0].extract()

    def _compute_search_sides(self) -> list[int]:
        context = self.context
        return [round(scale * context * _SEARCH_SIZE / _TEMPLATE_SIZE) for scale in self._settings.scales]

    def _create_crops(self, frame: FrameLike, sides: Sequence[float], size: int) -> list[Crop]:
        if self._settings.float_crops:
            frame = to_frame(frame).to_bgr().astype(np.float32)
        return create_subpixel_crops(frame, self.centre, sides, size)


def create_subpixel_crops(frame: FrameLike, centre: Point, sides: Sequence[float], size: int) -> list[Crop]:
    """Return the authors' crop at `centre` for each of `sides`, resized to `size`, without padding the frame."""
    height, width = frame.shape[:2]
    x, y = centre
    half_side = max(sides) / 2
    padding = max(
        0,
        -round(x - half_side),
        -round(y - half_side),
        round(x + half_side) - width,
        round(y + half_side) - height,
    )
    fill = FrameMean(frame) if padding else BLACK
    crops: list[Crop] = []
    for side in sides:
        first_x, step_x, left, column_count = _compute_axis_samples(x, side, size, width, padding)
        first_y, step_y, top, row_count = _compute_axis_samples(y, side, size, height, padding)
        window = left, top, column_count, row_count
        crops.append(Warp(frame, (first_x, first_y), (step_x, step_y), (size, size), fill, window=window))
    return crops


def _compute_axis_samples(
    centre: float, side: float, size: int, extent: int, padding: int
) -> tuple[float, float, int, int]:
    """Return the first sample's position, the step, and the start index and count of samples in the padded frame."""
    padded_extent = extent + 2 * padding
    # The last factor is a bug in the authors' release, but their weights were tuned with it.
    first, last = (
        (padding + centre + (side - 1) * end) * (padded_extent - 1) / padded_extent for end in (-0.5, 0.5)
    )
    step = (last - first) / (size - 1)
    samples_before = max(math.ceil(-first / step), 0)
    samples_after = max(math.ceil((last - (padded_extent - 1)) / step), 0)
    return first - padding, step, samples_before, size - samples_before - samples_after
