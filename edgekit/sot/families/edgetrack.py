"""edgetrack's host side: the crop geometry, and the box update from the graph's outputs."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from edgekit.arrays import Array, Box, Feeds
from edgekit.crops import Crop, Point, Row, compute_mean_colour, create_stretched_crop
from edgekit.frame import FrameLike
from edgekit.records import Fraction, Score
from edgekit.sot.families.target import MIN_RESIZE_SCORE, Target, TrackerSettings

# A box plus its context margin spans this many crop pixels along each axis.
_CONTEXT_PIXELS = 100


class EdgeTrackSettings(TrackerSettings, frozen=True, kw_only=True, tag="edgetrack"):
    """Each rate is per frame, and is multiplied by the score. See docs/edgetrack.md."""

    search_size: Literal[144, 160, 176, 192, 211, 227, 243, 275] = 144
    window_pull: Fraction = 0.2
    size_rate: Fraction = 0.6
    velocity_rate: Fraction = 0.25
    memory_slots: Annotated[int, Meta(ge=0, le=16)] = 1
    memory_rate: Fraction = 0.05
    learn_above: Fraction = 0.4
    verifier: bool = True
    lost_below: Score = 0.55


def compute_crop_steps(size: Point) -> Point:
    """Return frame pixels per crop pixel for a box of `size`, by axis, so that a thin target spans several cells."""
    margin = (size[0] + size[1]) / 2
    return (size[0] + margin) / _CONTEXT_PIXELS, (size[1] + margin) / _CONTEXT_PIXELS


class EdgeTrackTarget(Target):
    # The head detects targets of 0.5 to 2 times the expected size, and a larger scale covers more of the frame.
    scan_scales = (1.4, 1.0)

    def __init__(self, settings: EdgeTrackSettings, frame: FrameLike, box: Box) -> None:
        super().__init__(frame, box)
        self._settings = settings
        self._fill = compute_mean_colour(frame)
        self._velocity = 0.0, 0.0

    def get_init_inputs(self, frame: FrameLike) -> Row:
        return {"exemplar": self._create_crop(frame), "shape": self._compute_size_in_crop()}

    def get_step_inputs(self, frame: FrameLike, learn: bool) -> Row:
        inputs: Row = {"search": self._create_crop(frame), "shape": self._compute_size_in_crop()}
        if self._settings.memory_slots:
            inputs["learn"] = learn
        return inputs

    def apply_outputs(self, outputs: Feeds, frame: FrameLike, is_visible: bool) -> None:
        shift_x, shift_y = outputs["shift"].tolist()
        scale_x, scale_y = compute_crop_steps(self.size)
        x, y = self._predict_centre()
        self.centre = x + shift_x * scale_x, y + shift_y * scale_y
        score = float(outputs["score"])
        if is_visible or score > MIN_RESIZE_SCORE:
            width_ratio, height_ratio = outputs["growth"].tolist()
            rate = self._settings.size_rate * score
            self.size = self.size[0] * width_ratio**rate, self.size[1] * height_ratio**rate
        if is_visible:
            gain = self._settings.velocity_rate * score
            velocity_x, velocity_y = self._velocity
            self._velocity = velocity_x + gain * shift_x * scale_x, velocity_y + gain * shift_y * scale_y
        else:
            self._velocity = 0.0, 0.0
        self._clamp_to_frame()

    def copy_at_position(self, centre: Point, size: Point | None = None) -> Target:
        target = super().copy_at_position(centre, size)
        assert isinstance(target, EdgeTrackTarget)
        target._velocity = 0.0, 0.0
        return target

    def compute_reseeded_state(self, current_state: Feeds, initial_state: Feeds) -> dict[str, Array]:
        """Keep the template, and average the memory with that of the new box."""
        if "memory" not in current_state:
            return {}
        return {"memory": (current_state["memory"] + initial_state["memory"]) / 2}

    def _predict_centre(self) -> Point:
        return self.centre[0] + self._velocity[0], self.centre[1] + self._velocity[1]

    def _create_crop(self, frame: FrameLike) -> Crop:
        return create_stretched_crop(
            frame,
            self._predict_centre(),
            compute_crop_steps(self.size),
            self._settings.search_size,
            self._fill,
        )

    def _compute_size_in_crop(self) -> Array:
        return np.divide(self.size, compute_crop_steps(self.size), dtype=np.float32)
