"""Cropping-inside residual backbones (Zhang and Peng, CVPR 2019), from one description of their unit."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from edgekit.bundle.settings import Pixels
from edgekit.export.folding import MID_GREY, create_convolution, fold_batch_norm, fold_pixels

# The authors name the same layers differently in each family; these bring their keys to CIResNet's.
KEY_RENAMES = (
    (r"\.(branch3x3|basic)\.", "."),
    (r"\.(branch1x1\.conv|shortcut\.0)\.", ".downsample.0."),
    (r"\.branch1x1\.bn\.", ".downsample.1."),
    (r"features\.(conv|bn)0\.", r"features.\g<1>1."),
    (r"\.conv1_0\.", ".conv1."),
    (r"\.conv3_0\.", ".conv2."),
    (r"\.conv1_1\.", ".conv3."),
)
_NEXT_GROUPS = 32


@dataclass(frozen=True)
class Design:
    """`depths` are units per stage. `widths` are a unit's three in stage 1; stage 2 has twice those."""

    family: Literal["res", "incep", "next"] = "res"
    depths: tuple[int, ...] = (3, 4)
    widths: tuple[int, int, int] = (64, 64, 256)


def trim_border(x: Tensor, cells: int) -> Tensor:
    return x[:, :, cells:-cells, cells:-cells] if cells else x


class CIRUnit(nn.Module):
    """A bottleneck that drops the border cells which its padding reached."""

    def __init__(self, inputs: int, widths: tuple[int, ...], family: str, final_relu: bool) -> None:
        super().__init__()
        a, b, c = widths
        groups = _NEXT_GROUPS if family == "next" else 1
        self.conv1, self.bn1 = nn.Conv2d(inputs, a, 1, bias=False), nn.BatchNorm2d(a)
        self.conv2, self.bn2 = nn.Conv2d(a, b, 3, padding=1, groups=groups, bias=False), nn.BatchNorm2d(b)
        self.conv3, self.bn3 = nn.Conv2d(b, c, 1, bias=False), nn.BatchNorm2d(c)
        self.downsample = nn.Sequential()
        if family == "incep":
            self.downsample.extend([nn.Conv2d(inputs, a, 1, bias=False), nn.BatchNorm2d(a, eps=1e-3)])
        elif inputs != c:
            self.downsample.append(nn.Conv2d(inputs, c, 1, bias=False))
            if family == "res":
                self.downsample.append(nn.BatchNorm2d(c))
        self.bn0 = nn.BatchNorm2d(c) if family == "next" else nn.Identity()
        self.concatenate = family == "incep"
        self.final_relu = final_relu
        self.outputs = c + a if self.concatenate else c

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(x)).relu()
        branch = self.bn3(self.conv3(self.bn2(self.conv2(branch)).relu()))
        shortcut = self.downsample(x)
        merged = torch.cat([branch, shortcut], 1) if self.concatenate else self.bn0(branch + shortcut)
        return trim_border(merged.relu() if self.final_relu else merged, 1)


class CIRNet(nn.Module):
    """Stage 2 opens with CIR-D: a unit at full resolution, then a max pool."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        padding, self.stem_trim, pool_size = (3, 2, 2) if design.family == "res" else (0, 0, 3)
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=padding, bias=design.family == "next")
        self.bn1 = nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(pool_size, 2)
        self.layer1, self.layer2 = nn.Sequential(), nn.Sequential()
        self.channels = 64
        self.stride = 4 * len(design.depths)
        for stage, depth in enumerate(design.depths, 1):
            layers = self.layer1 if stage == 1 else self.layer2
            widths = tuple(stage * width for width in design.widths)
            for index in range(depth):
                last = stage == len(design.depths) and index == depth - 1
                unit = CIRUnit(self.channels, widths, design.family, final_relu=not last)
                layers.append(unit)
                if stage == 2 and index == 0:
                    layers.append(nn.MaxPool2d(2))
                self.channels = unit.outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.layer2(
            self.layer1(self.pool(trim_border(self.bn1(self.conv1(x)).relu(), self.stem_trim)))
        )


class UnpaddedUnit(nn.Module):
    """A CIR unit with its normalisation folded away, which never computes the cells that it would drop."""

    def __init__(self, unit: CIRUnit, group_width: int) -> None:
        super().__init__()
        self.conv1 = fold_batch_norm(unit.conv1, unit.bn1)
        self.conv2 = _remove_padding(fold_batch_norm(unit.conv2, unit.bn2), group_width)
        self.conv3 = fold_batch_norm(unit.conv3, unit.bn3)
        self.downsample: nn.Module = (
            fold_batch_norm(*unit.downsample) if len(unit.downsample) == 2 else unit.downsample
        )
        if isinstance(unit.bn0, nn.BatchNorm2d):
            # The norm after the sum goes into both terms. An identity shortcut takes its gain as a depthwise 1x1.
            self.conv3 = fold_batch_norm(self.conv3, unit.bn0)
            identity = create_convolution(torch.ones(unit.outputs, 1, 1, 1), None, unit.outputs).eval()
            self.downsample = fold_batch_norm(
                unit.downsample[0] if len(unit.downsample) else identity, unit.bn0
            )
            self.downsample.bias = None
        self.concatenate = unit.concatenate
        self.finish = nn.ReLU() if unit.final_relu else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv3(self.conv2(self.conv1(x).relu()).relu())
        shortcut = self.downsample(trim_border(x, 1))
        # A ReLU straight after a convolution fuses with it; after a concatenation it would not.
        if self.concatenate:
            return torch.cat([self.finish(branch), self.finish(shortcut)], 1)
        return self.finish(branch + shortcut)


def _remove_padding(conv: nn.Conv2d, group_width: int) -> nn.Conv2d:
    """With narrow groups merged into block-diagonal ones of `group_width`, which vector units can fill."""
    outputs, inputs = conv.weight.shape[:2]
    merged = max(group_width // inputs, 1) if conv.groups > 1 else 1
    position = torch.arange(outputs) // (outputs // conv.groups) % merged
    mask = nn.functional.one_hot(position, merged)[:, :, None, None, None]
    wide = create_convolution((conv.weight[:, None] * mask).flatten(1, 2), conv.bias, conv.groups // merged)
    wide.padding = (0, 0)
    return wide


class UnpaddedCIRNet(nn.Module):
    """The same function as a CIRNet, on BGR pixels from 0 to 255, in the form that is deployed."""

    def __init__(self, network: CIRNet, pixels: Pixels) -> None:
        super().__init__()
        self.stem = fold_pixels(fold_batch_norm(network.conv1, network.bn1), pixels)
        self.stem.padding = (0, 0)
        # On odd sizes, padding by 3 and trimming 2 strided cells reads all but the outermost pixels.
        self.border = network.stem_trim // 2
        self.pool = network.pool
        layers = (*network.layer1, *network.layer2)
        self.units = nn.Sequential(*(UnpaddedUnit(x, 16) if isinstance(x, CIRUnit) else x for x in layers))

    def forward(self, x: Tensor) -> Tensor:
        return self.units(self.pool(self.stem(trim_border(x, self.border) - MID_GREY).relu()))
