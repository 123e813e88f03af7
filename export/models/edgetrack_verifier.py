"""edgetrack's verifier: an embedding of what is in a box, trained to separate instances of one class.

It reads only the backbone, which `train` never changes. A weights file either holds its verifier, or has one of the
two backbones in `_FILES`, whose verifiers are in the package.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from edgekit.export.models.basic_cir import CHANNELS, BasicCIRNet
from edgekit.export.models.compact import CompactNet
from edgekit.export.models.edgetrack_head import compute_roi_weights, create_conv_bn, normalise_vectors

_FILES = {CompactNet: "edgetrack_verifier.safetensors", BasicCIRNet: "edgetrack_resnet_verifier.safetensors"}
_HIDDEN, _WIDTH, _EMBEDDING = 128, 64, 128
# Regions are weights on a grid of this side, which covers this many times the box.
_GRID, _REACH = 7, 1.15
_LEAST_SALIENCY = 0.05


class Verifier(nn.Module):
    """Pools cells over four regions of the box, each cell by a learnt saliency, and projects the result."""

    def __init__(self) -> None:
        super().__init__()
        self.cells = nn.Sequential(
            create_conv_bn(CHANNELS, _HIDDEN, 1), nn.ReLU(), create_conv_bn(_HIDDEN, 1 + _WIDTH, 1), nn.ReLU()
        )
        self.regions = nn.Parameter(_create_initial_regions())
        self.projection = nn.Sequential(
            nn.Linear(len(self.regions) * _WIDTH, _EMBEDDING, bias=False), nn.BatchNorm1d(_EMBEDDING)
        )

    def forward(self, features: Tensor, centre: Tensor, size: Tensor, side: int) -> Tensor:
        """`centre` and `size` are in cells, the first from the middle of a map that is `side` cells across."""
        return self.embed_boxes(self.cells(features), centre, size, side)

    def embed_boxes(self, cells: Tensor, centre: Tensor, size: Tensor, side: int) -> Tensor:
        """Pool the output of `self.cells`. `centre` and `size` are [batch, 2], or [batch, boxes, 2] for several."""
        with torch.autocast(cells.device.type, enabled=False):
            rows = cells.float().permute(0, 2, 3, 1).reshape(-1, side * side, 1 + _WIDTH)
            if centre.dim() == 3:
                rows = rows[:, None].expand(-1, centre.shape[1], -1, -1).flatten(0, 1)
                centre, size = centre.flatten(0, 1), size.flatten(0, 1)
            saliency, values = rows.split([1, _WIDTH], 2)
            regions = self.regions.softmax(1) @ compute_roi_weights(centre, size, _GRID, _REACH, side)
            weights = regions * (saliency.reshape(-1, 1, side * side) + _LEAST_SALIENCY)
            # A region may lie wholly off the map.
            pooled = weights @ values / (weights.sum(2, keepdim=True) + 1e-6)
            return normalise_vectors(self.projection(pooled.reshape(-1, len(self.regions) * _WIDTH)))


def get_verifier_path(backbone: CompactNet | BasicCIRNet) -> Path:
    return Path(__file__).parents[1] / "starter" / _FILES[type(backbone)]


def load_packaged_verifier(backbone: CompactNet | BasicCIRNet) -> Verifier:
    with torch.random.fork_rng(devices=[]):
        verifier = Verifier()
    verifier.load_state_dict(load_file(get_verifier_path(backbone)))
    return verifier.eval()


def _create_initial_regions() -> Tensor:
    """Logits of the whole box, and of its top, middle and bottom."""
    x = torch.linspace(-1, 1, _GRID)
    y = x[:, None]
    stripes = [-6 * (y - middle) ** 2 - 2 * x**2 for middle in (-0.6, 0, 0.6)]
    return torch.stack([-1.5 * (x**2 + y**2), *stripes]).flatten(1)
