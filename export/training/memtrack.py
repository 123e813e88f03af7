"""Training MemTrack through a few steps of its memory."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from edgekit.export.family import NormalisedNetwork
from edgekit.export.models.memtrack import (
    RESPONSE_SIDE,
    TEMPLATE_SIDE,
    MemTrackInitGraph,
    State,
    embed_template,
)
from edgekit.export.models.siamese import correlate_each
from edgekit.export.training.losses import compute_location_labels, compute_location_loss
from edgekit.export.training.optimisers import create_relative_adam
from edgekit.export.training.pairs import crop_sample
from edgekit.export.training.recipe import Job
from edgekit.export.training.tracker_recipe import TrackerRecipe

_TEMPLATE, _SEARCH = 127, 255
_STRIDE = 8
_UNROLLED = 3


class MemTrackRecipe(TrackerRecipe):
    validation_frames = 150
    default_batch = 4

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        features = job.network.feature_extraction.to(memory_format=torch.channels_last)
        self._backbone = NormalisedNetwork(features.create_layers(folded=False), job.pixels)

    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        return [create_relative_adam(self.trained.parameters(), 1e-2 if self.job.untrained else 1e-3)]

    def compute_loss(self, step: int, done: float) -> Tensor:
        network, batch = self.job.network, self.job.batch
        random = self.job.create_generator(step)
        moments = list(
            zip(*(self.clips.sample_clip(_UNROLLED + 1, random) for _ in range(batch)), strict=True)
        )
        exemplars = []
        for index, samples in enumerate(moments[:-1]):
            # Only the first exemplar is cut from an exact box.
            jitter = 1 if index else 0
            for sample in samples:
                context = _TEMPLATE * np.exp(random.normal(0, 0.05 * jitter))
                exemplars.append(crop_sample(sample, _TEMPLATE, context, random.normal(0, 3 * jitter, 2)))
        searches = [
            crop_sample(sample, _SEARCH, _TEMPLATE * random.uniform(0.97, 1.03), random.uniform(-24, 24, 2))
            for samples in moments[1:]
            for sample in samples
        ]
        if not self.job.untrained:
            self._backbone.eval()
            network.bn_response.eval()
        # Trained weights run in FP32, because BF16 rounding can change their features considerably.
        with self.create_autocast() if self.job.untrained else nullcontext():
            embedded = embed_template(self._backbone, self.to_tensor([crop.pixels for crop in exemplars]))
            features = self._backbone(self.to_nchw([crop.pixels for crop in searches]))
        embedded, features = embedded.float(), features.float()

        first, *carried = MemTrackInitGraph(self._backbone, network).from_template(embedded[:batch])
        state = State(*carried)
        templates = []
        for search, exemplar in zip(features.split(batch), embedded.split(batch), strict=True):
            template, after = network.RNN(search, exemplar, first, state, 1)
            state = State(*(new.reshape(old.shape) for new, old in zip(after, state, strict=True)))
            templates.append(template[:, 0].mT.unflatten(2, (TEMPLATE_SIDE, -1)))
        logits = network.bn_response(correlate_each(torch.cat(templates), features))[:, 0]
        centres = self.to_tensor([crop.centre for crop in searches])
        present = self.to_tensor([crop.present for crop in searches])
        labels = compute_location_labels(centres / _STRIDE, present, RESPONSE_SIDE, sigma=0.6)
        return compute_location_loss(logits.flatten(1), labels)
