"""The export side of a toy tracker family, which goes in export/models/toy.py."""

import numpy as np
import torch
from edgekit.sot.families.toy import CONTEXT, EXEMPLAR, SEARCH
from torch import nn

from edgekit.export.family import GraphSpec, Network, NormalisedNetwork
from edgekit.export.models.siamese import Correlation, to_nchw
from edgekit.export.training.pairs import crop_sample
from edgekit.export.training.tracker_recipe import TrackerRecipe

_CHANNELS, _STRIDE = 16, 2
_TEMPLATE_SIDE, _SEARCH_SIDE = 13, 29


class Toy(Network):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, _CHANNELS, 3, _STRIDE), nn.ReLU(), nn.Conv2d(_CHANNELS, _CHANNELS, 3)
        )

    def create_graphs(self, settings, pixels, form):
        backbone = NormalisedNetwork(self.backbone, pixels)
        return {
            "init": GraphSpec(ToyInitGraph(backbone), ("exemplar",), ("template",), (backbone,)),
            "step": GraphSpec(
                ToyStepGraph(backbone), ("search", "template"), ("shift", "score"), (backbone,)
            ),
        }


class ToyInitGraph(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, exemplar):
        features = self.backbone(to_nchw(exemplar, EXEMPLAR))
        return features.permute(0, 2, 3, 1).reshape(-1, 1, _TEMPLATE_SIDE**2, _CHANNELS)


class ToyStepGraph(ToyInitGraph):
    """The soft arg-min of the squared distance between the template and the search features."""

    def __init__(self, backbone):
        super().__init__(backbone)
        self.correlate = Correlation(_CHANNELS, _TEMPLATE_SIDE, _SEARCH_SIDE)
        steps = _STRIDE * (torch.arange(self.correlate.size) - self.correlate.size // 2).float()
        self.register_buffer("shifts", torch.cartesian_prod(steps, steps).flip(1))

    def forward(self, search, template):
        features = self.backbone(to_nchw(search, SEARCH))
        energy = nn.functional.avg_pool2d((features * features).sum(1, keepdim=True), _TEMPLATE_SIDE, 1)
        response = self.correlate(template, features, 1) - energy * _TEMPLATE_SIDE**2 / 2
        weights = response.reshape(-1, self.correlate.size**2).softmax(1)
        return weights @ self.shifts, weights.amax(1)


class ToyRecipe(TrackerRecipe):
    default_steps = 20
    validation_frames = 20

    def create_optimisers(self):
        return [torch.optim.Adam(self.trained.parameters(), 3e-3)]

    def compute_loss(self, step, done):
        random = self.job.create_generator(step)
        pairs = [self.clips.sample_real(2, random) for _ in range(self.job.batch)]
        exemplars = [crop_sample(first, EXEMPLAR, CONTEXT, np.zeros(2)) for first, _ in pairs]
        searches = [crop_sample(later, SEARCH, CONTEXT, random.uniform(-10, 10, 2)) for _, later in pairs]
        backbone = NormalisedNetwork(self.job.network.backbone, self.job.pixels)
        template = ToyInitGraph(backbone)(self.to_tensor([crop.pixels for crop in exemplars]))
        shift, _ = ToyStepGraph(backbone)(self.to_tensor([crop.pixels for crop in searches]), template)
        return (shift - self.to_tensor([crop.centre for crop in searches])).abs().mean()
