"""SiamRPN's host side: the crop geometry, and the box update from the graph's outputs."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from edgekit.arrays import Box, Feeds
from edgekit.crops import Crop, Padded, Row, compute_mean_colour, create_square_crop
from edgekit.frame import FrameLike
from edgekit.records import Fraction
from edgekit.sot.families.target import Target, TrackerSettings

# A target whose first box covers less than this fraction of the frame uses `small_search_size`.
_SMALL_AREA_FRACTION = 0.004


class SiamRPNSettings(TrackerSettings, frozen=True, tag="siamrpn"):
    """The defaults are the SiamDW authors'. `small_search_size`, if larger, is for targets that start small."""

    penalty: Annotated[float, Meta(gt=0, le=10)] = 0.055
    size_rate: Fraction = 0.295
    window_influence: Fraction = 0.42
    search_size: Literal[255, 271, 287] = 255
    small_search_size: Literal[255, 271, 287] = 255

    @property
    def template_size(self) -> int:
        return 127

    @property
    def max_search_size(self) -> int:
        return max(self.search_size, self.small_search_size)


class SiamRPNTarget(Target):
    def __init__(self, settings: SiamRPNSettings, frame: FrameLike, box: Box) -> None:
        super().__init__(frame, box)
        self._settings = settings
        self._fill = compute_mean_colour(frame)
        self._is_small = box.w * box.h < _SMALL_AREA_FRACTION * math.prod(self.frame_size)

    def get_init_inputs(self, frame: FrameLike) -> Row:
        side = _round_half_up(self.context)
        exemplar = create_square_crop(frame, self.centre, side, self._settings.template_size, self._fill)
        return {"exemplar": exemplar, "small": self._is_small}

    def get_step_inputs(self, frame: FrameLike, learn: bool) -> Row:
        return {"search": self._create_search_crop(frame), "aspect": self.size[0] / self.size[1]}

    def apply_outputs(self, outputs: Feeds, frame: FrameLike, is_visible: bool) -> None:
        crop_to_frame_scale = self.context / self._settings.template_size
        shift_x, shift_y, new_w, new_h = (
            value * crop_to_frame_scale for value in outputs["proposal"].tolist()
        )
        rate = self._settings.size_rate * float(outputs["penalty"]) * float(outputs["score"])
        w, h = self.size
        self.centre = self.centre[0] + shift_x, self.centre[1] + shift_y
        self.size = w + rate * (new_w - w), h + rate * (new_h - h)
        self._clamp_to_frame()

    def _create_search_crop(self, frame: FrameLike) -> Crop:
        input_size = self._settings.max_search_size
        size = input_size if self._is_small else self._settings.search_size
        side = _round_half_up(self.context * size / self._settings.template_size)
        search = create_square_crop(frame, self.centre, side, size, self._fill)
        # The backbone has no padding, so a smaller search centred in a larger input gives the same features.
        border = (input_size - size) // 2
        return Padded(search, (border, border), (input_size, input_size)) if border else search


def _round_half_up(value: float) -> int:
    return math.floor(value + 0.5)
