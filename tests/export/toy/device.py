"""The device side of a toy tracker family, which goes in edgekit/sot/families/toy.py."""

from edgekit.crops import compute_mean_colour, create_stretched_crop
from edgekit.records import Fraction
from edgekit.sot.families.target import Target, TrackerSettings

# Side lengths in pixels of the two crops, and of the target with its context margin.
EXEMPLAR, SEARCH, CONTEXT = 31, 63, 62


class ToySettings(TrackerSettings, frozen=True, tag="toy"):
    shift_rate: Fraction = 1.0


class ToyTarget(Target):
    def __init__(self, settings, frame, box):
        super().__init__(frame, box)
        self._settings = settings
        self._pixel_scale = self.context / CONTEXT

    def get_init_inputs(self, frame):
        return {"exemplar": self._crop(frame, EXEMPLAR)}

    def get_step_inputs(self, frame, learn):
        return {"search": self._crop(frame, SEARCH)}

    def apply_outputs(self, outputs, frame, in_sight):
        shift_x, shift_y = (outputs["shift"] * self._pixel_scale * self._settings.shift_rate).tolist()
        self.centre = self.centre[0] + shift_x, self.centre[1] + shift_y

    def _crop(self, frame, size):
        return create_stretched_crop(
            frame, self.centre, (self._pixel_scale, self._pixel_scale), size, compute_mean_colour(frame)
        )
