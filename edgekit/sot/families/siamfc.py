"""SiamFC's host side: the crop geometry, and the box update from the graph's outputs."""

from typing import Literal

from edgekit.arrays import Box, Feeds
from edgekit.crops import Point, Row, compute_mean_colour, create_square_crop
from edgekit.frame import FrameLike
from edgekit.records import Fraction
from edgekit.sot.families.target import ScaleStep, Target, TrackerSettings, clamp, compute_scale_factors


class SiamFCSettings(TrackerSettings, frozen=True, tag="siamfc"):
    """The defaults are the SiamDW authors'."""

    scale_step: ScaleStep = 1.0375
    scale_rate: Fraction = 0.59
    scale_penalty: Fraction = 0.9745
    window_influence: Fraction = 0.35
    search_size: Literal[255, 263] = 255
    scale_search: Literal["full", "local"] = "full"
    unit_cells: bool = False

    @property
    def scales(self) -> tuple[float, float, float]:
        return compute_scale_factors(self.scale_step)

    @property
    def template_size(self) -> int:
        return self.search_size - 128


class SiamFCTarget(Target):
    def __init__(self, settings: SiamFCSettings, frame: FrameLike, box: Box) -> None:
        super().__init__(frame, box)
        self._settings = settings
        self._fill = compute_mean_colour(frame)
        self._initial_search_side = self._search_side = (
            round(self.context) * settings.search_size / settings.template_size
        )

    def get_init_inputs(self, frame: FrameLike) -> Row:
        size = self._settings.template_size
        return {"exemplar": create_square_crop(frame, self.centre, round(self.context), size, self._fill)}

    def get_step_inputs(self, frame: FrameLike, learn: bool) -> Row:
        size = self._settings.search_size
        sides = [max(round(self._search_side * scale), 1) for scale in self._settings.scales]
        if self._settings.scale_search == "local":
            return {
                "search": [create_square_crop(frame, self.centre, sides[1], size, self._fill)],
                "learn": learn,
            }
        # The authors resample twice, and their tracks depend on it.
        zoom = size / sides[0]
        extent = round(zoom * sides[2])
        region = create_square_crop(frame, self.centre, sides[2], extent, self._fill)
        region_centre = ((extent + 1) / 2, (extent + 1) / 2)
        return {
            "search": [
                create_square_crop(region, region_centre, round(zoom * side), size, self._fill)
                for side in sides
            ]
        }

    def apply_outputs(self, outputs: Feeds, frame: FrameLike, is_visible: bool) -> None:
        settings = self._settings
        shift_x, shift_y = outputs["shift"].tolist()
        crop_to_frame_scale = self._search_side / settings.search_size
        self.centre = (
            self.centre[0] + shift_x * crop_to_frame_scale,
            self.centre[1] + shift_y * crop_to_frame_scale,
        )
        growth = 1 - settings.scale_rate + settings.scale_rate * settings.scales[int(outputs["scale"])]
        self.size = self.size[0] * growth, self.size[1] * growth
        self._search_side = clamp(
            self._search_side * growth, 0.2 * self._initial_search_side, 5 * self._initial_search_side
        )
        self._clamp_to_frame()

    def copy_at_position(self, centre: Point, size: Point | None = None) -> Target:
        target = super().copy_at_position(centre, size)
        assert isinstance(target, SiamFCTarget)
        zoom = target.context / self.context
        target._search_side *= zoom
        target._initial_search_side *= zoom
        return target
