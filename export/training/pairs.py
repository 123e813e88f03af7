"""What the recipes of SiamFC, SiamRPN and MemTrack share: square crops, and the SiamDW backbone."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgekit.arrays import Array
from edgekit.crops import compute_mean_colour, create_stretched_crop
from edgekit.export.folding import normalise_pixels
from edgekit.export.models.cir import CIRUnit
from edgekit.export.training.optimisers import create_relative_adam
from edgekit.export.training.recipe import Job
from edgekit.export.training.synthetic import LabelledFrame
from edgekit.export.training.tracker_recipe import TrackerRecipe
from edgekit.sot.families.target import compute_context_side

_TUNED_UNITS = 3


class LabelledCrop(NamedTuple):
    """`centre` is the target's offset from the crop's centre. It and `size` are in pixels of the crop."""

    pixels: Array
    centre: Array
    size: Array
    present: bool


def crop_sample(sample: LabelledFrame, size: int, context: float, shift: Array) -> LabelledCrop:
    """Return a crop of `size` pixels, in which the target's context spans `context` pixels, offset by `shift`."""
    frame, box, present = sample
    step = compute_context_side(box.w, box.h) / context
    crop = create_stretched_crop(
        frame, tuple(box.centre - shift * step), (step, step), size, compute_mean_colour(frame)
    )
    return LabelledCrop(crop.extract(), shift, np.array(box[2:]) / step, present)


class SiamDWRecipe(TrackerRecipe):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.backbone = job.network.backbone.to(memory_format=torch.channels_last)
        self._from_scratch = job.untrained == "all"

    def create_backbone_optimiser(self) -> torch.optim.Optimizer:
        """A trained backbone would overfit a small data set, so only its last `_TUNED_UNITS` units are trained."""
        units = [module for module in self.backbone.modules() if isinstance(module, CIRUnit)]
        self.backbone.requires_grad_(self._from_scratch)
        for unit in units[-_TUNED_UNITS:]:
            unit.requires_grad_(True)
        weights = (weight for weight in self.backbone.parameters() if weight.requires_grad)
        return create_relative_adam(weights, 1e-2 if self._from_scratch else 4e-3)

    def extract_features(self, crops: list[LabelledCrop]) -> Tensor:
        self.backbone.train(self._from_scratch and self.trained.training)
        pixels = normalise_pixels(self.to_nchw([crop.pixels for crop in crops]), self.job.pixels)
        # BF16 moves a trained backbone's features by as much as a fifth.
        with self.create_autocast() if self._from_scratch else nullcontext():
            return self.backbone(pixels).float()
