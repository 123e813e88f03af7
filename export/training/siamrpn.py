"""Training SiamRPN's anchors to find the target and to regress its box."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekit.export.family import Network
from edgekit.export.models.siamrpn import ANCHORS
from edgekit.export.models.siamrpn_factors import expand_head_factors
from edgekit.export.registry import RANDOM
from edgekit.export.training.factored_head import FactoredHead
from edgekit.export.training.losses import compute_siamrpn_loss
from edgekit.export.training.optimisers import create_relative_adam
from edgekit.export.training.pairs import SiamDWRecipe, crop_sample
from edgekit.export.training.recipe import Job
from edgekit.export.training.starts import Start, StartOptions, create_default_start

_TEMPLATE_SIZE, _SEARCH_SIZE = 127, 223


class SiamRPNRecipe(SiamDWRecipe):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._head = job.network.connect_model
        if job.untrained:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(job.seed)
                self._head = FactoredHead(self.backbone.channels, self._head.width).to(job.device)
        self.trained = nn.ModuleList([self.backbone, self._head])

    @staticmethod
    def start(options: StartOptions) -> Start:
        """A new head's boxes are inaccurate, so random weights default to the preset that damps them."""
        if options.weights == RANDOM:
            options = replace(options, preset=options.preset or "cautious")
        return create_default_start(options)

    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        return [
            create_relative_adam(self._head.parameters(), 2e-2 if self.job.untrained else 2e-4),
            self.create_backbone_optimiser(),
        ]

    def copy_network(self) -> Network:
        network: Any = super().copy_network()
        if isinstance(self._head, FactoredHead):
            network.load_state_dict(expand_head_factors(self._head.get_factors()), strict=False)
        return network

    def compute_loss(self, step: int, done: float) -> Tensor:
        random = self.job.create_generator(step)
        templates, searches = [], []
        for first, later in (self.clips.sample_clip(2, random) for _ in range(self.job.batch)):
            templates.append(crop_sample(first, _TEMPLATE_SIZE, _TEMPLATE_SIZE, np.zeros(2)))
            context = _TEMPLATE_SIZE * np.exp(random.normal(0, 0.12))
            searches.append(crop_sample(later, _SEARCH_SIZE, context, random.uniform(-32, 32, 2)))
        class_maps, deltas = self._head(self.extract_features(templates), self.extract_features(searches))
        anchor_count = len(ANCHORS)
        if class_maps.shape[1] > anchor_count:
            class_maps = class_maps[:, anchor_count:] - class_maps[:, :anchor_count]
        _, *labels = zip(*searches, strict=True)
        return compute_siamrpn_loss(class_maps, deltas, self.to_tensor(ANCHORS), *map(self.to_tensor, labels))
