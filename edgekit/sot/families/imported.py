"""Template-and-search trackers imported from ONNX files, such as NanoTrack and VitTrack."""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from edgekit.arrays import Box, Feeds
from edgekit.crops import BLACK, Rect, Resize, Row, compute_mean_colour
from edgekit.frame import FrameLike
from edgekit.records import Fraction
from edgekit.sot.families.target import MIN_RESIZE_SCORE, Target, TrackerSettings

CropSize = Annotated[int, Meta(ge=16, le=1024)]
CropFactor = Annotated[float, Meta(ge=0.5, le=16)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1024)]


class ImportedSettings(TrackerSettings, frozen=True, kw_only=True, tag="imported"):
    """See docs/imported.md."""

    crop: Literal["context", "area", "stretch"]
    template_size: CropSize
    search_size: CropSize
    template_factor: CropFactor
    search_factor: CropFactor
    fill: Literal["mean", "black"] = "mean"
    decoder: Literal["sides", "centre_size", "anchors"]
    scores: Literal["softmax", "sigmoid", "probability"]
    stride: PositiveFloat
    grid: Literal["centre", "corner"] = "centre"
    anchor_ratios: tuple[PositiveFloat, ...] = (0.33, 0.5, 1.0, 2.0, 3.0)
    anchor_scales: tuple[PositiveFloat, ...] = (8.0,)
    penalty: Annotated[float, Meta(ge=0, le=10)] = 0.0
    window: Literal["blend", "multiply"] = "blend"
    window_influence: Fraction = 0.0
    size_update: Literal["direct", "weighted"] = "direct"
    size_rate: Fraction = 1.0
    whole_pixels: bool = False


class ImportedTarget(Target):
    def __init__(self, settings: ImportedSettings, frame: FrameLike, box: Box) -> None:
        super().__init__(frame, box)
        self._settings = settings
        self._fill = compute_mean_colour(frame) if settings.fill == "mean" else BLACK

    def get_init_inputs(self, frame: FrameLike) -> Row:
        size = self._settings.template_size
        return {
            "exemplar": Resize(
                frame, self._compute_crop_rect(self._settings.template_factor), (size, size), self._fill
            )
        }

    def get_step_inputs(self, frame: FrameLike, learn: bool) -> Row:
        size = self._settings.search_size
        rect = self._compute_crop_rect(self._settings.search_factor)
        inputs: Row = {"search": Resize(frame, rect, (size, size), self._fill)}
        if self._settings.penalty:
            inputs["shape"] = np.array(
                (self.size[0] * size / rect[2], self.size[1] * size / rect[3]), np.float32
            )
        return inputs

    def apply_outputs(self, outputs: Feeds, frame: FrameLike, is_visible: bool) -> None:
        settings = self._settings
        left, top, width, height = self._compute_crop_rect(settings.search_factor)
        scale_x = width / settings.search_size
        scale_y = height / settings.search_size
        shift_x, shift_y, new_w, new_h = outputs["proposal"].tolist()
        self.centre = left + width / 2 + shift_x * scale_x, top + height / 2 + shift_y * scale_y
        if is_visible or float(outputs["score"]) > MIN_RESIZE_SCORE:
            rate = settings.size_rate
            if settings.size_update == "weighted":
                rate *= float(outputs["score"]) * float(outputs.get("penalty", 1))
            w, h = self.size
            self.size = w + rate * (new_w * scale_x - w), h + rate * (new_h * scale_y - h)
        if settings.whole_pixels:
            x, y, w, h = map(math.floor, self.box)
            self.centre = x + w / 2, y + h / 2
            self.size = w, h
        self._clamp_to_frame()

    def _compute_crop_rect(self, factor: float) -> Rect:
        w, h = self.size
        if self._settings.crop == "context":
            w = h = self.context
        elif self._settings.crop == "area":
            w = h = math.sqrt(w * h)
        if self._settings.whole_pixels:
            # OpenCV's VitTrack rounds in this way, and its tracks depend on the rounding.
            box = self.box
            width, height = math.ceil(w * factor), math.ceil(h * factor)
            return (
                round(box.x) + int((box.w - width) / 2),
                round(box.y) + int((box.h - height) / 2),
                width,
                height,
            )
        width = max(round(w * factor), 1)
        height = max(round(h * factor), 1)
        return round(self.centre[0] - width / 2), round(self.centre[1] - height / 2), width, height
