"""ResNet-50 with deformable convolutions in its last two stages, and seeded weights."""

import torch
from torch import nn

from edgekit.export.deformable import DeformConv2d


class DeformableBottleneck(nn.Module):
    def __init__(self, in_channels, width, stride, conv_class):
        super().__init__()
        self.branch = nn.Sequential(
            *(nn.Conv2d(in_channels, width, 1), nn.BatchNorm2d(width), nn.ReLU()),
            *(conv_class(width, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.Conv2d(width, 4 * width, 1), nn.BatchNorm2d(4 * width)),
        )
        self.shortcut = (
            nn.Conv2d(in_channels, 4 * width, 1, stride) if in_channels != 4 * width else nn.Identity()
        )

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


def create_deformable_resnet50(deformable=DeformConv2d):
    torch.manual_seed(0)
    layers, in_channels = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, (width, depth) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3))):
        for index in range(depth):
            layers.append(
                DeformableBottleneck(
                    in_channels,
                    width,
                    2 if stage and not index else 1,
                    deformable if stage > 1 else nn.Conv2d,
                )
            )
            in_channels = 4 * width
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, 10))
    for name, parameter in network.named_parameters():
        if "offset" in name:
            nn.init.normal_(parameter, std=0.5 if parameter.dim() == 1 else 0.05)
    return network.eval()
