"""Training SiamFC to locate the target, and to estimate its scale."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgekit.export.models.siamese import correlate_each
from edgekit.export.training.losses import compute_location_labels
from edgekit.export.training.pairs import SiamDWRecipe, crop_sample

_SEARCH_MARGIN = 96
_LOCATION_GAIN, _SCALE_GAIN = 3.0, 40.0
_LABEL_SIGMA = 4.0


class SiamFCRecipe(SiamDWRecipe):
    default_steps = 500

    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        return [self.create_backbone_optimiser()]

    def compute_loss(self, step: int, done: float) -> Tensor:
        random = self.job.create_generator(step)
        size = self.job.settings.template_size
        # For each pair: the exemplar, and the later frame at the right scale and at two wrong ones.
        exemplars, searches = [], []
        for first, later in (self.clips.sample_clip(2, random) for _ in range(self.job.batch)):
            shift = random.normal(0, 1, 2)
            scale_step = random.uniform(1.05, 1.2)
            exemplars.append(crop_sample(first, size, size, np.zeros(2)))
            exemplars += [crop_sample(later, size, size * scale_step**power, shift) for power in (0, -1, 1)]
            context = size * random.uniform(0.96, 1.04)
            searches.append(crop_sample(later, size + _SEARCH_MARGIN, context, random.uniform(-24, 24, 2)))
        embedded, search = self.extract_features(exemplars), self.extract_features(searches)
        template, scaled = embedded[::4], embedded.unflatten(0, (-1, 4))[:, 1:]

        if self.job.settings.unit_cells:
            search = functional.normalize(search)
        response = correlate_each(template, search)[:, 0]
        # The tracker takes each map's peak at any gain and offset, and checkpoints differ in theirs.
        logits = _LOCATION_GAIN * functional.layer_norm(response, response.shape[1:], eps=1e-12).flatten(1)
        centres = self.to_tensor([crop.centre for crop in searches]) / self.backbone.stride
        present = self.to_tensor([crop.present for crop in searches])
        labels = compute_location_labels(
            centres, present, response.shape[-1], _LABEL_SIGMA / self.backbone.stride
        )
        location_loss = functional.cross_entropy(logits, labels, reduction="none")

        # Trained on location alone, features learn to ignore the scale, and the search over scales fails.
        similarity = functional.cosine_similarity(template.flatten(1)[:, None], scaled.flatten(2), 2)
        scale_loss = -(_SCALE_GAIN * similarity).log_softmax(1)[:, 0]
        return ((location_loss + 5 * scale_loss) * present).mean()
