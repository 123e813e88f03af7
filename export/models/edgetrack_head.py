"""edgetrack's head: match each cell of the search to views of the target, and regress a box from the matches.

A view is a template: the keys on a grid over the target. Positions and sizes are in cells of the backbone's
output, as (x, y) from the centre of the map.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.export.models.siamese import compute_soft_norm

HEADS, KEY_WIDTH = 2, 32
VIEW_SIDE = 9
VIEW_CELLS = VIEW_SIDE**2
# A view covers this many times the box, so that it also describes the background.
_VIEW_REACH = 1.8
_VALUES, _PLAIN, _NECK, _TOWER = 8, 31, 160, 80
_DILATIONS = (1, 2, 3, 1)


class Maps(NamedTuple):
    """For each cell: the logit that it holds the target's centre, its box, and the logit of that box's IoU."""

    logit: Tensor
    centre: Tensor
    log_growth: Tensor
    quality: Tensor


def create_conv_bn(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2 * dilation, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def normalise_vectors(vectors: Tensor) -> Tensor:
    return vectors / compute_soft_norm(vectors)


def create_cell_positions(side: int) -> Tensor:
    """Return the centres of a `side` x `side` map's cells, as [cells, (x, y)]."""
    steps = torch.arange(side, dtype=torch.float32) - (side - 1) / 2
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).reshape(-1, 2)


class Neck(nn.Module):
    """The feature maps that keys are made of, and the target-independent features for the tower."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.hidden, self.plain = create_conv_bn(channels, _NECK, 1), create_conv_bn(_NECK, _PLAIN, 1)
        self.direct = create_conv_bn(channels, HEADS * KEY_WIDTH, 1)
        self.learnt = create_conv_bn(_NECK, HEADS * KEY_WIDTH, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(features).relu()
        return self.direct(features) + self.learnt(hidden), self.plain(hidden)


class Tower(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.merge = create_conv_bn(channels, _TOWER, 3)
        self.blocks = nn.ModuleList(create_conv_bn(_TOWER, _TOWER, 3, dilation) for dilation in _DILATIONS)

    def make_deformable(self) -> None:
        """Replace the last convolution with a deformable one that has the same weights and zero offsets."""
        from edgekit.export.deformable import DeformConv2d

        plain = self.blocks[-1].get_submodule("0")
        if not isinstance(plain, DeformConv2d):
            layer = DeformConv2d(_TOWER, _TOWER, 3, padding=1, bias=False, mask_gain=2)
            layer.weight = plain.get_parameter("weight")
            self.blocks[-1].add_module("0", layer)

    def forward(self, features: Tensor) -> Tensor:
        x = self.merge(features.contiguous(memory_format=torch.channels_last)).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        return x


class EdgeTrackHead(nn.Module):
    """Keys are [batch, heads, cells, width], of unit length; a view is the keys of a grid over the target."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.neck = Neck(channels)
        self.tower = Tower(2 * HEADS * _VALUES + _PLAIN + 1)
        self.log_sharpness = nn.Parameter(torch.full((2, HEADS, 1, 1), 2.5))
        # The attention values: one for each cell of a view, and one for no match.
        self.values = nn.Parameter(_create_initial_values())
        self.no_match = nn.Parameter(torch.full((2, HEADS, 1, 1), 0.5))
        self.output = nn.Conv2d(_TOWER, 6, 1)
        nn.init.normal_(self.output.weight, std=0.01)

    def describe(self, features: Tensor, side: int) -> tuple[Tensor, Tensor]:
        features, plain = self.neck(features)
        return normalise_vectors(features.reshape(-1, HEADS, KEY_WIDTH, side * side).transpose(2, 3)), plain

    def forward(self, keys: Tensor, plain: Tensor, views: Tensor, shape: Tensor, side: int) -> Maps:
        """`views` holds the first template and the memory along dimension 1. `shape` is the expected size in pixels."""
        sharpness = self.log_sharpness.exp()
        padded = functional.pad(normalise_vectors(views) * sharpness, (0, 0, 0, 1))
        floor = functional.pad(self.no_match * sharpness, (VIEW_CELLS, 0))
        matches = (keys[:, None] @ padded.transpose(3, 4) + floor).softmax(-1) @ self.values
        matches = matches.transpose(3, 4).reshape(-1, 2 * HEADS * _VALUES, side, side)
        aspect = (shape[:, :1] / shape[:, 1:]).log()[:, :, None, None] + torch.zeros(side, side)
        x = self.tower(torch.cat([matches, plain, aspect.to(plain.dtype)], 1))
        with torch.autocast(x.device.type, enabled=False):
            maps = self.output(x.float()).reshape(-1, 6, side * side).transpose(1, 2)
        logit, offset, log_growth, quality = maps.split([1, 2, 2, 1], 2)
        logit, quality = (column.reshape(-1, side * side) for column in (logit, quality))
        return Maps(2 * logit, create_cell_positions(side) + 2 * offset, log_growth / 2, quality)


def compute_roi_weights(centre: Tensor, size: Tensor, count: int, reach: float, side: int) -> Tensor:
    """Bilinear RoI pooling over `reach` times a box, as a matrix: [batch, count x count, cells].

    Off the map it gives zeros. On a CPU, a product with this is faster than GridSample.
    """
    grid = torch.linspace(-reach / 2, reach / 2, count)
    positions = centre[:, :, None] + size[:, :, None] * grid
    cells = torch.arange(side) - (side - 1) / 2
    weights_x, weights_y = (1 - (positions[..., None] - cells).abs()).relu().split(1, 1)
    weights = weights_y.reshape(-1, count, 1, side, 1) * weights_x.reshape(-1, 1, count, 1, side)
    return weights.reshape(-1, count * count, side * side)


def pool_view(keys: Tensor, centre: Tensor, size: Tensor, side: int) -> Tensor:
    return compute_roi_weights(centre, size, VIEW_SIDE, _VIEW_REACH, side)[:, None] @ keys


def _create_initial_values() -> Tensor:
    """Return initial attention values: whether each cell of a view is inside the box, and its position."""
    where = create_cell_positions(VIEW_SIDE) * 2 * _VIEW_REACH / (VIEW_SIDE - 1)
    inside = (4 * (1.1 - where.abs())).sigmoid().prod(1, keepdim=True)
    known = functional.pad(torch.cat([2 * inside, where * inside, where / 2], 1), (0, _VALUES - 5, 0, 1))
    return known + 0.1 * torch.randn(2, HEADS, VIEW_CELLS + 1, _VALUES)
