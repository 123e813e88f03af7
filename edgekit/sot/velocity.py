"""A target's velocity, and its extrapolated position after dropped frames."""

import copy
import math

from edgekit.crops import Point
from edgekit.sot.families.target import Target

_MIN_UPDATE_RATE = 0.25
# Frames were dropped if more than this many frame intervals have elapsed.
_GAP_FRAMES = 1.5
_MAX_EXTRAPOLATION_FRAMES = 10
# In context sides. Two searches closer than this would give the same result.
_MIN_EXTRAPOLATION_DISTANCE = 0.1


class VelocityEstimator:
    """`velocity` is the running mean of the motion of a target's centre, in pixels per frame interval."""

    def __init__(self) -> None:
        self.velocity: Point = 0.0, 0.0
        self._sample_count = 0

    def update(self, previous_centre: Point, centre: Point, elapsed_frames: float) -> None:
        """Add the displacement from `previous_centre` to `centre`, which took `elapsed_frames` intervals."""
        self._sample_count += 1
        # Frames that arrive in a burst were not captured in one, so an interval below 1 does not raise the gain.
        gain = min(max(_MIN_UPDATE_RATE, 1 / self._sample_count), 1 / max(elapsed_frames, 1))
        velocity_x, velocity_y = self.velocity
        velocity_x += gain * (centre[0] - previous_centre[0] - elapsed_frames * velocity_x)
        velocity_y += gain * (centre[1] - previous_centre[1] - elapsed_frames * velocity_y)
        self.velocity = velocity_x, velocity_y

    def rescale(self, scale_x: float, scale_y: float) -> None:
        self.velocity = self.velocity[0] * scale_x, self.velocity[1] * scale_y

    def extrapolate_target(self, target: Target, elapsed_frames: float) -> Target | None:
        """Return a copy of `target` moved over the dropped frames, or None if that needs no search of its own."""
        if elapsed_frames <= _GAP_FRAMES:
            return None
        # A family's own search covers one frame of motion.
        dropped_frames = min(elapsed_frames, _MAX_EXTRAPOLATION_FRAMES) - 1
        if dropped_frames * math.hypot(*self.velocity) < _MIN_EXTRAPOLATION_DISTANCE * target.context:
            return None
        x, y = target.centre
        extrapolated = copy.copy(target)
        extrapolated.centre = x + dropped_frames * self.velocity[0], y + dropped_frames * self.velocity[1]
        return extrapolated
